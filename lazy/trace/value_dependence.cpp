#include "blockgraph/lazy/trace/value_dependence.h"

#include <algorithm>

namespace blockgraph::detail {
namespace {

constexpr size_t kMarkedDims = 64;

void mark_dim(TensorType& type, size_t dim) {
  if (dim < std::min(type.sizes.size(), kMarkedDims)) type.value_dependent |= uint64_t{1} << dim;
}

void mark_chosen(const NodeData& node, const TensorType& input, TensorType& result) {
  if (node.is("one_hot")) return mark_dim(result, result.sizes.size() - 1);
  if (node.is("index")) {
    const ValueIds& indices = node.arguments[1].values;
    const auto first = std::ranges::find_if(indices, [](ValueId id) { return id != kNoValue; });
    return mark_dim(result, first - indices.begin());
  }
  if (result.sizes.size() < 2 || result.sizes.size() != input.sizes.size() ||
      node.has(Fact::kListsPositions))
    return mark_dim(result, 0);
  for (size_t dim = 0; dim < result.sizes.size(); ++dim) {
    if (result.sizes[dim] != input.sizes[dim]) mark_dim(result, dim);
  }
}

void mark_inherited(const TensorType& input, TensorType& result) {
  const size_t rank = input.sizes.size();
  for (size_t dim = 0; dim < rank; ++dim) {
    if (!input.depends_on_values(dim)) continue;
    const int64_t size = input.sizes[dim];
    // A reduction has taken this dimension, and left another of its size.
    if (result.sizes.size() < rank &&
        std::ranges::count(result.sizes, size) < std::ranges::count(input.sizes, size))
      continue;
    const bool in_place = dim < result.sizes.size() && result.sizes[dim] == size;
    mark_dim(result, in_place ? dim : std::ranges::find(result.sizes, size) - result.sizes.begin());
  }
}

}  // namespace

void mark_value_dependent_sizes(GraphData& graph, const NodeData& node, bool chooses_sizes) {
  // What is scattered into a tensor does not decide its size.
  const bool like_first = !node.writes.empty() || node.has(Fact::kScatters);
  for (const ValueId output : node.outputs) {
    TensorType& result = graph[output].type;
    if (chooses_sizes && !node.inputs.empty())
      mark_chosen(node, graph[node.inputs[0]].type, result);
    for (const ValueId input : node.inputs) {
      if (graph[input].type.value_dependent != 0) mark_inherited(graph[input].type, result);
      if (like_first) break;
    }
  }
}

}  // namespace blockgraph::detail
