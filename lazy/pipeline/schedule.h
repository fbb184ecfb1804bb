#pragma once

#include <span>
#include <vector>

#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph::detail {

inline constexpr int kMaxMicroBatches = 65536;

struct Action {
  int stage = 0;
  int micro_batch = 0;
  bool backward = false;
  /// Whether it is the second part of a split backward, which sends and receives nothing.
  bool weights = false;

  Timeline::Kind kind() const {
    return weights    ? Timeline::Kind::kWeightBackward
           : backward ? Timeline::Kind::kBackward
                      : Timeline::Kind::kForward;
  }
};

/// For each worker, what it does in order. Stage s is on worker s % size().
using Timetable = std::vector<std::vector<Action>>;

/// No stage waits for the first one's backward, which is therefore never split.
inline bool splits_backward(Schedule schedule, int stage) {
  return schedule == Schedule::kZeroBubble && stage > 0;
}

int default_workers(Schedule schedule, int stages);
bool can_share(Schedule schedule, int stages, int workers);
inline constexpr std::string_view kSharingRule =
    "1F1B and zero-bubble need one worker for each stage, and the other schedules need the same "
    "number of stages on each worker.";

/// The workers can share the stages.
Timetable make_timetable(Schedule schedule, int stages, int workers, int micro_batches);
Timetable forward_only(Timetable timetable);

struct StageTimes {
  double forward = 1, backward = 2;
  /// The second part of a split backward, which `backward` then leaves out.
  double weights = 0;
};

struct TimedAction : Action {
  double start = 0, end = 0;
};

/// Every action by its start, if each waits for the stage before it, or in backward the one after,
/// and transfers take no time. Throws if the workers would wait for each other for ever.
std::vector<TimedAction> simulate(const Timetable& timetable, std::span<const StageTimes> times);

}  // namespace blockgraph::detail
