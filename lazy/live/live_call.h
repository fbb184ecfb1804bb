#pragma once

#include <functional>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/hooks/hook_table.h"
#include "blockgraph/lazy/trace/model_tensors.h"

// Runs a forward for real, and applies the blocks' config as it goes.
namespace blockgraph::detail {

/// The ops of an earlier call, each with where it ran. While a call runs the same ops, it takes
/// their places from here and walks no stack.
struct CallRoute;

/// Sees a forward as it runs, beside the config that is applied to it.
class LiveWatcher {
 public:
  /// Runs an op on the stack, with checkpointing where that is on.
  using Run = c10::function_ref<void(const c10::OperatorHandle&)>;
  /// Returns the site of each op of the call, by its number.
  using Sites = std::function<std::vector<Site>()>;

  virtual ~LiveWatcher() = default;
  /// Gets each outermost op, and has to replace the arguments on `stack` with the results. Usually
  /// it calls `run` once, and then gets the ops inside a custom op too. `number` is kNone unless
  /// the op is placed.
  virtual void on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) = 0;
  /// Gets the scope of each guard that forward enters.
  virtual void on_guard(const Scope& /*scope*/) {}

  /// Whether ops are to be placed. If so, `sites` is set as the call begins, and outlives it.
  bool wants_sites = false;
  Sites sites;
  /// If it is set, it has to run each recomputation that the call's backward makes.
  std::function<void(c10::function_ref<void()>)> around_recomputation;
};

struct LiveOptions {
  const ModuleIndex& index;
  /// Gives the model's tensors. It is called only if ops are placed or builders applied.
  c10::function_ref<ModelTensors()> tensors;
  /// For each of the call's arguments, the tensor that it is, or null.
  std::span<const at::Tensor* const> arguments;
  /// Whether a block sets activation checkpointing, to true or to false.
  bool flagged = false;
  bool has_builders = false;
  /// Whether a block sets `fast_kernels` otherwise than the root.
  bool mixes_kernels = false;
  /// Whether to note each op's call stack even without flags, so that an error has its exact block.
  bool observed = false;
  std::shared_ptr<const CallRoute> route;
  LiveWatcher* watcher = nullptr;
  /// This is null unless a block has a hook, or another precision than the root.
  std::shared_ptr<const HookTable> hooks;
  /// Once the body has returned, this gives each tensor of its result to a visitor, and returns
  /// whether the result can hold no others.
  c10::function_ref<bool(c10::function_ref<void(at::Tensor&)>)> results;
};

/// Calls `body`, and returns the route for the next call, which may be null. An exception comes out
/// as an Error with the block and the line. With nothing to apply or to observe, no op is
/// intercepted.
std::shared_ptr<const CallRoute> run_live(const LiveOptions& options,
                                          c10::function_ref<void()> body);

/// What ops get in place of a model's `tensor` in this thread's `run_live`; undefined outside one.
at::Tensor live_stand_in(const at::Tensor& tensor);

}  // namespace blockgraph::detail
