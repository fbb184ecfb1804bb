#include "blockgraph/lazy/kernels/tasks.h"

#include <ATen/Parallel.h>
#include <hwy/aligned_allocator.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <exception>

namespace blockgraph::detail::kernels {

int64_t threads_for(int64_t cycles) {
  constexpr int64_t kLeastPerThread = 8000;
  if (cycles < 2 * kLeastPerThread || at::in_parallel_region()) return 1;
  return std::min<int64_t>(cycles / kLeastPerThread, at::get_num_threads());
}

// This calls torch_parallel_for because at::parallel_for is inline, and would run on one thread
// unless this library were built for the same OpenMP as libtorch.
void run_ranges(int64_t count, int64_t step, int64_t cycles,
                c10::function_ref<void(int64_t, int64_t)> task) {
  const int64_t threads = std::min(threads_for(cycles), ceil_div(count, step));
  if (threads <= 1) return task(0, count);
  std::atomic_flag failed;
  std::exception_ptr failure;
  auto work = [&](int64_t first, int64_t last) {
    const auto border = [&](int64_t thread) {
      return std::min(count, ceil_div(count, step) * thread / threads * step);
    };
    try {
      task(border(first), border(last));
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  const auto call = [](int64_t first, int64_t last, void* context) {
    (*static_cast<decltype(work)*>(context))(first, last);
  };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, call, &work) == AOTI_TORCH_SUCCESS,
              "libtorch could not start its threads.");
  if (failure) std::rethrow_exception(failure);
}

Partition::Partition(int64_t chunks, int64_t rows, int64_t row_step, int64_t multiply_adds)
    : chunks(chunks), rows(rows), row_step(row_step), cycles(multiply_adds / 16) {}

void Partition::run(c10::function_ref<void(int64_t, int64_t, int64_t)> task) const {
  // Each thread takes an even share of all chunks' rows, so at most two of its chunks are divided.
  const int64_t steps = ceil_div(rows, row_step);
  run_ranges(chunks * steps, 1, cycles, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin / steps; chunk * steps < end; ++chunk) {
      task(chunk, std::max<int64_t>(0, begin - chunk * steps) * row_step,
           std::min(rows, (end - chunk * steps) * row_step));
    }
  });
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

float* scratch(Scratch buffer, int64_t floats) {
  constexpr int64_t kSlack = 64;
  struct Buffer {
    hwy::AlignedFreeUniquePtr<float[]> memory;
    int64_t capacity = 0;
  };
  thread_local std::array<Buffer, 5> buffers;
  auto& [memory, capacity] = buffers.at(static_cast<size_t>(buffer));
  if (floats <= capacity) return memory.get();
  capacity = 0;
  memory.reset();
  memory = hwy::AllocateAligned<float>(floats + kSlack);
  if (!memory) throw std::bad_alloc();
  // Kernels compute on lanes that they then drop, and a denormal number there would be slow.
  std::fill_n(memory.get(), floats + kSlack, 0.0F);
  capacity = floats;
  return memory.get();
}

}  // namespace blockgraph::detail::kernels
