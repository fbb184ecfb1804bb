#pragma once

#include <optional>
#include <vector>

#include "blockgraph/lazy/graph/graph_data.h"

// Follows the samples of a batch through a graph, from its shapes alone.
namespace blockgraph::detail {

/// Position p along `dim` is of sample p / inner % samples. So the dimension may hold more than
/// the batch, as after a view from [batch, length, width] to [batch * length, width].
struct BatchAxis {
  int64_t dim = 0;
  int64_t inner = 1;
};

/// For each value, where its samples lie. The inputs that have `samples` along `dim` hold the
/// batch. A value that depends on none of them has no axis, and nor has one that mixes the samples.
std::vector<std::optional<BatchAxis>> batch_axes(const GraphData& graph, int64_t dim,
                                                 int64_t samples);

/// Does the same for inputs that each have the samples along the dimension in `dims`, if any.
std::vector<std::optional<BatchAxis>> batch_axes(const GraphData& graph,
                                                 std::span<const std::optional<int64_t>> dims,
                                                 int64_t samples);

/// `tensor` with the samples along its first dimension, and nothing else there.
at::Tensor batch_first(const at::Tensor& tensor, BatchAxis axis, int64_t samples);

/// Whether the node's results hold nothing but the elements of its inputs: views, and copies
/// into another shape or layout.
bool only_rearranges(const GraphData& graph, const NodeData& node);

}  // namespace blockgraph::detail
