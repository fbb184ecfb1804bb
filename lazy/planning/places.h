#pragma once

#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {

/// A line on which a graph's nodes are laid out, so that any cuts of it are possible stages. No
/// node lies after one that depends on it.
struct Places {
  /// Each node's place, which is at most its own position.
  std::vector<size_t> of_nodes;
  /// The blocks that can be given a stage, each with the places that all its calls cover. They are
  /// ordered by their first place, and each comes before those inside it.
  std::vector<BlockCall> of_blocks;
};

/// Returns program order, in which only a block that is called once can have a stage. If some
/// block's calls do not feed each other, as with an encoder for two views, a second way lays its
/// later calls over the first.
std::vector<Places> ways_to_place(const GraphData& graph, const ConfigSet& eligible);

/// Returns for each place whether a pipeline would refuse a stage that begins there, by the rules
/// of `cut_by_stage`. `places` has each node's place.
std::vector<bool> barred_places(const GraphData& graph, std::span<const size_t> places);

}  // namespace blockgraph::detail
