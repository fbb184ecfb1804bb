#include "blockgraph/lazy/pipeline/sample_mixing.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"

namespace blockgraph::detail {
namespace {

const Argument* argument_named(const NodeData& node, std::string_view name) {
  const auto position = node.op ? node.op->schema().argumentIndexWithName(name) : std::nullopt;
  return position ? &node.arguments[*position] : nullptr;
}

/// Returns the axis of an op's first input along which a sequence runs, if it is a layer for those.
std::optional<int64_t> time_axis(const GraphData& graph, const NodeData& node, bool begins_call) {
  const auto rank = std::ssize(graph[node.inputs[0]].type.sizes);
  if (node.has(Fact::kAttention)) return rank - 2;
  if (rank != 3) return std::nullopt;
  const Argument* batch_first = argument_named(node, "batch_first");
  if (node.has(Fact::kRecurrentLayer) && batch_first != nullptr)
    return batch_first->constant.toBool() ? 1 : 0;
  return begins_call && node.site.scope->class_name().ends_with("MultiheadAttention")
             ? std::optional(0)
             : std::nullopt;
}

/// Whether the op works along the axis that has the samples of its first input.
bool runs_along_samples(const GraphData& graph, const NodeData& node, BatchAxis axis) {
  const auto rank = std::ssize(graph[node.inputs[0]].type.sizes);
  const Argument* along = argument_named(node, "dim");
  if (along == nullptr) along = argument_named(node, "dims");
  if (along == nullptr || along->constant.isNone())
    return node.has(Fact::kReduces) && node.inputs.size() == 1;
  const std::vector<int64_t> dims = along->constant.isInt() ? std::vector{along->constant.toInt()}
                                                            : along->constant.toIntVector();
  return dims.empty() || std::ranges::any_of(dims, [&](int64_t dim) {
           return (dim < 0 ? dim + rank : dim) == axis.dim;
         });
}

/// Whether a product has one factor's samples for its rows and the other's for its columns.
bool pairs_samples(const GraphData& graph, const NodeData& node, const SampleAxes& axes) {
  if (!(node.has(Fact::kMatrixProduct) || node.is("linear") || node.is("cdist")) ||
      node.inputs.size() < 2)
    return false;
  const auto from_end = [&](size_t operand) {
    const auto& axis = axes[index(node.inputs[operand])];
    return axis ? std::ssize(graph[node.inputs[operand]].type.sizes) - axis->dim : 0;
  };
  return from_end(0) == 2 && from_end(1) == (node.has(Fact::kMatrixProduct) ? 1 : 2);
}

}  // namespace

std::optional<NodeId> find_split_sequence(const GraphData& graph, const SampleAxes& axes,
                                          int64_t samples) {
  const Scope* last = nullptr;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (node.inputs.empty() || !axes[index(node.inputs[0])]) continue;
    const BatchAxis axis = *axes[index(node.inputs[0])];
    const at::DimVector& sizes = graph[node.inputs[0]].type.sizes;
    const bool begins_call = std::exchange(last, node.site.scope.get()) != node.site.scope.get();
    // One sample could as well lie along any other axis of the size 1.
    const bool is_certain =
        sizes[axis.dim] == samples && (samples > 1 || std::ranges::count(sizes, 1) == 1);
    if (is_certain && time_axis(graph, node, begins_call) == axis.dim) return NodeId(n);
  }
  return std::nullopt;
}

std::optional<NodeId> find_mixing_op(const GraphData& graph, const SampleAxes& axes,
                                     std::span<const ValueId> results) {
  // For a value that follows from a sum over the samples, the op that took it.
  std::vector<std::optional<NodeId>> pooled(graph.values.size());
  const auto has_samples = [&](ValueId id) { return axes[index(id)] && !pooled[index(id)]; };
  for (const NodeId id : slice(graph, results)) {
    const NodeData& node = graph[id];
    if (node.inputs.empty() || node.has(Fact::kUpdatesStatistics)) continue;
    std::optional<NodeId> pool;
    for (const ValueId input : node.inputs) pool = pool ? pool : pooled[index(input)];
    if (pool && std::ranges::any_of(node.inputs, has_samples)) return pool;
    if (node.is("div") && node.inputs.size() == 2 && pooled[index(node.inputs[1])]) return id;
    if (!pool && pairs_samples(graph, node, axes)) return id;
    if (has_samples(node.inputs[0]) && !only_rearranges(graph, node) &&
        !node.has(Fact::kConcatenates) && !node.is("stack") &&
        runs_along_samples(graph, node, *axes[index(node.inputs[0])])) {
      if (!node.is("sum") && !node.is("mean")) return id;
      pool = id;
    }
    for (const ValueId output : node.outputs) pooled[index(output)] = pool;
  }
  return std::nullopt;
}

std::optional<NodeId> find_uneven_mean(const GraphData& graph, std::span<const at::Tensor> inputs) {
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (!node.has(Fact::kIgnoresTargets) ||
        argument_named(node, "reduction")->constant.toInt() != at::Reduction::Mean)
      continue;
    const ValueId target = argument_named(node, "target")->values[0];
    if (at::isFloatingType(graph[target].type.dtype)) continue;
    if (!argument_named(node, "weight")->values.empty()) return NodeId(n);
    const int64_t ignored = argument_named(node, "ignore_index")->constant.toInt();
    const auto has_ignored = [&](ValueId id) {
      const size_t position = std::ranges::find(graph.inputs, id) - graph.inputs.begin();
      return position < inputs.size() &&
             inputs[position].scalar_type() == graph[target].type.dtype &&
             !is_lazy(inputs[position]) && inputs[position].eq(ignored).any().item<bool>();
    };
    const auto writes_ignored = [&](NodeId maker) {
      return std::ranges::any_of(graph[maker].inputs, has_ignored) ||
             (ignored < -1 && std::ranges::any_of(
                                  graph[maker].arguments,
                                  [&](const Argument& argument) {
                                    return argument.constant.isInt() &&
                                           argument.constant.toInt() == ignored;
                                  }));
    };
    if (has_ignored(target) || std::ranges::any_of(slice(graph, {&target, 1}), writes_ignored))
      return NodeId(n);
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
