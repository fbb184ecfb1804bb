#pragma once

#include <cstdint>
#include <vector>

namespace blockgraph::detail {

/// Addresses inside call instructions, the outermost first.
using CallStack = std::vector<uintptr_t>;

/// The calls made from the frames below `entry`, an address in this thread's stack. On a processor
/// whose calls do not push the return address, it is as exact, and slower.
CallStack capture_stack(const void* entry);

/// Returns the words that a running function has in its registers and its frame, and those of the
/// frames above it up to `entry`. `call` is an address from that function in a `CallStack`. Slots
/// that are not in use hold what earlier calls have left there.
std::vector<uintptr_t> stack_words(const void* entry, uintptr_t call);

}  // namespace blockgraph::detail
