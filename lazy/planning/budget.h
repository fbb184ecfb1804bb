#pragma once

#include "blockgraph/lazy/planning/stage_memory.h"

namespace blockgraph::detail {

/// A call of a block that could be checkpointed, with what that would save and cost.
struct CheckpointOption {
  BlockCall call;
  /// `added` is the size of the inputs that would be kept only for recomputing, and `saving` the
  /// size of what would be dropped, less `added`.
  int64_t saving = 0, added = 0;
  /// The estimated cost of what would run again.
  double cost = 0;
};

/// Returns the calls of `eligible` blocks whose checkpointing would save memory, ordered by their
/// first node. `per_byte` is passed to `estimated_cost`.
std::vector<CheckpointOption> checkpoint_options(const GraphData& graph, const MemoryModel& model,
                                                 const ConfigSet& eligible, double per_byte);

/// Returns the blocks to checkpoint so that a stage stays within `budget` at little recomputation,
/// or nullopt if no choice among `options` is enough.
std::optional<std::vector<const Scope*>> checkpoint_stage(const StageMemory& stage,
                                                          std::span<const CheckpointOption> options,
                                                          int64_t budget);

struct CheckpointChoice {
  std::vector<const Scope*> blocks;
  int64_t peak_bytes = 0;
  /// The estimated cost of what runs again, as a share of the cost of forward.
  double recomputed = 0;
};

/// Chooses blocks among `eligible`, none inside another, that keep the predicted peak within
/// `budget` at the least recomputation. If no choice does, returns the one with the lowest peak.
/// `other_bytes` is added to the peak, and `per_byte` is passed to `estimated_cost`.
CheckpointChoice choose_checkpoints(const GraphData& graph, const ConfigSet& eligible,
                                    int64_t budget, int64_t other_bytes, double per_byte);

}  // namespace blockgraph::detail
