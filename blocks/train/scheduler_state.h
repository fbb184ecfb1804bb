#pragma once

#include <functional>

#include "blockgraph/blocks/training_state.h"

// Reads and writes what libtorch's schedulers keep from step to step.
namespace blockgraph::detail {

/// A scheduler's counters by their names, and for ReduceLROnPlateau its best metric under "best".
using SchedulerState = std::map<std::string, double>;

/// Returns "LRScheduler" or "ReduceLROnPlateau".
std::string_view kind_of(const SchedulerRef& scheduler);
SchedulerState state_of(const SchedulerRef& scheduler);
/// Checks that the scheduler can take `state`, and returns a function that restores it. That
/// function may change the optimizer's learning rates.
std::function<void()> prepare_to_restore(const SchedulerRef& scheduler,
                                         const SchedulerState& state);

}  // namespace blockgraph::detail
