#include "blockgraph/lazy/kernels/tasks.h"

#include <ATen/Parallel.h>
#include <hwy/aligned_allocator.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <numeric>

namespace blockgraph::detail::kernels {

int64_t threads_for(int64_t multiply_adds) {
  constexpr int64_t kLeastPerThread = 1 << 15;
  return std::clamp<int64_t>(multiply_adds / kLeastPerThread, 1, at::get_num_threads());
}

// This calls torch_parallel_for because at::parallel_for is inline, and would run on one thread
// unless this library were built for the same OpenMP as libtorch.
void run_tasks(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> task) {
  if (count == 1 || threads == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  struct Job {
    int64_t count;
    c10::function_ref<void(int64_t)> task;
    std::atomic<int64_t> next = 0;
    std::atomic_flag failed;
    std::exception_ptr failure;
  } job{count, task};
  const auto work = [](int64_t /*begin*/, int64_t /*end*/, void* context) {
    Job& shared = *static_cast<Job*>(context);
    try {
      for (int64_t i = shared.next++; i < shared.count; i = shared.next++) shared.task(i);
    } catch (...) {
      if (!shared.failed.test_and_set()) shared.failure = std::current_exception();
    }
  };
  TORCH_CHECK(torch_parallel_for(0, std::min(count, threads), 1, work, &job) == AOTI_TORCH_SUCCESS,
              "libtorch could not start its threads.");
  if (job.failure) std::rethrow_exception(job.failure);
}

Partition::Partition(int64_t chunks, int64_t rows, int64_t row_step, int64_t multiply_adds)
    : chunks(chunks),
      rows(rows),
      row_step(row_step),
      threads(threads_for(multiply_adds)),
      parts(chunks >= 4 * threads
                ? 1
                : std::min(threads / std::gcd(chunks, threads), ceil_div(rows, row_step))) {}

void Partition::run(c10::function_ref<void(int64_t, int64_t, int64_t)> task) const {
  const auto border = [&](int64_t part) {
    return std::min(rows, ceil_div(rows, row_step) * part / parts * row_step);
  };
  run_tasks(chunks * parts, threads,
            [&](int64_t i) { task(i / parts, border(i % parts), border(i % parts + 1)); });
}

float* scratch(int64_t floats) {
  thread_local hwy::AlignedFreeUniquePtr<float[]> memory;
  thread_local int64_t capacity = 0;
  if (floats <= capacity) return memory.get();
  capacity = 0;
  memory.reset();
  memory = hwy::AllocateAligned<float>(floats);
  if (!memory) throw std::bad_alloc();
  capacity = floats;
  return memory.get();
}

}  // namespace blockgraph::detail::kernels
