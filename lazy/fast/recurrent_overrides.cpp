#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>

#include "blockgraph/lazy/fast/fused_node.h"
#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

/// The time steps of one direction of one layer, as one node. The input's share of the gates is a
/// plain linear layer before it.
struct TimeSteps {
  using Tensors = FusedBackward::Tensors;
  /// The positions of its inputs, and then of what it saves. A GRU has no cells.
  enum Saved : uint8_t {
    kGates,
    kWeight,
    kBias,
    kHidden,
    kCell,
    kKeptGates,
    kHiddenBefore,
    kCellsBefore
  };

  kernels::Recurrence describe(const at::Tensor& gates, const at::Tensor& weight) const {
    return {.length = gates.size(0),
            .batch = gates.size(1),
            .reversed = reversed,
            .weights = {floats_in(weight), weight.size(0), weight.size(1)},
            .gates = floats_in(gates),
            .time_stride = gates.size(1),
            .sample_stride = 1};
  }

  /// Returns the state with which each time step began, from the `first` and those `after` each
  /// step.
  at::Tensor before_each(const at::Tensor& first, const at::Tensor& after) const {
    if (!after.defined()) return {};
    const at::Tensor others = after.narrow(0, reversed ? 1 : 0, after.size(0) - 1);
    return reversed ? at::cat({others, first.detach().unsqueeze(0)})
                    : at::cat({first.detach().unsqueeze(0), others});
  }

  /// Returns all hidden states, the last one, and for an LSTM the last cell.
  Tensors forward(const Tensors& inputs) const {
    const at::Tensor& gates = inputs[kGates];
    const bool has_cell = inputs[kCell].defined();
    const bool keeps = torch::autograd::compute_requires_grad(inputs);
    const auto copy = [](const at::Tensor& state) {
      return empty_floats(state.sizes()).copy_(state.detach());
    };
    Tensors outputs{empty_floats({gates.size(0), gates.size(1), inputs[kWeight].size(1)}),
                    copy(inputs[kHidden])};
    if (has_cell) outputs.push_back(copy(inputs[kCell]));
    const at::Tensor kept = keeps ? empty_floats(gates.sizes()) : at::Tensor();
    const at::Tensor cells = keeps && has_cell ? empty_floats(outputs[0].sizes()) : at::Tensor();
    kernels::Recurrence recurrence = describe(gates, inputs[kWeight]);
    recurrence.bias = floats_in(inputs[kBias]);
    recurrence.hidden = room_in(outputs[1]);
    recurrence.cell = has_cell ? room_in(outputs[2]) : nullptr;
    recurrence.kept_gates = room_in(kept);
    recurrence.kept_cells = room_in(cells);
    kernels::recur(recurrence, room_in(outputs[0]), outputs[0].size(2));
    if (!keeps) return outputs;
    FusedBackward{has_cell ? "FastLstmBackward" : "FastGruBackward",
                  std::bind_front(&TimeSteps::backward, *this),
                  std::bind_front(&TimeSteps::reference, *this)}
        .attach(inputs,
                {kept, before_each(inputs[kHidden], outputs[0]), before_each(inputs[kCell], cells)},
                outputs);
    return outputs;
  }

  Tensors backward(const Tensors& saved, const Tensors& gradients) const {
    const bool has_cell = saved[kCell].defined();
    const auto copy_or_zeros = [&](size_t position, const at::Tensor& like) {
      return gradients[position].defined() ? empty_floats(like.sizes()).copy_(gradients[position])
                                           : empty_floats(like.sizes()).zero_();
    };
    // A sharded weight has data only while an op reads it.
    const at::Tensor weight =
        saved[kWeight].key_set().has(kUpperKey) ? saved[kWeight].clone() : saved[kWeight];
    const at::Tensor dy =
        gradients[0].defined() ? gradients[0].contiguous() : copy_or_zeros(0, saved[kHiddenBefore]);
    const at::Tensor of_state = copy_or_zeros(1, saved[kHidden]);
    const at::Tensor of_cell = has_cell ? copy_or_zeros(2, saved[kCell]) : at::Tensor();
    const at::Tensor of_input = empty_floats(saved[kGates].sizes());
    const at::Tensor of_hidden = has_cell ? of_input : empty_floats(of_input.sizes());
    kernels::Recurrence recurrence = describe(saved[kGates], weight);
    recurrence.hidden = room_in(of_state);
    recurrence.cell = room_in(of_cell);
    recurrence.kept_gates = room_in(saved[kKeptGates]);
    kernels::recurrence_gradient(
        recurrence, {floats_in(saved[kHiddenBefore]), floats_in(saved[kCellsBefore]), floats_in(dy),
                     room_in(of_input), room_in(of_hidden)});
    const at::Tensor rows = of_hidden.flatten(0, 1);
    return {of_input, rows.t().mm(saved[kHiddenBefore].flatten(0, 1)),
            saved[kBias].defined() ? rows.sum(0) : at::Tensor(), of_state, of_cell};
  }

  Tensors reference(const Tensors& saved) const {
    at::Tensor hidden = saved[kHidden];
    at::Tensor cell = saved[kCell];
    Tensors steps = saved[kGates].unbind();
    for (size_t turn = 0; turn < steps.size(); ++turn) {
      at::Tensor& step = steps[reversed ? steps.size() - 1 - turn : turn];
      const at::Tensor recalled = at::linear(hidden, saved[kWeight], saved[kBias]);
      const Tensors sums = (step + recalled).chunk(cell.defined() ? 4 : 3, 1);
      if (cell.defined()) {
        cell = sums[1].sigmoid() * cell + sums[0].sigmoid() * sums[2].tanh();
        hidden = sums[3].sigmoid() * cell.tanh();
      } else {
        const at::Tensor fresh =
            (step.chunk(3, 1)[2] + sums[0].sigmoid() * recalled.chunk(3, 1)[2]).tanh();
        hidden = fresh + sums[1].sigmoid() * (hidden - fresh);
      }
      step = hidden;
    }
    return cell.defined() ? Tensors{at::stack(steps), hidden, cell}
                          : Tensors{at::stack(steps), hidden};
  }

  bool reversed;
};

/// A call of an LSTM, which has two `states`, or of a GRU.
struct RecurrentLayers {
  bool is_valid() const {
    const auto fits = [](const at::Tensor& tensor, at::IntArrayRef sizes) {
      return FusedBackward::can_take(tensor) && tensor.sizes() == sizes;
    };
    if (!FusedBackward::can_take(x) || x.dim() != 3 || states[0].dim() != 3 || layers < 1 ||
        std::ssize(weights) != layers * directions * each)
      return false;
    const int64_t width = states[0].size(2);
    const int64_t gates = (2 + std::ssize(states)) * width;
    for (int64_t i = 0; i < std::ssize(weights); ++i) {
      const int64_t inputs = i % each == 1           ? width
                             : i < directions * each ? x.size(2)
                                                     : directions * width;
      if (!(i % each < 2 ? fits(weights[i], {gates, inputs}) : fits(weights[i], gates)) ||
          !weights[i].is_contiguous())
        return false;
    }
    return std::ranges::all_of(states, [&](const at::Tensor& state) {
      return fits(state, {layers * directions, x.size(batch_first ? 0 : 1), width});
    });
  }

  /// Returns the output, and then the last states.
  std::vector<at::Tensor> run() const {
    at::Tensor y = batch_first ? x.transpose(0, 1).contiguous() : x;
    std::vector<std::vector<at::Tensor>> last(states.size());
    for (int64_t layer = 0; layer < layers; ++layer) {
      std::vector<at::Tensor> sides;
      for (int64_t i = layer * directions; i < (layer + 1) * directions; ++i) {
        const auto weight = [&](int64_t kind) {
          return kind < each ? weights[i * each + kind] : at::Tensor();
        };
        const auto outputs = TimeSteps{i > layer * directions}.forward(
            {at::linear(y, weight(0), weight(2)).contiguous(), weight(1), weight(3), states[0][i],
             states.size() > 1 ? states[1][i] : at::Tensor()});
        sides.push_back(outputs[0]);
        for (size_t s = 0; s < last.size(); ++s) last[s].push_back(outputs[1 + s]);
      }
      y = directions == 1 ? sides[0] : at::cat(sides, 2);
      if (dropout != 0 && layer + 1 < layers) y = at::dropout(y, dropout, /*train=*/true);
    }
    std::vector<at::Tensor> results{batch_first ? y.transpose(0, 1) : y};
    for (const std::vector<at::Tensor>& some : last) results.push_back(at::stack(some));
    return results;
  }

  const at::Tensor& x;
  at::TensorList states, weights;
  /// Each direction of each layer has two matrices, and may have two biases.
  int64_t each, layers;
  double dropout;
  int64_t directions;
  bool batch_first;
};

std::optional<TwoTensors> fast_gru(const at::Tensor& x, const at::Tensor& state,
                                   at::TensorList weights, bool has_biases, int64_t layers,
                                   double dropout, bool train, bool bidirectional,
                                   bool batch_first) {
  const RecurrentLayers call{x,
                             state,
                             weights,
                             has_biases ? 4 : 2,
                             layers,
                             train ? dropout : 0,
                             bidirectional ? 2 : 1,
                             batch_first};
  if (!call.is_valid()) return {};
  const std::vector<at::Tensor> results = call.run();
  return {{results[0], results[1]}};
}

std::optional<ThreeTensors> fast_lstm(const at::Tensor& x, at::TensorList states,
                                      at::TensorList weights, bool has_biases, int64_t layers,
                                      double dropout, bool train, bool bidirectional,
                                      bool batch_first) {
  const RecurrentLayers call{x,
                             states,
                             weights,
                             has_biases ? 4 : 2,
                             layers,
                             train ? dropout : 0,
                             bidirectional ? 2 : 1,
                             batch_first};
  if (states.size() != 2 || !call.is_valid()) return {};
  const std::vector<at::Tensor> results = call.run();
  return {{results[0], results[1], results[2]}};
}

/// These pick the overloads for sequences that are not packed.
constexpr at::_ops::gru_input::ptr_schema kComposedGru = at::compositeimplicitautograd::gru;
constexpr at::_ops::lstm_input::ptr_schema kComposedLstm = at::compositeimplicitautograd::lstm;

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  override_composite<at::_ops::gru_input, fast_gru, kComposedGru>(library);
  override_composite<at::_ops::lstm_input, fast_lstm, kComposedLstm>(library);
}

}  // namespace blockgraph::detail
