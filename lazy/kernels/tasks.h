#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace blockgraph::detail::kernels {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// Returns how many threads `run_ranges` takes for work of so many `cycles`.
int64_t threads_for(int64_t cycles);

/// Divides 0 to `count` at multiples of `step`, and calls `task` for each range in parallel.
/// `cycles` is a rough estimate of the whole work, which decides how many of libtorch's threads are
/// worth waking. Each thread gets the same range on every call, and so finds its data in its own
/// cache. The first exception is rethrown.
void run_ranges(int64_t count, int64_t step, int64_t cycles,
                c10::function_ref<void(int64_t begin, int64_t end)> task);

/// Divides a product into tasks. Each chunk of the result's columns is a task, and where that would
/// leave threads idle, the chunk's rows are divided too.
struct Partition {
  /// A task's first row is a multiple of `row_step`.
  Partition(int64_t chunks, int64_t rows, int64_t row_step, int64_t multiply_adds);
  /// Calls `task` in parallel for each chunk and some of its rows, `begin` to `end`.
  void run(c10::function_ref<void(int64_t chunk, int64_t begin, int64_t end)> task) const;

  int64_t chunks, rows, row_step, cycles;
};

/// Whether the processor is one of Intel's.
bool is_intel();

/// A thread's buffers: three for the matrices of a product, one for a kernel around that, and one
/// for a kernel that calls whole convolutions.
enum class Scratch : uint8_t { kLeft, kRight, kResult, kOuter, kOutermost };
/// Returns room for `floats` floats and some vectors more, aligned for vectors. It belongs to this
/// thread, and is valid until the thread asks for the same buffer again.
float* scratch(Scratch buffer, int64_t floats);

}  // namespace blockgraph::detail::kernels
