#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace blockgraph::detail::kernels {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

/// How many of libtorch's threads are worth waking for this many multiply-adds.
int64_t threads_for(int64_t multiply_adds);
/// Calls `task` for 0 to count - 1, on up to `threads` of libtorch's threads, and rethrows the
/// first exception.
void run_tasks(int64_t count, int64_t threads, c10::function_ref<void(int64_t)> task);

/// Divides a kernel's work into tasks. Each chunk of the result's columns is a task, and where that
/// would leave threads idle, the chunk's rows are divided into parts too.
struct Partition {
  /// A part's first row is a multiple of `row_step`.
  Partition(int64_t chunks, int64_t rows, int64_t row_step, int64_t multiply_adds);
  /// Calls `task` in parallel for each chunk and each part, which has the rows `begin` to `end`.
  void run(c10::function_ref<void(int64_t chunk, int64_t begin, int64_t end)> task) const;

  int64_t chunks, rows, row_step, threads, parts;
};

/// Returns room for `floats` floats, aligned for vectors. It belongs to this thread, and is valid
/// until the thread's next call.
float* scratch(int64_t floats);

}  // namespace blockgraph::detail::kernels
