#pragma once

#include "blockgraph/scope/placement/candidates.h"
#include "blockgraph/scope/placement/loop_cuts.h"

namespace blockgraph::detail {

/// The calls that one call site has made in a loop.
struct LoopCalls {
  std::vector<Run> runs;
  /// For each op that another block could have made, all blocks that could have.
  std::map<size_t, std::vector<int>> rivals;
};

/// `cut_into_calls` sees only the blocks that read tensors. This finds the calls of the
/// `tensorless` blocks between those `runs`, by the classes that run below `depth`.
LoopCalls find_tensorless_calls(const Candidates& candidates, std::span<const ObservedOp> ops,
                                size_t depth, std::span<const std::vector<int>> anchors,
                                std::vector<Run> runs, std::span<const int> tensorless);

}  // namespace blockgraph::detail
