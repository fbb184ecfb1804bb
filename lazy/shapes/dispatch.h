#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>
#include <vector>

#include "blockgraph/lazy/graph/graph_data.h"

// Two dispatch keys, both on for the tracing thread only. The upper is above autograd and autocast
// and sees each call as the user wrote it. The lower is below them and stands in for the kernels.
namespace blockgraph::detail {

using Stack = torch::jit::Stack;

/// What the kernels under one outermost op would have done.
struct Effects {
  /// The tensors whose data or shape changed.
  std::vector<at::Tensor> written;
  bool random = false;
  /// The 32-bit words drawn from the CPU generator; nullopt where that is not known.
  std::optional<uint64_t> draws = 0;
};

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
  c10::impl::IncludeDispatchKeyGuard keys_;
};

/// Sees the ops of a forward that runs for real.
class LiveSink {
 public:
  virtual ~LiveSink() = default;
  /// Called for each outermost op; must replace the arguments on `stack` with the results. Either
  /// it calls the op under UnseenOps, or it calls `descend`, and gets the ops that the kernel calls.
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

/// While one lives, this thread's ops pass by the live sink.
class UnseenOps {
 public:
  UnseenOps();
  UnseenOps(const UnseenOps&) = delete;
  UnseenOps& operator=(const UnseenOps&) = delete;
  ~UnseenOps();

 private:
  bool was_started_;
};

/// While one lives, this thread's ops run for real.
class RealOps {
 public:
  RealOps();

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

/// Tells one outermost Interception from all others; 0 outside any.
uint64_t current_session();

/// Runs `op` on lazy tensors, through autocast and autograd, without telling the sink.
Effects run_lazily(const c10::OperatorHandle& op, Stack& stack);

/// The arguments of a node. `value_of` is called for each defined tensor, in order.
std::vector<Argument> describe_arguments(const Stack& arguments,
                                         c10::function_ref<ValueId(const at::Tensor&)> value_of);
/// A node for an aten op that forward did not call, run without grad, with `values` as its first
/// arguments.
NodeData aten_node(const char* name, const char* overload, std::initializer_list<ValueId> values,
                   std::initializer_list<c10::IValue> constants = {});
/// The op's `device` argument, or else the first device other than the CPU among its tensors.
at::Device result_device(const c10::OperatorHandle& op, const Stack& stack);

/// Calls `visit` with each defined tensor in `value`, and puts what it returns in that place.
void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> visit);
void for_each_tensor(at::ArrayRef<c10::IValue> values,
                     c10::function_ref<void(const at::Tensor&)> visit);

}  // namespace blockgraph::detail
