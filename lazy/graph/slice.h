#pragma once

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/graph/order.h"

namespace blockgraph::detail {

struct SliceLimits {
  /// The values whose producers are not needed.
  std::function<bool(ValueId)> given;
  /// The nodes that may be taken; by default all.
  std::function<bool(NodeId)> within;
  /// For a storage, the position of the first node whose writes to it count.
  std::function<size_t(uint32_t)> first_writer;
};

/// The nodes, in program order, that make `values` what they are after the graph's last node, and
/// that `nodes` need, those included. Writes through any alias count.
std::vector<NodeId> slice(const GraphData& graph, std::span<const ValueId> values,
                          std::span<const NodeId> nodes = {}, const SliceLimits& limits = {});

/// The nodes that make `outputs`, as they are when made or, for a result of the graph, at its end.
/// Stops at `inputs`, and at the writes that came before those.
std::vector<NodeId> slice_between(const GraphData& graph, std::span<const ValueId> inputs,
                                  std::span<const ValueId> outputs);

/// `nodes` with each after the producers of what it reads and after its `extra` orderings. Writes,
/// the uses of their memory, and random draws keep the order that they have in `nodes`.
std::vector<NodeId> sort_nodes(const GraphData& graph, const std::vector<NodeId>& nodes,
                               std::span<const Ordering> extra);

}  // namespace blockgraph::detail
