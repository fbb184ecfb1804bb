#pragma once

#include "blockgraph/scope/placement/attribution.h"
#include "blockgraph/scope/placement/candidates.h"

namespace blockgraph::detail {

/// Checks a finished attribution against the tree alone, and adds the doubts that it lacks.
///
/// Between two ops that read a block's tensors lies a stretch of ops that read none. Each of those
/// is in a block that holds the tensor before it or the one after it, or in a block without
/// tensors. Source lines tell such blocks apart where the code names them, but not where a
/// Sequential or a list decides what runs. So if one op of a stretch fits such items of several
/// parents, or only items other than its own, every op there is marked with all the blocks that
/// fit.
void doubt_open_stretches(const Outline& outline, const Candidates& candidates,
                          std::span<const ObservedOp> ops, Attribution& attribution);

}  // namespace blockgraph::detail
