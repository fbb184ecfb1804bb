#pragma once

#include <span>
#include <vector>

#include "blockgraph/scope/placement/outline.h"

namespace blockgraph::detail {

/// The ops of one call, as offsets into its group.
struct Run {
  size_t begin = 0;
  size_t end = 0;
  /// The blocks that hold every tensor it reads; empty if it reads none.
  std::vector<int> blocks;
  /// The ops outside [sure_begin, sure_end) may belong to the neighbouring run.
  size_t sure_begin = 0;
  size_t sure_end = 0;
  /// For a run that reads no tensor: the blocks that could have made all its ops, if that is known.
  std::vector<int> fitting;
};

/// Splits ops that share their steps up to and including `depth` into calls: a call in a loop
/// leaves one stack for many blocks. `anchors[i]` has the blocks that op i must be in, sorted, or
/// nothing.
std::vector<Run> cut_into_calls(std::span<const ObservedOp> ops, size_t depth,
                                std::span<const std::vector<int>> anchors);

}  // namespace blockgraph::detail
