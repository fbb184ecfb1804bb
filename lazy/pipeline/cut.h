#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The values that one stage hands straight to a later one.
struct Transfer {
  int from = 0, to = 0;
  std::vector<ValueId> values;
};

/// One of a graph's outputs, which is wanted on a later stage too.
struct Delivery {
  size_t output = 0;
  int stage = 0;
};

/// A graph in stages, under the config as it was.
struct Cut {
  /// For each node, and for each of the graph's outputs and then each delivery.
  std::vector<int> stages, output_stages;
  /// The nodes of each stage.
  std::vector<std::vector<NodeId>> nodes;
  /// The transfers, sorted by `from` and then by `to`.
  std::vector<Transfer> transfers;
};

/// Throws, naming the blocks, for a gap in the ids, for anything that flows to an earlier stage,
/// and for memory that the stages could not keep apart.
Cut cut_by_stage(const GraphData& graph, std::span<const Delivery> deliveries = {});

/// For each stage, the first block that lies wholly in it, or else that of its first op.
std::vector<std::string> first_blocks(const GraphData& graph, const Cut& cut);

}  // namespace blockgraph::detail
