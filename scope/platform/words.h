#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <typeinfo>

// What can be told of a word of memory whose type is not known.
namespace blockgraph::detail {

using Word = uintptr_t;
inline constexpr size_t kVectorWords = 3;

int own_pid();
/// Reads through the kernel, which reports a bad address instead of raising a signal.
bool try_read(Word address, std::span<Word> into);
/// The same for the word that covers `address`. Memory of unknown extent is read this way: a copy
/// of it would hold the images of live objects, which a stale pointer could come upon.
std::optional<Word> word_at(Word address);
/// While one lives, this thread's `try_read` asks the kernel once for a page, and answers from that
/// copy, which it keeps disguised for the same reason. An inner one uses the outer's copies.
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

/// Why this process cannot follow a word into the heap, if it cannot. It is tried out once.
std::optional<std::string_view> heap_blindness();

/// Errs towards yes, also for memory that has been given back.
bool looks_like_pointer(Word word);
/// Whether `address` is in the program or one of its libraries, as a vtable is.
bool is_static(Word address);

inline Word first_word(const void* object) {
  Word word = 0;
  std::memcpy(&word, object, sizeof(word));
  return word;
}

/// The first words of the object at an address.
using Head = std::array<Word, 3>;
std::optional<Head> head_at(Word address);
/// Slack and empty optionals hold stale words, so a vtable alone does not tell. A yes is never from
/// a PageCache.
bool is_tensor_impl(Word address, const Head& head);

struct Object {
  const std::type_info* type = nullptr;
  void* start = nullptr;
};
/// The whole polymorphic object that `address` points into; no type if there is none.
Object object_at(Word address);

struct SharedObject {
  const std::type_info* control_type = nullptr;
  /// The heap block that it lies in, unless it has a deleter or an allocator of its own, and where.
  Word block = 0, start = 0;
};
/// What the control block of a shared_ptr owns, if a live one is at that address.
std::optional<SharedObject> shared_object_at(Word control);

/// The usable size of the heap block that starts at `address`, if one does; if none does, anything.
/// 0 with an allocator other than glibc's or a sanitizer's.
size_t block_bytes(Word address);
/// Whether that is the size which malloc gives for `bytes`, and the block not known to be free.
bool fits_block(Word address, size_t bytes);

/// Whether word `i`, which differs between the two images of some memory, may belong to a mutex
/// that a thread has taken or let go in between.
bool is_in_lock(std::span<const Word> before, std::span<const Word> after, size_t i);

/// The words that cover the elements of the std::vector which starts at the first of `words`;
/// empty if none can.
std::span<Word> vector_at(std::span<const Word> words);
/// The first of those, for far less than it takes to check them all.
std::optional<Word> first_item(std::span<const Word> words);
bool is_empty_vector(std::span<const Word> words);
/// Whether malloc's header shows a block of just the capacity of that vector. Three ascending
/// pointers can be much else.
bool owns_its_block(std::span<const Word> words);

}  // namespace blockgraph::detail
