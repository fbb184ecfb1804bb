#pragma once

#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

/// While one lives, `root` is this thread's current scope and guards report to `placer`, which may
/// be null. `is_lazy_mode()` holds if the ops are lazy.
class RootScope {
 public:
  enum class Ops : uint8_t { kLazy, kReal };

  RootScope(Placer* placer, ScopePtr root, Ops ops);
  RootScope(const RootScope&) = delete;
  RootScope& operator=(const RootScope&) = delete;
  ~RootScope();

 private:
  bool was_lazy_;
  Placer* outer_placer_;
  ScopePtr outer_scope_;
};

}  // namespace blockgraph::detail
