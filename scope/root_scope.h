#pragma once

#include <functional>

#include "blockgraph/scope/scope.h"

namespace blockgraph::detail {

using LabelPtr = std::shared_ptr<const BlockLabel>;

/// Returns the label of a region that a guard names inside the block with this path.
LabelPtr region_label(std::string_view parent_path, std::string_view name,
                      const BlockConfig& config);

/// Is told of each `ScopeGuard` that a call of a model enters and leaves.
class GuardListener {
 public:
  virtual ~GuardListener() = default;
  /// Returns the scope of `module` inside `current`, or null if the model does not have the module.
  virtual ScopePtr enter_module(const void* module, const ScopePtr& current) = 0;
  virtual void enter_block(const LabelPtr& block) = 0;
  virtual void enter_region(std::string_view name, const BlockConfig& config) = 0;
  virtual void leave() = 0;

  /// If it is set, it is called with the scope of each guard that has just been entered.
  std::function<void(const Scope&)> on_guard;
};

/// While one lives, `root` is this thread's current scope and guards report to `listener`, which
/// may be null. `is_lazy_mode()` holds if the ops are lazy.
class RootScope {
 public:
  enum class Ops : uint8_t { kLazy, kReal };

  RootScope(GuardListener* listener, ScopePtr root, Ops ops);
  RootScope(const RootScope&) = delete;
  RootScope& operator=(const RootScope&) = delete;
  ~RootScope();

 private:
  bool was_lazy_;
  GuardListener* outer_listener_;
  ScopePtr outer_scope_;
};

}  // namespace blockgraph::detail
