#include <ATen/Parallel.h>

#include "blockgraph/lazy/inference/op_rules.h"
#include "blockgraph/lazy/kernels/tasks.h"

namespace blockgraph::detail {
namespace {

/// One call of an LSTM or a GRU, whose ops have their arguments in the same places.
class RecurrentCall {
 public:
  RecurrentCall(OpContext& c, bool has_cells)
      : c_(c),
        x_(c.tensor(0)),
        states_(has_cells ? c.arguments[1].toTensorVector() : std::vector{c.tensor(1)}),
        weights_(c.arguments[2].toTensorVector()),
        has_cells_(has_cells),
        per_direction_(c.arguments[3].toBool() ? 4 : 2),
        layers_(c.arguments[4].toInt()),
        directions_(c.arguments[7].toBool() ? 2 : 1),
        batch_first_(c.arguments[8].toBool()) {}

  at::Tensor run() {
    if (c_.arguments[6].toBool() && c_.arguments[5].toDouble() != 0)
      return c_.decline("it has dropout");
    if (!is_valid()) return {};
    ValueComputer& computer = c_.pending.computer;
    PendingValue::Ptr x = computed(x_);
    const KernelLog::Timer timer(computer.log, c_.number, has_cells_ ? "LSTM" : "GRU");
    for (const at::Tensor& state : states_) {
      const PendingValue::Ptr& last = last_states_.emplace_back(computer.empty(state.sizes()));
      kernels::apply({}, computed(state)->data(), last->numel, last->mutable_data());
      c_.more.push_back(c_.pending.add(last));
    }
    for (int64_t layer = 0; layer < layers_; ++layer) x = run_layer(layer, *x);
    // Eager's result has its time steps outermost in memory.
    const int64_t row = directions_ * width_;
    return batch_first_ ? c_.pending.add(x, {row, batch_ * row, 1}) : c_.pending.add(x);
  }

 private:
  PendingValue::Ptr computed(const at::Tensor& tensor) const {
    PendingValue::Ptr value = c_.pending.read(tensor);
    c_.pending.computer.compute(*value);
    return value;
  }

  bool is_valid() {
    if (!c_.can_read(x_) || x_.dim() != 3 || states_.size() != (has_cells_ ? 2U : 1U) ||
        !c_.can_read(states_[0]) || states_[0].dim() != 3 ||
        std::ssize(weights_) != layers_ * directions_ * per_direction_)
      return false;
    batch_ = x_.size(batch_first_ ? 0 : 1);
    width_ = states_[0].size(2);
    gates_ = (has_cells_ ? 4 : 3) * width_;
    const auto fits = [&](const at::Tensor& tensor, at::IntArrayRef sizes) {
      return c_.can_read(tensor) && tensor.sizes() == sizes;
    };
    for (int64_t i = 0; i < std::ssize(weights_); ++i) {
      const int64_t inputs = i < directions_ * per_direction_ ? x_.size(2) : directions_ * width_;
      const int64_t kind = i % per_direction_;
      if (kind < 2 ? !fits(weights_[i], {gates_, kind == 0 ? inputs : width_})
                   : !fits(weights_[i], gates_))
        return false;
    }
    return std::ranges::all_of(states_, [&](const at::Tensor& state) {
      return fits(state, {layers_ * directions_, batch_, width_});
    });
  }

  PendingValue::Ptr run_layer(int64_t layer, const PendingValue& x) {
    ValueComputer& computer = c_.pending.computer;
    const int64_t positions = x.sizes[0] * x.sizes[1];
    const int64_t length = positions / batch_;
    PendingValue::Ptr y = computer.empty({x.sizes[0], x.sizes[1], directions_ * width_});
    const PendingValue::Ptr gates = computer.empty({directions_, positions, gates_});
    std::vector<PendingValue::Ptr> own;
    for (int64_t i = 0; i < directions_ * per_direction_; ++i)
      own.push_back(computed(weights_[layer * directions_ * per_direction_ + i]));

    // Each direction gets a thread, unless more threads could share the work of each time step.
    const bool shares_steps = at::get_num_threads() > 2 && batch_ * gates_ * width_ > (1 << 22);
    const int64_t cycles = shares_steps ? 0 : positions * gates_ * width_ / 8;
    kernels::run_ranges(directions_, 1, cycles, [&](int64_t begin, int64_t end) {
      for (int64_t direction = begin; direction < end; ++direction) {
        const auto weight = [&](int64_t kind) {
          return kind < per_direction_ ? own[direction * per_direction_ + kind]->data() : nullptr;
        };
        const int64_t state = (layer * directions_ + direction) * batch_ * width_;
        float* own_gates = gates->mutable_data() + direction * positions * gates_;
        const kernels::Step bias{kernels::Step::Kind::kAdd, {weight(2), gates_}};
        kernels::linear({weight(0), gates_, x.sizes[2]}, x.data(), positions,
                        {&bias, weight(2) != nullptr ? 1U : 0U}, own_gates);
        kernels::recur({.length = length,
                        .batch = batch_,
                        .reversed = direction == 1,
                        .weights = {weight(1), gates_, width_},
                        .bias = weight(3),
                        .gates = own_gates,
                        .time_stride = batch_first_ ? 1 : batch_,
                        .sample_stride = batch_first_ ? length : 1,
                        .hidden = last_states_[0]->mutable_data() + state,
                        .cell = has_cells_ ? last_states_[1]->mutable_data() + state : nullptr},
                       y->mutable_data() + direction * width_, directions_ * width_);
      }
    });
    return y;
  }

  OpContext& c_;
  const at::Tensor& x_;
  std::vector<at::Tensor> states_, weights_;
  bool has_cells_;
  /// Each direction of each layer has two matrices, and may have two biases.
  int64_t per_direction_;
  int64_t layers_, directions_;
  bool batch_first_;
  int64_t batch_ = 0, width_ = 0, gates_ = 0;
  std::vector<PendingValue::Ptr> last_states_;
};

template <bool kHasCells>
at::Tensor recurrent_rule(OpContext& c) {
  return RecurrentCall(c, kHasCells).run();
}

}  // namespace

std::span<const NamedRule> recurrent_rules() {
  static constexpr auto kRules = std::to_array<NamedRule>(
      {{"lstm", "input", recurrent_rule<true>}, {"gru", "input", recurrent_rule<false>}});
  return kRules;
}

}  // namespace blockgraph::detail
