#include "blockgraph/lazy/pipeline/sample_flow.h"
#include "blockgraph/lazy/graph/block_calls.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/pipeline/sample_ops.h"

namespace blockgraph::detail {
namespace {

class FlowAnalysis {
 public:
  FlowAnalysis(const GraphData& graph, std::span<const InputSamples> inputs, int64_t samples)
      : graph_(graph), samples_(samples), states_(graph.values.size()) {
    std::vector<std::optional<int64_t>> dims;
    for (size_t i = 0; i < inputs.size(); ++i) {
      using enum InputSamples::Kind;
      const auto [kind, where] = inputs[i];
      dims.push_back(kind == kAlong ? std::optional(where) : std::nullopt);
      states_[index(graph.inputs[i])] = {.kind = kind == kAlong  ? Kind::kEach
                                                 : kind == kItem ? Kind::kOne
                                                 : kind == kRows ? Kind::kSelected
                                                                 : Kind::kFixed,
                                         .sample = where};
    }
    axes_ = batch_axes(graph, dims, samples);
  }

  SampleFlow run(std::span<const ValueId> results, std::span<const ValueId> averaged) && {
    flow_.sequence = find_split_sequence(graph_, axes_, samples_);
    is_averaged_.resize(graph_.nodes.size());
    is_needed_.resize(graph_.nodes.size());
    for (const NodeId id : slice(graph_, averaged)) is_averaged_[index(id)] = true;
    // A read of a value has no result in the graph, and so is behind none.
    std::vector<NodeId> reads = all_nodes(graph_);
    std::erase_if(reads, [&](NodeId id) { return graph_[id].expected.isNone(); });
    for (const NodeId id : slice(graph_, results)) is_needed_[index(id)] = true;
    for (const NodeId id : slice(graph_, results, reads)) visit(id);
    for (const ValueId result : averaged) {
      const State state = pooled(state_of(result), graph_[result].producer);
      std::ranges::copy_if(state.sums, std::back_inserter(flow_.sums),
                           [](const SampleFlow::Sum& sum) { return sum.scale != 0; });
    }
    return std::move(flow_);
  }

 private:
  /// The later a kind, the more it prevails among the operands of an op.
  enum class Kind : uint8_t {
    /// The value does not depend on the samples.
    kFixed,
    /// It belongs to one sample, or to a run of them that begins with that one.
    kOne,
    /// It has an equal part for each sample, along an axis that may not be known.
    kEach,
    /// It has rows of some samples, as many as their values decide.
    kSelected,
    /// It follows from all the samples together.
    kPooled
  };
  struct State {
    Kind kind = Kind::kFixed;
    int64_t sample = 0;
    /// For a fixed value, whether it follows from a draw.
    bool is_random = false;
    /// For a value that is not pooled, how the last ops have scaled it.
    double scale = 1;
    bool is_divided = false, is_mean = false, follows_read = false;
    std::vector<SampleFlow::Sum> sums;
  };

  State state_of(ValueId id) const {
    const ValueData& value = graph_[id];
    const State& state = states_[index(id)];
    if (state.kind != Kind::kFixed) return state;
    // No op that was seen made it, as with the result of data() or of autograd::grad.
    if (!value.producer && value.role == Role::kActivation)
      return value.view_of ? state_of(*value.view_of) : State{Kind::kEach};
    const auto written = written_.find(value.storage);
    return written != written_.end() ? written->second : state;
  }

  /// Returns a state as a term of a pooled value. One sample's value is a sum of one term.
  static State pooled(State state, std::optional<NodeId> node) {
    if (state.kind == Kind::kOne && node)
      state.sums = {{*node, state.scale, 0, state.is_divided, state.is_mean, state.follows_read}};
    return {.kind = Kind::kPooled, .sums = std::move(state.sums)};
  }

  void note_mixing(NodeId id) {
    if (!flow_.mixing && is_needed_[index(id)]) flow_.mixing = id;
  }
  void note_weighted_mean(NodeId id) {
    if (!flow_.weighted_mean && is_averaged_[index(id)]) flow_.weighted_mean = id;
  }

  void visit(NodeId id) {
    const NodeData& node = graph_[id];
    has_read_ |= node.can_miss();
    if ((node.expected.isDouble() || node.expected.isInt()) && !node.inputs.empty() &&
        state_of(node.inputs[0]).kind == Kind::kPooled)
      pooled_numbers_.push_back(node.expected.toScalar().toDouble());
    // The other operands of view_as, type_as and the like lend no values.
    const bool reads_first_alone = only_rearranges(graph_, node) || node.is("type_as") ||
                                   node.is("to") || node.has(Fact::kUpdatesStatistics);
    std::vector<State> operands;
    for (size_t i = 0; i < node.inputs.size() && !node.has(Fact::kTakesOptions); ++i) {
      const bool is_overwritten = i == 0 && node.has(Fact::kOverwrites);
      operands.push_back(is_overwritten || (i > 0 && reads_first_alone) ? State()
                                                                        : state_of(node.inputs[i]));
    }
    State state = derive(id, operands);
    for (size_t result = 0; result < node.outputs.size(); ++result) {
      if (state.kind == Kind::kOne && node.is("unbind") && operands[0].kind == Kind::kEach)
        state.sample = static_cast<int64_t>(result);
      states_[index(node.outputs[result])] = state;
      if (const auto first = first_of_run(node, result); first && state.kind == Kind::kEach)
        states_[index(node.outputs[result])] = {Kind::kOne, *first};
    }
    for (const ValueId written : node.writes) {
      if (state.kind == Kind::kFixed || node.has(Fact::kUpdatesStatistics)) continue;
      State& memory = written_[graph_[written].storage];
      const bool has_other_sample = memory.kind != Kind::kFixed && memory.sample != state.sample;
      const bool fills_a_row = state.kind == Kind::kOne && graph_[written].view_of;
      memory = has_other_sample || fills_a_row ? State{std::max(state.kind, Kind::kEach)} : state;
    }
  }

  /// If a result is a slice with only some of the samples, this returns the first of those.
  std::optional<int64_t> first_of_run(const NodeData& node, size_t result) const {
    if (node.inputs.empty() || !axes_[index(node.inputs[0])]) return std::nullopt;
    const ValueData& from = graph_[node.inputs[0]];
    const ValueData& to = graph_[node.outputs[result]];
    const auto [dim, inner] = *axes_[index(node.inputs[0])];
    if (from.storage != to.storage || from.type.strides.empty() || node.has(Fact::kReshapes) ||
        from.type.sizes.size() != to.type.sizes.size() || from.type.strides[dim] == 0 ||
        from.type.strides[dim] != to.type.strides[dim] ||
        to.type.sizes[dim] >= from.type.sizes[dim] || to.type.sizes[dim] % (inner * samples_) == 0)
      return std::nullopt;
    return (to.storage_offset - from.storage_offset) / (from.type.strides[dim] * inner);
  }

  State derive(NodeId id, std::span<const State> operands) {
    const NodeData& node = graph_[id];
    std::vector<State> dependent;
    std::ranges::copy_if(operands, std::back_inserter(dependent),
                         [](const State& state) { return state.kind != Kind::kFixed; });
    if (dependent.empty())
      return {.is_random = node.random || std::ranges::any_of(operands, &State::is_random)};
    if (dependent.size() == 1 &&
        (node.has(Fact::kMultiplies) || (is_division(node) && operands[0].kind != Kind::kFixed)))
      return scaled(id, dependent[0]);

    const auto count = [&](Kind kind) { return std::ranges::count(dependent, kind, &State::kind); };
    const bool has_several_samples = std::ranges::any_of(dependent, [&](const State& state) {
      return state.kind == Kind::kOne && state.sample != dependent[0].sample;
    });
    const bool joins = node.has(Fact::kConcatenates) || node.is("stack");
    if (count(Kind::kOne) == std::ssize(dependent)) {
      if (joins && (has_several_samples || (samples_ == 1 && node.inputs.size() == 1)))
        return {Kind::kSelected};
      if (!has_several_samples) return of_one_sample(node, dependent);
      if (!node.outputs.empty() && graph_[node.outputs[0]].type.numel() > 1) {
        note_mixing(id);
        return {Kind::kEach};
      }
    }
    if (count(Kind::kOne) + count(Kind::kPooled) == std::ssize(dependent))
      return combine_pooled(id, operands);
    if (count(Kind::kPooled) > 0) {
      const bool divides_by_count =
          is_division(node) && operands.back().kind == Kind::kPooled &&
          !std::ranges::all_of(operands.back().sums, &SampleFlow::Sum::is_mean) &&
          !graph_[node.inputs.back()].type.requires_grad;
      divides_by_count ? note_weighted_mean(id) : void();
      note_mixing(id);
      return {count(Kind::kSelected) > 0 ? Kind::kSelected : Kind::kEach};
    }
    return per_sample(id, operands, std::ranges::max(dependent, {}, &State::kind));
  }

  /// Returns the state of a product or a quotient of `state` and something fixed.
  State scaled(NodeId id, State state) {
    const NodeData& node = graph_[id];
    const c10::IValue& number = node.arguments[1].constant;
    if (!number.isInt() && !number.isDouble()) return state;
    const double given = number.toScalar().toDouble();
    const double factor = is_division(node) ? 1 / given : given;
    const auto is_near = [](double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(b); };
    const auto divides_by = [&](int64_t count) {
      return is_near(factor * static_cast<double>(count), 1);
    };
    // A half is too common a factor to be taken for the inverse of two samples.
    const auto surely_divides_by = [&](int64_t count) {
      return divides_by(count) && is_division(node) && count != 2 && (number.isInt() || count > 1);
    };
    const bool may_follow_samples =
        divides_by(samples_) || is_near(factor, static_cast<double>(samples_)) ||
        (number.isInt() && samples_ > 2 && number.toInt() % samples_ == 0);
    const auto is_given = [&](double read) { return read != 1 && is_near(given, read); };
    if (is_division(node) && std::ranges::any_of(pooled_numbers_, is_given)) note_weighted_mean(id);
    const auto apply = [&](auto& term, int64_t elements) {
      term.scale *= factor;
      term.follows_read |= has_read_;
      term.is_mean = term.is_divided ? term.is_mean && !may_follow_samples
                                     : surely_divides_by(samples_) || surely_divides_by(elements);
      term.is_divided |= divides_by(samples_) || divides_by(elements);
    };
    apply(state, 0);
    for (SampleFlow::Sum& sum : state.sums) apply(sum, sum.elements);
    return state;
  }

  bool is_linear(const NodeData& node) const {
    return node.has(Fact::kLinear) || only_rearranges(graph_, node) || node.is("sum") ||
           node.is("mean");
  }

  State of_one_sample(const NodeData& node, std::span<const State> dependent) const {
    State state{Kind::kOne, dependent[0].sample};
    if (!is_linear(node)) return state;
    state.scale = dependent[0].scale;
    state.is_divided = std::ranges::all_of(dependent, &State::is_divided);
    state.is_mean = std::ranges::all_of(dependent, &State::is_mean);
    return state;
  }

  State combine_pooled(NodeId id, std::span<const State> operands) {
    const NodeData& node = graph_[id];
    State state{Kind::kPooled};
    if (!is_linear(node)) note_mixing(id);
    if (is_division(node) && operands.back().kind == Kind::kPooled) {
      // Shares of a count, such as those of the tokens that each expert got, are no mean of a loss.
      const TensorType& quotient = graph_[node.outputs[0]].type;
      if (!graph_[node.inputs.back()].type.requires_grad &&
          (quotient.requires_grad || quotient.numel() == 1))
        note_weighted_mean(id);
      return state;
    }
    for (const State& operand : operands) {
      for (const SampleFlow::Sum& sum : pooled(operand, id).sums) {
        // A loop over the samples adds a term for each, and those are alike.
        const auto is_alike = [&](const SampleFlow::Sum& other) {
          return other.scale == sum.scale && other.is_divided == sum.is_divided &&
                 other.is_mean == sum.is_mean && other.elements == sum.elements;
        };
        if (std::ranges::none_of(state.sums, is_alike)) state.sums.push_back(sum);
      }
    }
    return state;
  }

  /// Whether a product sums over the axis that has the samples.
  bool contracts_samples(const NodeData& node) const {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const std::optional<BatchAxis>& axis = axes_[index(node.inputs[i])];
      if (!axis) continue;
      const int64_t rank = std::ssize(graph_[node.inputs[i]].type.sizes);
      if (node.is("dot") || (node.is("einsum") && !axes_[index(node.outputs[0])]) ||
          (node.has(Fact::kMatrixProduct) &&
           axis->dim == std::max<int64_t>(i == 0 ? rank - 1 : rank - 2, 0)))
        return true;
    }
    return false;
  }

  /// Returns the state of an op that picks or scatters elements by indices.
  State indexed(NodeId id, std::span<const State> operands, Kind kind, bool along_samples) {
    const NodeData& node = graph_[id];
    if (node.has(Fact::kScatters) && operands[0].kind == Kind::kFixed && kind == Kind::kEach &&
        graph_[node.outputs[0]].type.numel() % samples_ != 0)
      return {.kind = Kind::kPooled, .sums = {{id}}};
    if (!node.has(Fact::kSelects))
      return {operands[0].kind == Kind::kEach ? Kind::kEach : std::max(kind, Kind::kEach)};
    bool is_masked = false;
    for (size_t i = 1; i < operands.size(); ++i)
      is_masked |=
          graph_[node.inputs[i]].type.dtype == at::kBool && operands[i].kind != Kind::kFixed;
    if (is_masked) return {Kind::kSelected};
    const std::optional<BatchAxis>& axis = axes_[index(node.inputs[0])];
    if (node.is("index") && axis) {
      const ValueIds& indices = node.arguments[1].values;
      along_samples = axis->dim < std::ssize(indices) && indices[axis->dim] != kNoValue;
    }
    // The samples are shuffled, as for mixup.
    if (along_samples && std::ranges::any_of(operands, &State::is_random)) note_mixing(id);
    return {kind};
  }

  /// Returns the state of an op on samples that are still apart. `most` is its operand of the
  /// latest kind.
  State per_sample(NodeId id, std::span<const State> operands, const State& most) {
    const NodeData& node = graph_[id];
    if (node.outputs.empty()) return {most.kind};
    const TensorType& first = graph_[node.inputs[0]].type;
    const std::optional<BatchAxis> axis =
        operands[0].kind == Kind::kSelected ? std::optional(BatchAxis())
        : operands[0].kind != Kind::kEach   ? std::nullopt
        // Where the axis has been lost, a reduction most likely finds the samples along the first.
        : node.has(Fact::kReduces) ? axes_[index(node.inputs[0])].value_or(BatchAxis())
                                   : axes_[index(node.inputs[0])];
    const std::optional<std::vector<int64_t>> dims = dims_of(graph_, node);
    const bool along_samples =
        axis && dims && (dims->empty() || std::ranges::count(*dims, axis->dim) > 0);

    if (along_samples && (node.is("select") || node.is("unbind")) && most.kind == Kind::kEach &&
        first.sizes[axis->dim] == samples_) {
      const int64_t sample = node.is("select") ? node.arguments[2].constant.toInt() : 0;
      return {Kind::kOne, sample < 0 ? sample + samples_ : sample};
    }
    if (most.kind == Kind::kEach && pairs_samples(graph_, node, axes_)) note_mixing(id);
    if (lists_by_values(node)) return {Kind::kSelected};
    if (only_rearranges(graph_, node) || node.has(Fact::kLinear) || node.has(Fact::kConcatenates))
      return std::ranges::count(operands, Kind::kFixed, &State::kind) + 1 == std::ssize(operands)
                 ? most
                 : State{most.kind};
    if (node.has(Fact::kSelects) || argument_named(node, "index") != nullptr ||
        argument_named(node, "indices") != nullptr)
      return indexed(id, operands, most.kind, along_samples);
    if (node.is("repeat_interleave")) return {node.inputs.size() > 1 ? Kind::kSelected : most.kind};

    const bool gives_scalar = graph_[node.outputs[0]].type.sizes.empty() && !first.sizes.empty();
    const std::optional<int64_t> reduction = reduction_of(node);
    if (contracts_samples(node) ||
        ((gives_scalar || along_samples) &&
         (node.is("sum") || node.is("nansum") || node.is("norm") || node.is("linalg_vector_norm") ||
          reduction == at::Reduction::Sum))) {
      const int64_t results = std::max<int64_t>(graph_[node.outputs[0]].type.numel(), 1);
      return {.kind = Kind::kPooled,
              .sums = {{id, node.is("sum") ? most.scale : 1,
                        most.kind == Kind::kEach ? first.numel() / results : 0,
                        node.is("sum") && most.is_divided, node.is("sum") && most.is_mean,
                        most.follows_read}}};
    }
    if ((gives_scalar || along_samples) && (node.is("mean") || reduction == at::Reduction::Mean)) {
      note_mean(id, most.kind);
      return {.kind = Kind::kPooled,
              .sums = {{id, 1 / static_cast<double>(samples_), 0, true, true}}};
    }
    if ((gives_scalar || along_samples) && node.is("nanmean")) note_weighted_mean(id);
    // Rows that values have selected are often sorted or matched within each sample.
    if ((along_samples && most.kind == Kind::kEach) || gives_scalar) note_mixing(id);
    return {gives_scalar || (along_samples && node.has(Fact::kReduces)) ? Kind::kPooled
                                                                        : most.kind};
  }

  void note_mean(NodeId id, Kind kind) {
    const NodeData& node = graph_[id];
    if (!is_averaged_[index(id)]) return;
    ValueId terms = node.inputs[0];
    bool has_indices = false;
    if (may_ignore_targets(node)) {
      const ValueId target = argument_named(node, "target")->values[0];
      has_indices = !at::isFloatingType(graph_[target].type.dtype);
      if (has_indices && !argument_named(node, "weight")->values.empty()) note_weighted_mean(id);
      if (has_indices) terms = target;
    }
    const int64_t count = graph_[terms].type.numel();
    if (has_indices || kind == Kind::kSelected)
      flow_.means.push_back({id, count, kind == Kind::kSelected ? samples_ : count});
  }

  const GraphData& graph_;
  int64_t samples_;
  SampleAxes axes_;
  std::vector<State> states_;
  /// For each storage into which something that depends on the samples was written, its state.
  std::unordered_map<uint32_t, State> written_;
  /// For each node, whether it is behind a result that is taken to be a mean.
  std::vector<bool> is_averaged_;
  /// For each node, whether it is behind any result.
  std::vector<bool> is_needed_;
  bool has_read_ = false;
  /// The values that forward has read of pooled tensors, such as a count of targets.
  std::vector<double> pooled_numbers_;
  SampleFlow flow_;
};

}  // namespace

SampleFlow follow_samples(const GraphData& graph, std::span<const InputSamples> inputs,
                          int64_t samples, std::span<const ValueId> results,
                          std::span<const ValueId> averaged) {
  return FlowAnalysis(graph, inputs, samples).run(results, averaged);
}

at::Tensor count_targets(const NodeData& node, std::span<const at::Tensor> inputs) {
  if (!may_ignore_targets(node) || inputs[1].is_floating_point()) return {};
  return inputs[1].ne(argument_named(node, "ignore_index")->constant.toInt()).sum();
}

}  // namespace blockgraph::detail
