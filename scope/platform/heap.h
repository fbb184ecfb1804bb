#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "blockgraph/scope/platform/words.h"

// What the C library's allocator and locks look like in memory.
namespace blockgraph::detail {

/// Why this process cannot follow a word into the heap, if it cannot. It is tried out once. There
/// is always a reason on a system other than Linux with glibc and libstdc++.
std::optional<std::string_view> heap_blindness();

/// The usable size of the heap block that starts at `address`, if one does; if none does, anything.
/// It is 0 with an allocator other than glibc's or a sanitizer's.
size_t block_bytes(Word address);
/// Whether the block at `address` has the size that malloc gives for `bytes`, and is not known to
/// be free. It is false with any other allocator.
bool fits_block(Word address, size_t bytes);

/// The usable size of a block that is known to come from the standard operator new. It is 0 if the
/// program has replaced that operator, and without glibc.
size_t bytes_from_new(void* block);

/// Whether word `i`, which differs between the two images of some memory, may belong to a mutex
/// that a thread has taken or let go in between. It is always yes without glibc.
bool is_in_lock(std::span<const Word> before, std::span<const Word> after, size_t i);

}  // namespace blockgraph::detail
