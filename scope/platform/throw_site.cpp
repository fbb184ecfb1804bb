// Before an exception unwinds anything, the runtime looks for a handler by asking the type_info of
// each catch clause on the way. The clause here has a type_info of our own, which takes its notes
// when it is asked, and declines.

#include "blockgraph/scope/platform/throw_site.h"

#include <c10/util/ScopeExit.h>
#include <unwind.h>

#include <algorithm>
#include <bit>
#include <typeinfo>
#include <utility>

#include "blockgraph/scope/platform/registers.h"
#include "blockgraph/scope/platform/system.h"

namespace blockgraph::detail {

#if BLOCKGRAPH_GNU_LINUX

/// The compiler leaves the type_info of a class to the file that defines its first virtual
/// function, and no file defines this one.
struct NeverThrown {
  virtual ~NeverThrown();
};

namespace {

struct ThrowWatch {
  const void* entry;
  ThrowSite* site;
};
thread_local const ThrowWatch* current_throw_watch = nullptr;

/// The frames of the unwinder are mostly unset, and hold what earlier calls left on the stack. So
/// this moves `start` past them, and adds to `words` the registers that they had saved.
void skip_unwinder(const uintptr_t*& start, std::vector<uintptr_t>& words) {
  auto visit = [&, is_past = false](_Unwind_Context* frame) mutable {
    const bool raises =
        _Unwind_GetRegionStart(frame) == std::bit_cast<uintptr_t>(&_Unwind_RaiseException);
    if (!std::exchange(is_past, raises)) return _URC_NO_REASON;
    for (const int number : kPreservedRegisters) words.push_back(_Unwind_GetGR(frame, number));
    start = std::bit_cast<const uintptr_t*>(_Unwind_GetCFA(frame));
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace([](_Unwind_Context* frame,
                       void* data) { return (*static_cast<decltype(visit)*>(data))(frame); },
                    &visit);
}

[[gnu::no_sanitize("address")]] void note_throw(const ThrowWatch& watch) {
  std::vector<uintptr_t>& words = watch.site->words;
  words.clear();
  const auto* word = static_cast<const uintptr_t*>(__builtin_frame_address(0));
  skip_unwinder(word, words);
  for (; word < watch.entry; ++word) {
    const uintptr_t value = *word;
    words.push_back(value);
  }
  std::ranges::sort(words);
  watch.site->stack = capture_stack(watch.entry);
}

}  // namespace

struct ThrowWatcher : std::type_info {
  ThrowWatcher() noexcept : std::type_info("N10blockgraph6detail11NeverThrownE") {}
  // NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): libstdc++'s name.
  bool __do_catch(const std::type_info* /*thrown*/, void** /*object*/,
                  unsigned /*outer*/) const override {
    note_throw(*current_throw_watch);
    return false;
  }
};
extern const ThrowWatcher kThrowWatcher asm("_ZTIN10blockgraph6detail11NeverThrownE");
[[gnu::used]] const ThrowWatcher kThrowWatcher;

void watch_throws(const void* entry, ThrowSite& site, c10::function_ref<void()> body) {
  const ThrowWatch watch{entry, &site};
  const auto leave = c10::make_scope_exit(
      [outer = std::exchange(current_throw_watch, &watch)] { current_throw_watch = outer; });
  try {
    body();
  } catch (const NeverThrown&) {
    std::terminate();
  }
}

#else

void watch_throws(const void* /*entry*/, ThrowSite& /*site*/, c10::function_ref<void()> body) {
  body();
}

#endif

}  // namespace blockgraph::detail
