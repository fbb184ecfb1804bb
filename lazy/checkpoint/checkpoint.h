#pragma once

#include "blockgraph/lazy/checkpoint/tape.h"

namespace blockgraph::detail {

/// Applies activation checkpointing to runs of some nodes of a graph. The regions follow the config
/// at the time of construction.
class Checkpointing {
 public:
  Checkpointing(std::shared_ptr<const GraphData> graph, std::span<const NodeId> nodes);

  /// Returns the `Around` for one run of a `Plan` of the same nodes, which shows each node to a new
  /// `Tape`. It is empty if no node is checkpointed.
  Around start(CheckpointFrame::Recompute recompute = [](auto work) { work(); }) const;

 private:
  std::shared_ptr<const GraphData> graph_;
  /// For each node in turn, the regions around it. Null if no node has any.
  std::shared_ptr<const std::vector<std::vector<ScopePtr>>> regions_;
};

}  // namespace blockgraph::detail
