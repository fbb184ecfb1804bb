#pragma once

#include <cstdint>
#include <vector>

namespace blockgraph::detail {

/// Addresses inside call instructions, the outermost first.
using CallStack = std::vector<uintptr_t>;

/// The calls made from the frames below `entry`, an address in this thread's stack. On a processor
/// whose calls do not push the return address, it is as exact, and slower.
CallStack capture_stack(const void* entry);

/// Returns the words in this thread's registers, and on its stack below `entry`. Slots that are not
/// in use hold what earlier calls have left there.
std::vector<uintptr_t> stack_words(const void* entry);

}  // namespace blockgraph::detail
