#pragma once

#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {

struct CheckpointChoice {
  std::vector<const Scope*> blocks;
  int64_t peak_bytes = 0;
  /// The estimated cost of what runs again, over that of forward.
  double recomputed = 0;
};

/// The blocks among `eligible`, none inside another, that keep the predicted peak within `budget`
/// at the least recomputation. If none do, those with the lowest peak. `other_bytes` counts on top.
/// `per_byte` goes to `estimated_cost`.
CheckpointChoice choose_checkpoints(const GraphData& graph, const ConfigSet& eligible,
                                    int64_t budget, int64_t other_bytes, double per_byte);

}  // namespace blockgraph::detail
