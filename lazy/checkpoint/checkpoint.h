#pragma once

#include "blockgraph/lazy/checkpoint/tape.h"

namespace blockgraph::detail {

/// The checkpointed regions of some nodes of a graph, under the config as it was.
class Checkpointing {
 public:
  Checkpointing(std::shared_ptr<const GraphData> graph, std::span<const NodeId> nodes);

  /// Feeds a tape with one run of a plan of those nodes. Empty if none is checkpointed.
  Around start(CheckpointFrame::Recompute recompute = [](auto work) { work(); }) const;

 private:
  std::shared_ptr<const GraphData> graph_;
  /// For each node in turn, the regions around it. Null if no node has any.
  std::shared_ptr<const std::vector<std::vector<ScopePtr>>> regions_;
};

}  // namespace blockgraph::detail
