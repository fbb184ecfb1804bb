#pragma once

#include <c10/core/thread_pool.h>

#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Runs any timetable: all its workers on threads, or with a link this rank's on the caller's.
class Executor {
 public:
  /// Fills in the batches' outputs, and adds to the gradients. If any stage fails, throws on every
  /// rank, with gradients and buffers as they were.
  void run(PipelineStep& step);

 private:
  /// The threads take the caller's current device and streams, for the kind of `device`.
  void run_on_threads(size_t workers, at::Device device, const std::function<void(int)>& work);

  /// Kept, since a thread's caches of kernels and memory are worth keeping.
  std::unique_ptr<c10::ThreadPool> threads_;
  bool ties_checked_ = false;
};

}  // namespace blockgraph::detail
