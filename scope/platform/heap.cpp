#include "blockgraph/scope/platform/heap.h"

#include "blockgraph/scope/platform/system.h"

#if BLOCKGRAPH_GNU_LINUX

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <memory>

namespace blockgraph::detail {
namespace {

/// A sanitizer's allocator has other headers than glibc's, but can be asked.
const auto kSanitizerOwns =
    reinterpret_cast<int (*)(void*)>(dlsym(RTLD_DEFAULT, "__sanitizer_get_ownership"));

/// glibc puts the size of a block before it, with three flags in the low bits.
size_t size_before(Word address) {
  return read_at<Word>(address - sizeof(Word)).value_or(0) & ~7UL;
}

/// Whether a block has been freed into the one before it. That leaves its header and contents as
/// they were, and libtorch deletes some tensors without clearing their counts.
bool was_merged_away(Word address) {
  // These are the size of the block before, if that is free, and a word whose lowest bit says so.
  using Header = std::array<Word, 2>;
  const auto header = read_at<Header>(address - sizeof(Header));
  // The header is read again, since another thread may have taken or freed the neighbour meanwhile.
  return header && (*header)[1] % 2 == 0 && size_before(address - (*header)[0]) != (*header)[0] &&
         read_at<Header>(address - sizeof(Header)) == header;
}

/// Whether the words of some `Lock` that covers word `i` of `image` pass the `test`.
template <class Lock>
bool has_lock_over(std::span<const Word> image, size_t i, auto test) {
  constexpr size_t kWords = sizeof(Lock) / sizeof(Word);
  for (size_t at = i - std::min(i, kWords - 1); at <= i && at + kWords <= image.size(); ++at) {
    Lock lock{};
    std::memcpy(&lock, &image[at], sizeof(lock));
    if (test(lock.__data)) return true;
  }
  return false;
}

}  // namespace

bool read_through_kernel(Word address, std::span<Word> into) {
  if (address < (1 << 16) || address >= (Word{1} << 56) || address % sizeof(Word) != 0)
    return false;
  // Asking for the process's id is a system call too, and would double the cost of each read.
  static pid_t pid = (pthread_atfork(nullptr, nullptr, [] { pid = getpid(); }), getpid());
  const iovec from{std::bit_cast<void*>(address), into.size_bytes()};
  const iovec to{into.data(), into.size_bytes()};
  return process_vm_readv(pid, &to, 1, &from, 1, 0) == std::ssize(std::as_bytes(into));
}

// Linux puts the main stack at the end of the address space. Mappings lie below that, and a
// position-independent program with its heap at two thirds of the space.
bool looks_like_pointer(Word word) {
  static const Word end = std::bit_ceil(Word{getauxval(AT_RANDOM)});
  return (word >= end / 8 * 5 && word < end) || read_at<Word>(word - word % sizeof(Word));
}

std::optional<std::string_view> heap_blindness() {
  static const auto cause = []() -> std::optional<std::string_view> {
    const auto sample = std::make_unique<std::array<Word, 100>>();
    const auto address = std::bit_cast<Word>(sample.get());
    if (!read_at<Word>(address)) return "this process may not call process_vm_readv";
    if (!fits_block(address, sizeof(*sample))) return "this program's allocator is not glibc's";
    return std::nullopt;
  }();
  return cause;
}

size_t block_bytes(Word address) {
  if (void* block = std::bit_cast<void*>(address); kSanitizerOwns != nullptr)
    return kSanitizerOwns(block) != 0 ? malloc_usable_size(block) : 0;
  static const bool is_glibc = [] {
    const std::unique_ptr<void, void (*)(void*)> sample(std::calloc(1, 800), std::free);
    return size_before(std::bit_cast<Word>(sample.get())) ==
           malloc_usable_size(sample.get()) + sizeof(Word);
  }();
  return is_glibc ? std::max(size_before(address), sizeof(Word)) - sizeof(Word) : 0;
}

bool fits_block(Word address, size_t bytes) {
  // glibc rounds to 16, and leaves up to 16 more in a block that it splits.
  const size_t usable = block_bytes(address);
  return usable >= bytes && usable < bytes + 40 &&
         (kSanitizerOwns != nullptr || !was_merged_away(address));
}

size_t bytes_from_new(void* block) {
  static const bool new_is_malloc = [] {
    Dl_info of_new{};
    Dl_info of_size{};
    dladdr(dlsym(RTLD_DEFAULT, "_Znwm"), &of_new);
    dladdr(dlsym(RTLD_DEFAULT, "malloc_usable_size"), &of_size);
    return of_new.dli_fbase == of_size.dli_fbase ||
           (of_new.dli_fname != nullptr && std::strstr(of_new.dli_fname, "libstdc++") != nullptr);
  }();
  return new_is_malloc ? malloc_usable_size(block) : 0;
}

bool is_in_held_lock(std::span<const Word> image, size_t i) {
  const auto is_held = [](const auto& data) {
    return (data.__lock == 1 || data.__lock == 2) && data.__owner > 0 && data.__nusers > 0 &&
           data.__kind >= 0 && data.__kind <= PTHREAD_MUTEX_ADAPTIVE_NP;
  };
  // The first field counts the readers above three flags, of which the second means a writer.
  const auto is_read_or_written = [](const auto& data) {
    const bool read = data.__readers >= 8 && data.__readers % 8 <= 1;
    const bool written = (data.__readers & 2) != 0 && data.__cur_writer > 0;
    return (read || written) && data.__readers < 8 * 1024 && data.__writers == 0 &&
           data.__wrphase_futex <= 3 && data.__writers_futex <= 3 && data.__pad3 == 0 &&
           data.__pad4 == 0 && data.__shared == 0 && data.__pad2 == 0 && data.__flags == 0;
  };
  return has_lock_over<pthread_mutex_t>(image, i, is_held) ||
         has_lock_over<pthread_rwlock_t>(image, i, is_read_or_written);
}

#else

namespace blockgraph::detail {

std::optional<std::string_view> heap_blindness() {
  return "this is not Linux with glibc and libstdc++";
}
bool read_through_kernel(Word /*address*/, std::span<Word> /*into*/) { return false; }
bool looks_like_pointer(Word /*word*/) { return true; }
size_t block_bytes(Word /*address*/) { return 0; }
bool fits_block(Word /*address*/, size_t /*bytes*/) { return false; }
size_t bytes_from_new(void* /*block*/) { return 0; }
bool is_in_held_lock(std::span<const Word> /*image*/, size_t /*i*/) { return true; }

#endif

}  // namespace blockgraph::detail
