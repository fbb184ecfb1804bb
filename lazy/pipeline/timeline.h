#pragma once

#include <cstdint>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// What each stage of a pipeline does when, in one call. `draw` makes a picture of it.
struct BLOCKGRAPH_API Timeline {
  enum class Kind : uint8_t {
    kForward,
    kBackward,
    /// The stage recomputes checkpointed activations. This event lies within a backward.
    kRecompute,
    /// The stage waits for tensors that the stage `from` has made. In a planned timeline this takes
    /// no time.
    kTransfer,
    /// The part of a backward that computes the gradients of weights, which zero-bubble puts off.
    kWeightBackward,
  };

  struct Event {
    Kind kind = Kind::kForward;
    int stage = 0;
    int micro_batch = 0;
    double start = 0, end = 0;
    int from = 0;
  };

  /// The events of all stages, ordered by their start.
  std::vector<Event> events;
  /// The number of workers. Stage s runs on worker s % workers.
  int workers = 1;
  /// Whether the times are those of a real call. Otherwise the timeline is a plan.
  bool measured = false;
  /// Whether the times are in seconds. Otherwise they come from estimated costs, and the whole call
  /// takes 1.
  bool in_seconds = false;

  /// Returns the time from the start of the call to the end of its last event.
  double duration() const;
  /// Returns the share of the call's duration for which the average worker computes nothing.
  double bubble() const;
};

}  // namespace blockgraph
