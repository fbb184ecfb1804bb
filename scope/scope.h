#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "blockgraph/scope/api.h"
#include "blockgraph/scope/config.h"

namespace torch::nn {
class Module;
}

namespace blockgraph {

/// A line of source code. `line` is 0 where the code has no debug info. `file` lives as long as the
/// program.
struct SourceLocation {
  std::string_view file;
  uint32_t line = 0;
};

/// How certain it is that an op ran in the block to which it was assigned.
enum class Placement : uint8_t {
  kExact,     ///< A guard or a scope context named it.
  kInferred,  ///< The call stack and the tensors read leave one block.
  kGuessed,   ///< The evidence fits several blocks; this is the likeliest.
};

namespace detail {

/// What a scope knows of a block or a region.
struct BlockLabel {
  std::string path;
  std::string class_name;
  /// All the paths of one module or tensor share this config.
  std::shared_ptr<BlockConfig> config;
  /// The label of the parent block. It is null for the root and for a region.
  std::shared_ptr<const BlockLabel> parent;
};

class GuardListener;

/// Whether this thread is inside a trace or a call of a wrapped model, where guards have a meaning.
BLOCKGRAPH_API bool heeds_guards();

}  // namespace detail

class Scope;
using ScopePtr = std::shared_ptr<const Scope>;

/// One call of a block, linked to the scope that was in force when the call began. Settings are
/// looked up when asked for, so a config changed after tracing needs no new trace.
class BLOCKGRAPH_API Scope {
 public:
  Scope(ScopePtr previous, std::shared_ptr<const detail::BlockLabel> block, int call_number = 0)
      : previous_(std::move(previous)), block_(std::move(block)), call_number_(call_number) {}

  /// Returns the scope in which this call began, or null for the outermost scope.
  const ScopePtr& previous() const { return previous_; }
  const std::string& path() const { return block_->path; }
  const std::string& class_name() const { return block_->class_name; }
  /// Returns how often this block had been called before, within one trace. It is -1 where an outer
  /// block calls a part of this one directly, and this block has calls of its own elsewhere.
  int call_number() const { return call_number_; }
  /// Returns the block's own settings, without those that it inherits.
  const BlockConfig& config() const { return *block_->config; }

  /// Returns the stage of the nearest scope that sets one.
  std::optional<int> stage_id() const;
  /// Returns the checkpointing flag of the nearest scope that sets it, or false if none does.
  bool activation_checkpointing() const;
  /// Returns the sharding flag of the nearest scope that sets it, or false if none does.
  bool sharded() const;
  /// Returns the `sync_batch_norm` flag of the nearest scope that sets it, or false if none does.
  bool sync_batch_norm() const;
  /// Returns the `fast_kernels` flag of the nearest scope that sets it, or false if none does.
  bool fast_kernels() const;
  /// Returns the precision of the nearest scope that sets one.
  std::optional<c10::ScalarType> precision() const;

 private:
  friend class ScopeGuard;
  ScopePtr previous_;
  std::shared_ptr<const detail::BlockLabel> block_;
  int call_number_;
};

/// Returns the innermost scope that a trace, a call of a wrapped model, a guard or a scope context
/// has entered on this thread, or null.
BLOCKGRAPH_API ScopePtr current_scope();

/// Whether this thread is recording ops instead of running them.
BLOCKGRAPH_API bool is_lazy_mode();

/// Keeps a scope in force on this thread until it is destroyed; guards end in reverse order.
class BLOCKGRAPH_API ScopeGuard {
 public:
  /// Names the block whose method this is: `bg::ScopeGuard guard(*this);`. It does nothing outside
  /// a trace or a call of a wrapped model, or for a module that is not in that model's tree.
  explicit ScopeGuard(const torch::nn::Module& module) {
    if (detail::heeds_guards()) enter_module(module);
  }

  /// Names a region of the current block that is no module. It does nothing outside a trace or a
  /// call of a wrapped model.
  explicit ScopeGuard(std::string_view region, const BlockConfig& config = {}) {
    if (detail::heeds_guards()) enter_region(region, config);
  }

  /// Enters the block of `scope`, inheriting from the current scope if there is one.
  explicit ScopeGuard(const ScopePtr& scope);

  ScopeGuard(const ScopeGuard&) = delete;
  ScopeGuard& operator=(const ScopeGuard&) = delete;
  ~ScopeGuard() {
    if (entered_) leave();
  }

 private:
  void enter_module(const torch::nn::Module& module);
  void enter_region(std::string_view name, const BlockConfig& config);
  void enter(ScopePtr scope);
  void leave();

  bool entered_ = false;
  ScopePtr outer_;
  detail::GuardListener* listener_ = nullptr;
};

}  // namespace blockgraph
