#include "blockgraph/scope/platform/stack_walk.h"

#include <unwind.h>

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "blockgraph/scope/foreign_line.h"
#include "blockgraph/scope/platform/registers.h"

namespace blockgraph::detail {
namespace {

/// A stack that has been unwound, and where each of its return addresses lay.
struct KnownStack {
  CallStack calls;
  /// In bytes below the entry. Empty if the addresses were not where a call instruction puts them.
  std::vector<uintptr_t> depths;
};

// A slot of another stack may be a sanitizer's red zone in this one.
[[gnu::no_sanitize_address]] bool holds_return_to(uintptr_t slot, uintptr_t call) {
  return *std::bit_cast<const uintptr_t*>(slot) == call + 1;
}

[[gnu::noinline]] KnownStack unwind(uintptr_t entry, uintptr_t innermost) {
  struct Walk {
    uintptr_t entry, innermost;
    KnownStack stack;
    bool in_slots = true;
  } walk{entry, innermost, {}};
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* data) {
        Walk& state = *static_cast<Walk*>(data);
        const uintptr_t top = _Unwind_GetCFA(context);
        if (top > state.entry) return _URC_END_OF_STACK;
        if (top <= state.innermost) return _URC_NO_REASON;
        const uintptr_t slot = top - sizeof(uintptr_t);
        state.stack.calls.push_back(_Unwind_GetIP(context) - 1);
        state.stack.depths.push_back(state.entry - slot);
        state.in_slots &= holds_return_to(slot, state.stack.calls.back());
        return _URC_NO_REASON;
      },
      &walk);
  if (!walk.in_slots) walk.stack.depths.clear();
  std::ranges::reverse(walk.stack.calls);
  std::ranges::reverse(walk.stack.depths);
  return std::move(walk.stack);
}

CallStack with_foreign_line(CallStack calls) {
  if (const SourceLocation* line = foreign_line()) calls.push_back(address_of_foreign_line(line));
  return calls;
}

}  // namespace

// Unwinding interprets each frame's tables, which costs as much as the rest of tracing an op. But a
// model's ops come from few distinct stacks. A return address fixes the size of its frame, and so
// where the next one lies. A stack with all the addresses of a known one in their places is that
// one.
[[gnu::noinline]] CallStack capture_stack(const void* entry) {
  constexpr size_t kMaxKnown = 4096;
  thread_local std::unordered_multimap<uintptr_t, KnownStack> known_by_depth;
  const auto top = std::bit_cast<uintptr_t>(entry);
  const auto here = std::bit_cast<uintptr_t>(__builtin_frame_address(0));
  for (auto [each, end] = known_by_depth.equal_range(top - here); each != end; ++each) {
    const KnownStack& known = each->second;
    const auto is_there = [&](uintptr_t depth, uintptr_t call) {
      return holds_return_to(top - depth, call);
    };
    if (std::ranges::equal(known.depths, known.calls, is_there))
      return with_foreign_line(known.calls);
  }
  KnownStack stack = unwind(top, here);
  if (stack.depths.empty()) return with_foreign_line(std::move(stack.calls));
  if (known_by_depth.size() == kMaxKnown) known_by_depth.clear();
  return with_foreign_line(known_by_depth.emplace(top - here, std::move(stack))->second.calls);
}

[[gnu::no_sanitize_address]] std::vector<uintptr_t> stack_words(const void* entry, uintptr_t call) {
  std::vector<uintptr_t> words;
  const auto* word = static_cast<const uintptr_t*>(entry);
  auto visit = [&](_Unwind_Context* frame) {
    if (_Unwind_GetIP(frame) != call + 1) return _URC_NO_REASON;
    for (const int number : kPreservedRegisters) words.push_back(_Unwind_GetGR(frame, number));
    word = std::bit_cast<const uintptr_t*>(_Unwind_GetCFA(frame));
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace([](_Unwind_Context* frame,
                       void* data) { return (*static_cast<decltype(visit)*>(data))(frame); },
                    &visit);
  for (; word < entry; ++word) {
    const uintptr_t value = *word;
    words.push_back(value);
  }
  return words;
}

}  // namespace blockgraph::detail
