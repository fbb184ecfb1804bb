#include "blockgraph/scope/platform/words.h"

#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <utility>
#include <vector>

#include "blockgraph/scope/platform/system.h"

#if BLOCKGRAPH_GNU_LINUX
#include <sys/auxv.h>
#endif

namespace blockgraph::detail {
namespace {

thread_local PageCache* page_cache = nullptr;

#if BLOCKGRAPH_GNU_LINUX

/// Returns the number of bytes read.
ssize_t read_own_memory(std::span<const iovec> from, std::span<Word> into) {
  // Asking for the process's id is a system call too, and would double the cost of each read.
  static pid_t pid = (pthread_atfork(nullptr, nullptr, [] { pid = getpid(); }), getpid());
  const iovec local{into.data(), into.size_bytes()};
  return process_vm_readv(pid, &local, 1, from.data(), from.size(), 0);
}

// Linux puts the main stack at the end of the address space, whose size depends on the processor
// and the kernel. Mappings lie below that, and a position-independent program with its heap at two
// thirds of the space.
bool is_in_usual_range(Word word) {
  static const Word end = std::bit_ceil(Word{getauxval(AT_RANDOM)});
  return word >= end / 8 * 5 && word < end;
}

#else

ssize_t read_own_memory(std::span<const iovec> /*from*/, std::span<Word> /*into*/) { return -1; }
bool is_in_usual_range(Word /*word*/) { return true; }

#endif

}  // namespace

bool could_be_address(Word word) {
  return word >= (1 << 16) && word < (Word{1} << 56) && word % sizeof(Word) == 0;
}

bool read_through_kernel(Word address, std::span<Word> into) {
  const iovec from{std::bit_cast<void*>(address), into.size_bytes()};
  return read_own_memory({&from, 1}, into) == std::ssize(std::as_bytes(into));
}

void read_extents(std::span<const MemoryRange> extents, std::span<Word> into) {
  while (!extents.empty()) {
    std::vector<iovec> batch;
    size_t words = 0;
    for (const MemoryRange& extent : extents.first(std::min<size_t>(extents.size(), IOV_MAX))) {
      batch.push_back({std::bit_cast<void*>(extent.address), extent.bytes});
      words += extent.bytes / sizeof(Word);
    }
    read_own_memory(batch, into.first(words));
    extents = extents.subspan(batch.size());
    into = into.subspan(words);
  }
}

PageCache::PageCache() : outer_(page_cache) {
  if (outer_ == nullptr) page_cache = this;
}
PageCache::~PageCache() { page_cache = outer_; }

bool try_read(Word address, std::span<Word> into) {
  constexpr size_t kWords = PageCache::kPageWords;
  // Added, since a page may hold another's copy, and inverting that again would bring it back.
  constexpr Word kDisguise = 0x9E37'79B9'7F4A'7C15;
  if (!could_be_address(address)) return false;
  const Word number = address / sizeof(Word) / kWords;
  const size_t offset = address / sizeof(Word) % kWords;
  if (page_cache == nullptr || offset + into.size() > kWords)
    return read_through_kernel(address, into);
  PageCache::Page& page = page_cache->pages_[number % page_cache->pages_.size()];
  if (std::exchange(page.number, number) != number) {
    if (!page.words) page.words = std::make_unique<std::array<Word, kWords>>();
    page.readable = read_through_kernel(number * kWords * sizeof(Word), *page.words);
    for (Word& word : *page.words) word += kDisguise;
  }
  for (size_t i = 0; page.readable && i < into.size(); ++i)
    into[i] = (*page.words)[offset + i] - kDisguise;
  return page.readable;
}

std::optional<Word> word_at(Word address) {
  Word word = 0;
  return try_read(address - address % sizeof(Word), {&word, 1}) ? std::optional(word)
                                                                : std::nullopt;
}

std::optional<Head> head_at(Word address) {
  Head head{};
  return try_read(address, head) ? std::optional(head) : std::nullopt;
}

bool looks_like_pointer(Word word) { return is_in_usual_range(word) || word_at(word); }

}  // namespace blockgraph::detail
