#pragma once

#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {

/// An arrangement of a graph's nodes along a line of numbered places, which stages then divide. No
/// node lies after one that depends on it, so data only flows to later stages.
struct Places {
  /// Each node's place, which is at most its own position.
  std::vector<size_t> of_nodes;
  /// The blocks that can be given a stage, each with the places that all its calls cover. They are
  /// ordered by their first place, and each comes before those inside it.
  std::vector<BlockCall> of_blocks;
};

/// Returns one or two arrangements. The first is program order, in which only a block that is
/// called once can have a stage. If a block has several calls that do not feed each other, as an
/// encoder for two views does, the second gives its later calls the places of its first.
std::vector<Places> ways_to_place(const GraphData& graph, const ConfigSet& eligible);

/// Returns for each place whether a pipeline would refuse a stage that begins there, by the rules
/// of `cut_by_stage`. `places` has each node's place.
std::vector<bool> barred_places(const GraphData& graph, std::span<const size_t> places);

}  // namespace blockgraph::detail
