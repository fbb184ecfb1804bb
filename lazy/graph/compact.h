#pragma once

#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

struct Compacted {
  GraphData graph;
  /// Maps the old ids to the new ones.
  std::unordered_map<NodeId, NodeId> nodes;
  std::unordered_map<ValueId, ValueId> values;
};

/// A graph of just `nodes`, in that order. Whatever else they read must be among `inputs`, or be a
/// value that no op made.
Compacted compact(const GraphData& graph, std::span<const NodeId> nodes,
                  std::span<const ValueId> inputs, std::span<const ValueId> outputs);

}  // namespace blockgraph::detail
