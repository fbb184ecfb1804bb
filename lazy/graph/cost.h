#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The multiply-adds of a convolution, a matrix product, attention or a recurrent layer; else 0.
int64_t multiply_adds(const GraphData& graph, const NodeData& node);

/// Whether the node may well have multiply-adds that are not known, as a custom op or an FFT does.
bool is_uncounted(const NodeData& node);

bool only_makes_views(const GraphData& graph, const NodeData& node);

/// The node's time in units of one multiply-add, with `per_byte` of them for each byte that it
/// moves.
double estimated_cost(const GraphData& graph, const NodeData& node, double per_byte);

/// The bytes of the node's outputs that are no views.
int64_t activation_bytes(const GraphData& graph, const NodeData& node);

}  // namespace blockgraph::detail
