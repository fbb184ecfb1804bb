#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

struct SliceLimits {
  /// The values whose producers are not needed.
  std::function<bool(ValueId)> given;
  /// The nodes that may be taken; by default all.
  std::function<bool(NodeId)> within;
};

/// The nodes, in program order, that make `values` what they are after the graph's last node, and
/// that `nodes` need, those included. Writes through any alias count.
std::vector<NodeId> slice(const GraphData& graph, std::span<const ValueId> values,
                          std::span<const NodeId> nodes = {}, const SliceLimits& limits = {});

}  // namespace blockgraph::detail
