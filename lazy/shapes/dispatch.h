#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <vector>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"

// Hands the ops of one thread to whoever traces or watches them, through two dispatch keys.
namespace blockgraph::detail {

/// An op needs the values of a lazy tensor.
class NeedsData : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OpSink {
 public:
  virtual ~OpSink() = default;
  /// Called for each outermost op; must replace the arguments on `stack` with the results.
  virtual void on_op(const c10::OperatorHandle& op, Stack& stack) = 0;
};

/// While one lives, this thread's ops go to `sink`. A nested one continues the outer's session.
class Interception {
 public:
  explicit Interception(OpSink& sink);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

 private:
  OpSink* outer_;
  std::optional<Session> session_;
  c10::impl::IncludeDispatchKeyGuard keys_;
};

/// Sees the ops of a forward that runs for real.
class LiveSink {
 public:
  virtual ~LiveSink() = default;
  /// Called for each outermost op; must replace the arguments on `stack` with the results. Either
  /// it calls the op under UnseenOps, or it calls `descend`, and gets the ops that the kernel
  /// calls.
  virtual void on_op(const c10::OperatorHandle& op, Stack& stack,
                     c10::function_ref<void()> descend) = 0;
};

/// While one lives, this thread's real ops go to `sink`, from the call of `start` on.
class LiveInterception {
 public:
  explicit LiveInterception(LiveSink& sink);
  LiveInterception(const LiveInterception&) = delete;
  LiveInterception& operator=(const LiveInterception&) = delete;
  ~LiveInterception();

  static void start();
  /// The sink that this thread's real ops go to, or null.
  static LiveSink* current();

 private:
  LiveSink* outer_;
  bool was_started_;
};

/// Registers the kernel of the upper key, unless that has been done. A key takes one fallback in a
/// process, so this throws if another library holds it.
void claim_upper_key();

/// Sets a function for the ops that come with the upper key while nothing traces. If it returns
/// true, it has replaced the arguments on the stack with the results.
void set_fallback_sink(bool (*sink)(const c10::OperatorHandle&, Stack&));

/// Runs `op` on lazy tensors, through autocast and autograd, without telling the sink.
Effects run_lazily(const c10::OperatorHandle& op, Stack& stack);

}  // namespace blockgraph::detail
