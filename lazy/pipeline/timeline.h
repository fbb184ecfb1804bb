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
    /// Lies within a backward.
    kRecompute,
    /// The stage waits for tensors that the stage `from` has made. Takes no time in a plan.
    kTransfer,
  };

  struct Event {
    Kind kind = Kind::kForward;
    int stage = 0;
    int micro_batch = 0;
    double start = 0, end = 0;
    int from = 0;
  };

  /// By their start.
  std::vector<Event> events;
  /// Stage s runs on worker s % workers.
  int workers = 1;
  bool measured = false;
  /// If not, the plan rests on estimated costs, and the call takes 1.
  bool in_seconds = false;

  double duration() const;
  /// The share of that for which the average worker computes nothing.
  double bubble() const;
};

}  // namespace blockgraph
