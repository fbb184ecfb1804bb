#pragma once

// A training step frees and allocates the same large tensors again and again. malloc hands those
// back to the system, and the faults on their new pages can take a third of the step. So while
// FastKernels are on, large tensors on the CPU get memory that is kept for the next one of their
// size.
namespace blockgraph::detail {

/// Puts that before libtorch's CPU allocator, unless the program has set its own with a priority.
void start_keeping_memory();
/// Frees all that is kept, and keeps nothing until the fast kernels next allocate.
void release_kept_memory();

}  // namespace blockgraph::detail
