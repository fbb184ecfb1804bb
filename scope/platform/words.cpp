#include "blockgraph/scope/platform/words.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <istream>

#include "blockgraph/lazy/tensor/lazy_tensor.h"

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

/// A sanitizer's allocator has other headers than glibc's, but can be asked.
auto sanitizer_owns() {
  static void* const function = dlsym(RTLD_DEFAULT, "__sanitizer_get_ownership");
  return reinterpret_cast<int (*)(void*)>(function);
}

thread_local PageCache* page_cache = nullptr;

bool read_through_kernel(Word address, std::span<Word> into) {
  const iovec local{into.data(), into.size_bytes()};
  const iovec remote{std::bit_cast<void*>(address), into.size_bytes()};
  return process_vm_readv(own_pid(), &local, 1, &remote, 1, 0) == std::ssize(std::as_bytes(into));
}

/// glibc puts the size of a block before it, with these flags. If the block before is free, its
/// size comes before that.
constexpr Word kHeaderFlags = 7;
constexpr Word kPreviousInUse = 1;

size_t bytes_by_header(Word address) {
  Word header = 0;
  read_through_kernel(address - sizeof(Word), {&header, 1});
  return std::max(header & ~kHeaderFlags, sizeof(Word)) - sizeof(Word);
}

bool has_glibc_headers() {
  const std::unique_ptr<void, void (*)(void*)> sample(std::calloc(1, 800), std::free);
  return bytes_by_header(std::bit_cast<Word>(sample.get())) == malloc_usable_size(sample.get());
}

/// Whether a block with a glibc header has been freed into the one before it. That leaves its
/// header and contents as they were, and libtorch deletes some tensors without clearing their
/// counts.
bool was_merged_away(Word address) {
  std::array<Word, 2> header{};
  std::array<Word, 2> again{};
  Word previous = 0;
  const Word start = address - sizeof(header);
  if (!read_through_kernel(start, header) || (header[1] & kPreviousInUse) != 0) return false;
  read_through_kernel(address - sizeof(Word) - header[0], {&previous, 1});
  // Another thread may have taken or freed the neighbour meanwhile.
  return (previous & ~kHeaderFlags) != header[0] && read_through_kernel(start, again) &&
         again == header;
}

/// Whether the words of some `Lock` that covers word `i` of `image` pass the `test`.
template <class Lock>
bool has_object_over(std::span<const Word> image, size_t i, auto test) {
  constexpr size_t kWords = sizeof(Lock) / sizeof(Word);
  for (size_t start = i - std::min(i, kWords - 1); start <= i && start + kWords <= image.size();
       ++start) {
    Lock lock{};
    std::memcpy(&lock, &image[start], sizeof(lock));
    if (test(lock.__data)) return true;
  }
  return false;
}

}  // namespace

int own_pid() {
  // Asking is a system call, and would double the cost of each read.
  static int pid = (pthread_atfork(nullptr, nullptr, [] { pid = getpid(); }), getpid());
  return pid;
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

std::optional<std::string_view> heap_blindness() {
  static const auto cause = []() -> std::optional<std::string_view> {
    const auto sample = std::make_unique<std::array<Word, 100>>();
    const auto address = std::bit_cast<Word>(sample.get());
    Word word = 0;
    if (!read_through_kernel(address, {&word, 1})) return "this process may not call process_vm_readv";
    if (!fits_block(address, sizeof(*sample))) return "this program's allocator is not glibc's";
    return std::nullopt;
  }();
  return cause;
}

bool looks_like_pointer(Word word) {
  // Where Linux puts the heap of a position-independent program, mappings and stacks.
  return (word >= 0x5000'0000'0000 && word < 0x8000'0000'0000) || word_at(word);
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
  static const auto known = [] {
    const at::Tensor sample = lazy_tensor({});
    const at::TensorImpl* impl = sample.unsafeGetTensorImpl();
    return std::tuple(first_word(impl), first_word(sample.storage().unsafeGetStorageImpl()),
                      fits_block(std::bit_cast<Word>(impl), sizeof(*impl)));
  }();
  const auto [tensor_vtable, storage_vtable, in_blocks] = known;
  Head now{};
  return is_counted(head, tensor_vtable) &&
         (!in_blocks || fits_block(address, sizeof(at::TensorImpl))) &&
         read_through_kernel(address, now) && is_counted(now, tensor_vtable) &&
         read_through_kernel(now[2], now) && is_counted(now, storage_vtable);
}

Object object_at(Word address) {
  static const Word single = first_word(&typeid(std::runtime_error));
  static const Word several = first_word(&typeid(std::iostream));
  Word vtable = 0;
  std::array<Word, 2> prefix{};  // A vtable follows the offset to the object's start, and its type.
  Word kind = 0;
  const bool found = try_read(address, {&vtable, 1}) && try_read(vtable - sizeof(prefix), prefix) &&
                     try_read(prefix[1], {&kind, 1});
  if (!found || (kind != single && kind != several)) return {};
  return {std::bit_cast<const std::type_info*>(prefix[1]),
          std::bit_cast<void*>(address + prefix[0])};
}

std::optional<SharedObject> shared_object_at(Word control) {
  // A vtable and two counts, and then the object itself or the pointer to delete.
  const std::type_info* type = object_at(control).type;
  const auto head = type != nullptr ? head_at(control) : std::nullopt;
  if (!head || static_cast<int32_t>((*head)[1]) <= 0) return std::nullopt;
  const std::string_view name = type->name();
  if (name.starts_with("St23_Sp_counted_ptr_inplace"))
    return SharedObject{type, control, control + 2 * sizeof(Word)};
  if (name.find("_Sp_counted_") == name.npos) return std::nullopt;
  return SharedObject{type, (*head)[2], (*head)[2]};
}

size_t block_bytes(Word address) {
  if (void* block = std::bit_cast<void*>(address); sanitizer_owns() != nullptr)
    return sanitizer_owns()(block) != 0 ? malloc_usable_size(block) : 0;
  static const bool glibc = has_glibc_headers();
  return glibc ? bytes_by_header(address) : 0;
}

bool fits_block(Word address, size_t bytes) {
  // glibc rounds to 16, and leaves up to 16 more in a block that it splits.
  constexpr size_t kMostSlack = 40;
  const size_t usable = block_bytes(address);
  return usable >= bytes && usable < bytes + kMostSlack &&
         (sanitizer_owns() != nullptr || !was_merged_away(address));
}

bool is_in_lock(std::span<const Word> before, std::span<const Word> after, size_t i) {
  for (const auto image : {before, after}) {
    const bool mutex = has_object_over<pthread_mutex_t>(image, i, [](const auto& data) {
      return (data.__lock == 1 || data.__lock == 2) && data.__owner > 0 && data.__nusers > 0 &&
             data.__kind >= 0 && data.__kind <= PTHREAD_MUTEX_ADAPTIVE_NP;
    });
    // Above three bits of flags, the first field counts the readers.
    const bool shared = has_object_over<pthread_rwlock_t>(image, i, [](const auto& data) {
      constexpr unsigned kOneReader = 8;
      constexpr unsigned kWriting = 2;
      const bool read = data.__readers >= kOneReader && data.__readers % kOneReader <= 1;
      const bool written = (data.__readers & kWriting) != 0 && data.__cur_writer > 0;
      return (read || written) && data.__readers < 1024 * kOneReader && data.__writers == 0 &&
             data.__wrphase_futex <= 3 && data.__writers_futex <= 3 && data.__pad3 == 0 &&
             data.__pad4 == 0 && data.__shared == 0 && data.__pad2 == 0 && data.__flags == 0;
    });
    if (mutex || shared) return true;
  }
  return false;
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
  constexpr Word kPage = 4096;
  for (Word page = (begin / kPage + 1) * kPage; page < end; page += kPage) {
    if (!word_at(page)) return {};
  }
  return {std::bit_cast<Word*>(begin), (end - begin + sizeof(Word) - 1) / sizeof(Word)};
}

bool is_empty_vector(std::span<const Word> words) {
  if (words.size() < kVectorWords || words[0] != words[1]) return false;
  return words[0] == 0 ? words[2] == 0 : could_be_address(words[0]) && words[2] > words[0];
}

bool owns_its_block(std::span<const Word> words) {
  return words[2] > words[0] && fits_block(words[0], words[2] - words[0]);
}

}  // namespace blockgraph::detail
