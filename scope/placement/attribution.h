#pragma once

#include <memory>
#include <span>
#include <vector>

#include "blockgraph/scope/placement/outline.h"

namespace blockgraph::detail {

/// The blocks between which the evidence does not decide. Null, or fewer than two: no doubt.
using Doubt = std::shared_ptr<std::vector<int>>;

Doubt doubt_of(std::vector<int> blocks);

struct Attribution {
  struct Call {
    /// Precedes this call; kNone for the root's, which is the first.
    int parent = kNone;
    int block = 0;
    /// The index of the region, if this is a region inside `block`.
    int region = kNone;
    /// Whether a guard named it.
    bool exact = false;
    Doubt doubt;
    /// How many levels the block lies below the one whose method is running. It is above 0 where
    /// that method only reaches through the block, as through `a` in `a->b->forward(x)`.
    int reach = 0;
    /// Whether it counts as a call of the block. Of a block's calls, those with the least reach do.
    bool counts = true;
  };
  struct Op {
    int call = 0;
    Doubt doubt;
  };

  std::vector<Call> calls;
  std::vector<Op> ops;
};

/// Rebuilds the tree of block calls that made `ops`. docs/placement.md has the method.
Attribution attribute(const Outline& outline, std::span<const ObservedOp> ops);

}  // namespace blockgraph::detail
