#pragma once

#include <cstdint>
#include <vector>

namespace blockgraph::detail {

/// Addresses inside call instructions, the outermost first.
using CallStack = std::vector<uintptr_t>;

/// The calls made from the frames below `entry`, an address in this thread's stack.
CallStack capture_stack(const void* entry);

}  // namespace blockgraph::detail
