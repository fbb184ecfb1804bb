#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The nodes, in program order, that make `values` what they are after the graph's last node, and
/// that `nodes` need, those included. Writes through any alias count. The producer of a value that
/// is `given` is not needed.
std::vector<NodeId> slice(const GraphData& graph, std::span<const ValueId> values,
                          std::span<const NodeId> nodes = {},
                          const std::function<bool(ValueId)>& given = {});

}  // namespace blockgraph::detail
