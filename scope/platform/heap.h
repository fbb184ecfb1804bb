#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

// Reads memory of unknown type that may be gone, and knows glibc's heap blocks and locks in it.
namespace blockgraph::detail {

using Word = uintptr_t;
/// The first three words of an object.
using Head = std::array<Word, 3>;

/// Reads through the kernel, which reports a bad address instead of raising a signal. Returns false
/// for a bad address, and always on a system other than Linux.
bool read_through_kernel(Word address, std::span<Word> into);

template <class Words>
std::optional<Words> read_at(Word address) {
  Words words{};
  const std::span into(reinterpret_cast<Word*>(&words), sizeof(words) / alignof(Word));
  return read_through_kernel(address, into) ? std::optional(words) : std::nullopt;
}

/// Whether `word` may point to memory. It errs towards yes, also for memory that has been freed.
bool looks_like_pointer(Word word);

inline Word first_word(const void* object) {
  Word word = 0;
  std::memcpy(&word, object, sizeof(word));
  return word;
}

/// Returns why this process cannot follow a word into the heap, if it cannot.
std::optional<std::string_view> heap_blindness();

/// Returns the usable size of the heap block that starts at `address`, and anything if none does.
/// It is 0 with an allocator other than glibc's or a sanitizer's.
size_t block_bytes(Word address);
/// Whether the block at `address` has the size that malloc gives for `bytes`, and may be in use.
bool fits_block(Word address, size_t bytes);
/// Returns the usable size of a block from `new`, or 0 if the program has replaced that operator.
size_t bytes_from_new(void* block);

/// Whether word `i` of this image of some memory may belong to a mutex that a thread holds.
bool is_in_held_lock(std::span<const Word> image, size_t i);

}  // namespace blockgraph::detail
