#include "blockgraph/lazy/trace/words.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "blockgraph/lazy/trace/lazy_tensor.h"

namespace blockgraph::detail {
namespace {

constexpr size_t kMaxElementWords = 1 << 16;

bool could_be_address(Word word) {
  return word >= (1 << 16) && word < (Word{1} << 56) && word % sizeof(Word) == 0;
}

/// A TensorImpl and a StorageImpl begin with a vtable and two reference counts.
bool is_counted(const Head& head, Word vtable) {
  constexpr uint32_t kMaxReferences = 1 << 20;
  const auto is_count = [](uint32_t count) { return count > 0 && count < kMaxReferences; };
  return head[0] == vtable && is_count(head[1]) && is_count(head[1] >> 32);
}

thread_local PageCache* page_cache = nullptr;

bool read_through_kernel(Word address, std::span<Word> into) {
  const iovec local{into.data(), into.size_bytes()};
  const iovec remote{std::bit_cast<void*>(address), into.size_bytes()};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == std::ssize(std::as_bytes(into));
}

}  // namespace

PageCache::PageCache() : outer_(std::exchange(page_cache, this)) {}
PageCache::~PageCache() { page_cache = outer_; }

bool try_read(Word address, std::span<Word> into) {
  constexpr size_t kWords = PageCache::kPageWords;
  if (!could_be_address(address)) return false;
  const Word number = address / sizeof(Word) / kWords;
  const size_t offset = address / sizeof(Word) % kWords;
  if (page_cache == nullptr || offset + into.size() > kWords)
    return read_through_kernel(address, into);
  PageCache::Page& page = page_cache->pages_[number % page_cache->pages_.size()];
  if (std::exchange(page.number, number) != number) {
    if (!page.words) page.words = std::make_unique_for_overwrite<std::array<Word, kWords>>();
    page.readable = read_through_kernel(number * kWords * sizeof(Word), *page.words);
  }
  if (page.readable) std::copy_n(page.words->begin() + offset, into.size(), into.begin());
  return page.readable;
}

bool looks_like_pointer(Word word) {
  // Where Linux puts the heap of a position-independent program, mappings and stacks.
  if (word >= 0x5000'0000'0000 && word < 0x8000'0000'0000) return true;
  Word first = 0;
  return try_read(word - word % sizeof(Word), {&first, 1});
}

bool is_static(Word address) {
  Dl_info object{};
  return dladdr(std::bit_cast<void*>(address), &object) != 0;
}

std::optional<Head> head_at(Word address) {
  Head head{};
  return try_read(address, head) ? std::optional(head) : std::nullopt;
}

bool is_tensor_impl(Word address, const Head& head) {
  static const auto vtables = [] {
    const at::Tensor sample = lazy_tensor({});
    return std::pair(first_word(sample.unsafeGetTensorImpl()),
                     first_word(sample.storage().unsafeGetStorageImpl()));
  }();
  Head now{};
  return is_counted(head, vtables.first) && read_through_kernel(address, now) &&
         is_counted(now, vtables.first) && read_through_kernel(now[2], now) &&
         is_counted(now, vtables.second);
}

std::optional<Word> first_item(std::span<const Word> words) {
  Word first = 0;
  const bool ascending = words.size() >= kVectorWords && words[0] < words[1] &&
                         words[1] <= words[2] &&
                         words[2] - words[0] <= kMaxElementWords * sizeof(Word);
  return ascending && try_read(words[0], {&first, 1}) ? std::optional(first) : std::nullopt;
}

std::span<Word> vector_at(std::span<const Word> words) {
  if (!first_item(words)) return {};
  const Word begin = words[0];
  const Word end = words[1];
  std::vector<Word> copy((end - begin + sizeof(Word) - 1) / sizeof(Word));
  return try_read(begin, copy) ? std::span(std::bit_cast<Word*>(begin), copy.size())
                               : std::span<Word>();
}

bool is_empty_vector(std::span<const Word> words) {
  if (words.size() < kVectorWords || words[0] != words[1]) return false;
  return words[0] == 0 ? words[2] == 0 : could_be_address(words[0]) && words[2] > words[0];
}

bool owns_its_block(std::span<const Word> words) {
  // A sanitizer's allocator has other headers, but can be asked.
  static const auto sanitizer_owns =
      reinterpret_cast<int (*)(void*)>(dlsym(RTLD_DEFAULT, "__sanitizer_get_ownership"));
  if (void* block = std::bit_cast<void*>(words[0]); sanitizer_owns != nullptr)
    return sanitizer_owns(block) != 0 && malloc_usable_size(block) == words[2] - words[0];
  // glibc adds a header word and rounds to 16, and leaves up to 16 more in a block that it splits.
  constexpr Word kFlags = 7;
  constexpr Word kMostSlack = 40;
  Word header = 0;
  if (words[2] <= words[0] || !try_read(words[0] - sizeof(Word), {&header, 1})) return false;
  const Word needed = words[2] - words[0] + sizeof(Word);
  return (header & ~kFlags) >= needed && (header & ~kFlags) < needed + kMostSlack;
}

}  // namespace blockgraph::detail
