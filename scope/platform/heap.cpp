#include "blockgraph/scope/platform/heap.h"

#include "blockgraph/scope/platform/system.h"

#if BLOCKGRAPH_GNU_LINUX

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <bit>

namespace blockgraph::detail {
namespace {

/// A sanitizer's allocator has other headers than glibc's, but can be asked.
auto sanitizer_owns() {
  static void* const function = dlsym(RTLD_DEFAULT, "__sanitizer_get_ownership");
  return reinterpret_cast<int (*)(void*)>(function);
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

/// False if the program has replaced operator new with one whose blocks malloc may not know.
bool new_is_malloc() {
  Dl_info of_new{};
  Dl_info of_size{};
  dladdr(dlsym(RTLD_DEFAULT, "_Znwm"), &of_new);
  dladdr(dlsym(RTLD_DEFAULT, "malloc_usable_size"), &of_size);
  return of_new.dli_fbase == of_size.dli_fbase ||
         (of_new.dli_fname != nullptr && std::strstr(of_new.dli_fname, "libstdc++") != nullptr);
}

}  // namespace

std::optional<std::string_view> heap_blindness() {
  static const auto cause = []() -> std::optional<std::string_view> {
    const auto sample = std::make_unique<std::array<Word, 100>>();
    const auto address = std::bit_cast<Word>(sample.get());
    Word word = 0;
    if (!read_through_kernel(address, {&word, 1}))
      return "this process may not call process_vm_readv";
    if (!fits_block(address, sizeof(*sample))) return "this program's allocator is not glibc's";
    return std::nullopt;
  }();
  return cause;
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

size_t bytes_from_new(void* block) {
  static const bool usable = new_is_malloc();
  return usable ? malloc_usable_size(block) : 0;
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

}  // namespace blockgraph::detail

#else

namespace blockgraph::detail {

std::optional<std::string_view> heap_blindness() {
  return "this system is not Linux with glibc and libstdc++";
}
size_t block_bytes(Word /*address*/) { return 0; }
bool fits_block(Word /*address*/, size_t /*bytes*/) { return false; }
size_t bytes_from_new(void* /*block*/) { return 0; }
bool is_in_lock(std::span<const Word> /*before*/, std::span<const Word> /*after*/, size_t /*i*/) {
  return true;
}

}  // namespace blockgraph::detail

#endif
