#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>

// Reads memory whose type is not known, and which may be gone.
namespace blockgraph::detail {

using Word = uintptr_t;

/// Reads through the kernel, which reports a bad address instead of raising a signal. Returns false
/// for a bad address, and always on a system other than Linux.
bool read_through_kernel(Word address, std::span<Word> into);
/// Reads like `read_through_kernel`, but from this thread's PageCache if it has one.
bool try_read(Word address, std::span<Word> into);
/// Reads the word that covers `address`. Memory of unknown extent is read a word at a time, since a
/// copy of it would hold the images of live objects, which a stale pointer could come upon.
std::optional<Word> word_at(Word address);

/// The first three words of an object.
using Head = std::array<Word, 3>;
std::optional<Head> head_at(Word address);

struct MemoryRange {
  Word address = 0;
  size_t bytes = 0;
};
/// Copies the extents, each a whole number of words, one after the other into `into`. It stops at
/// the first that cannot be read, and reads nothing on a system other than Linux.
void read_extents(std::span<const MemoryRange> extents, std::span<Word> into);

/// While one lives, this thread's `try_read` asks the kernel once for a page, and answers from that
/// copy. The copy is disguised, so that no stale pointer finds the image of a live object in it. An
/// inner cache uses the copies of the outer one.
class PageCache {
 public:
  PageCache();
  PageCache(const PageCache&) = delete;
  PageCache& operator=(const PageCache&) = delete;
  ~PageCache();

 private:
  friend bool try_read(Word address, std::span<Word> into);
  static constexpr size_t kPageWords = 4096 / sizeof(Word);
  struct Page {
    Word number = 0;
    bool readable = false;
    std::unique_ptr<std::array<Word, kPageWords>> words;
  };
  std::array<Page, 251> pages_;
  PageCache* outer_;
};

/// Whether `word` is aligned, and neither too small nor too large for an address.
bool could_be_address(Word word);
/// Whether `word` may point to memory. It errs towards yes, also for memory that has been given
/// back, and is always yes on a system other than Linux.
bool looks_like_pointer(Word word);

inline Word first_word(const void* object) {
  Word word = 0;
  std::memcpy(&word, object, sizeof(word));
  return word;
}

}  // namespace blockgraph::detail
