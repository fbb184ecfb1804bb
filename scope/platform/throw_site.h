#pragma once

#include <c10/util/FunctionRef.h>

#include "blockgraph/scope/platform/stack_walk.h"

namespace blockgraph::detail {

/// This thread's stack at the moment when an exception was thrown.
struct ThrowSite {
  CallStack stack;
  /// The words that those calls had in their frames and registers, sorted. The `this` of a running
  /// method is usually among them.
  std::vector<uintptr_t> words;
};

/// Calls `body`. If that throws, fills in `site` before anything is unwound, and lets the exception
/// go on. `entry` is an address in the caller's frame. It costs nothing unless `body` throws.
/// Without libstdc++ `site` stays empty, and errors name the outermost block.
void watch_throws(const void* entry, ThrowSite& site, c10::function_ref<void()> body);

}  // namespace blockgraph::detail
