#pragma once

#include "blockgraph/lazy/planning/stage_memory.h"

namespace blockgraph::detail {

/// A call that could be checkpointed.
struct CheckpointOption {
  BlockCall call;
  /// The bytes that it would give up on balance, and the bytes of its inputs that it would keep.
  int64_t saving = 0, added = 0;
  /// The estimated cost of what would run again.
  double cost = 0;
};

/// Returns those among `eligible` that would save memory, by their first node.
std::vector<CheckpointOption> checkpoint_options(const GraphData& graph, const MemoryModel& model,
                                                 const ConfigSet& eligible, double per_byte);

/// Returns the blocks that keep a stage within `budget` at little recomputation, or nullopt if none
/// do.
std::optional<std::vector<const Scope*>> checkpoint_stage(const StageMemory& stage,
                                                          std::span<const CheckpointOption> options,
                                                          int64_t budget);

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
