#include "blockgraph/lazy/pipeline/sample_ops.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

namespace blockgraph::detail {
namespace {

/// Returns the axis of an op's first input along which a sequence runs, if it is a layer for those.
std::optional<int64_t> time_axis(const GraphData& graph, const NodeData& node, bool begins_call) {
  const auto rank = std::ssize(graph[node.inputs[0]].type.sizes);
  if (node.has(Fact::kAttention)) return rank - 2;
  if (rank != 3) return std::nullopt;
  const Argument* batch_first = argument_named(node, "batch_first");
  if (node.has(Fact::kRecurrentLayer) && batch_first != nullptr)
    return batch_first->constant.toBool() ? 1 : 0;
  return begins_call && node.site.scope &&
                 node.site.scope->class_name().ends_with("MultiheadAttention")
             ? std::optional(0)
             : std::nullopt;
}

/// Returns the label that an einsum gives to a dimension of an operand, which is a dot under an
/// ellipsis.
char label_of(std::string equation, size_t operand, int64_t dim, int64_t rank) {
  std::erase(equation, ' ');
  for (; operand > 0; --operand) equation.erase(0, equation.find(',') + 1);
  std::string labels = equation.substr(0, equation.find_first_of(",-"));
  if (const size_t dots = labels.find("..."); dots != std::string::npos)
    labels.replace(dots, 3, rank + 3 - labels.size(), '.');
  return labels.at(dim);
}

}  // namespace

const Argument* argument_named(const NodeData& node, std::string_view name) {
  const auto position = node.op ? node.op->schema().argumentIndexWithName(name) : std::nullopt;
  return position ? &node.arguments[*position] : nullptr;
}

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

bool pairs_samples(const GraphData& graph, const NodeData& node, const SampleAxes& axes) {
  if (node.is("pdist") || node.is("cov") || node.is("corrcoef")) return true;
  if (node.inputs.size() < 2 || !axes[index(node.inputs[0])] || !axes[index(node.inputs[1])])
    return false;
  const auto dim = [&](size_t operand) { return axes[index(node.inputs[operand])]->dim; };
  const auto rank = [&](size_t operand) {
    return std::ssize(graph[node.inputs[operand]].type.sizes);
  };
  const auto from_end = [&](size_t operand) { return rank(operand) - dim(operand); };
  if (node.is("einsum")) {
    const std::string& equation = node.arguments[0].constant.toStringRef();
    return label_of(equation, 0, dim(0), rank(0)) != label_of(equation, 1, dim(1), rank(1));
  }
  if (node.has(Fact::kMatrixProduct) || node.is("linear") || node.is("cdist"))
    return from_end(0) == 2 && from_end(1) == (node.has(Fact::kMatrixProduct) ? 1 : 2);
  const bool broadcasts = (node.op && is_elementwise(*node.op)) || node.is("cosine_similarity");
  return broadcasts && from_end(0) != from_end(1) && graph[node.inputs[0]].type.sizes[dim(0)] > 1;
}

bool lists_by_values(const NodeData& node) {
  return node.has(Fact::kListsPositions) || node.has(Fact::kGivesLengths) ||
         node.is("nonzero_numpy") || (node.is("where") && node.arguments.size() == 1);
}

std::optional<std::vector<int64_t>> dims_of(const GraphData& graph, const NodeData& node) {
  const Argument* along = argument_named(node, "dim");
  if (along == nullptr && !node.has(Fact::kBroadcasts)) along = argument_named(node, "dims");
  if (along == nullptr || !(along->constant.isInt() || along->constant.isIntList()))
    return std::nullopt;
  std::vector<int64_t> dims = along->constant.isInt() ? std::vector{along->constant.toInt()}
                                                      : along->constant.toIntVector();
  for (int64_t& dim : dims) dim += dim < 0 ? std::ssize(graph[node.inputs[0]].type.sizes) : 0;
  return dims;
}

std::optional<int64_t> reduction_of(const NodeData& node) {
  const Argument* reduction = argument_named(node, "reduction");
  return reduction != nullptr && reduction->constant.isInt()
             ? std::optional(reduction->constant.toInt())
             : std::nullopt;
}

bool is_division(const NodeData& node) { return node.has(Fact::kDivides); }

bool may_ignore_targets(const NodeData& node) {
  return node.has(Fact::kIgnoresTargets) && reduction_of(node) == at::Reduction::Mean;
}

}  // namespace blockgraph::detail
