#pragma once

#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

/// While one lives, `is_lazy_mode()` holds on this thread, `root` is the current scope, and guards
/// report to `placer`, which may be null.
class LazyMode {
 public:
  LazyMode(Placer* placer, ScopePtr root);
  LazyMode(const LazyMode&) = delete;
  LazyMode& operator=(const LazyMode&) = delete;
  ~LazyMode();

 private:
  bool was_lazy_;
  Placer* outer_placer_;
  ScopePtr outer_scope_;
};

}  // namespace blockgraph::detail
