#pragma once

#include <mutex>

#include "blockgraph/lazy/distributed/ranks.h"
#include "blockgraph/lazy/pipeline/timeline.h"
#include "blockgraph/lazy/run/stopwatch.h"

namespace blockgraph::detail {

/// Notes what the workers of one call do, from any thread. Ranks make theirs as they leave one
/// collective, which is what their clocks agree by.
class Timekeeper {
 public:
  /// Runs `work`, and notes it as `event`. A transfer is noted with all the waiting before it.
  void time(Timeline::Event event, at::Device device, c10::function_ref<void()> work);
  /// Returns the timeline with the events of every rank. All ranks have to call it.
  Timeline finish(int workers, Ranks* ranks);

 private:
  Stopwatch clock_;
  std::mutex mutex_;
  std::vector<Timeline::Event> events_;
};

}  // namespace blockgraph::detail
