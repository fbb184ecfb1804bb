#pragma once

#include <set>

#include "blockgraph/lazy/inference/pending.h"
#include "blockgraph/lazy/inference/weight_store.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/scope/log.h"

namespace blockgraph::detail {

/// Runs the ops of inference with blockgraph's kernels where it has them, and with libtorch's
/// elsewhere. It knows no shapes in advance. Safe to use from several threads.
class Engine {
 public:
  /// One call, on one thread. The tensors that its ops return may be pending until it has finished.
  class Call final : public LiveWatcher {
   public:
    /// If there is a `log`, each op gets an entry in it.
    explicit Call(Engine& engine, KernelLog* log = nullptr);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() override;

    void on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) override;
    void finish();

   private:
    /// Returns why no kernel took the op, or nothing if one did.
    std::optional<std::string_view> try_rule(const c10::OperatorHandle& op, Stack& stack,
                                             size_t number);
    /// Gives libtorch's kernel ordinary tensors. Returns false if it has run the op itself.
    bool prepare(const c10::OperatorHandle& op, Stack& stack);

    Engine& engine_;
    std::shared_ptr<Arena> arena_;
    std::shared_ptr<PendingTensors> pending_;
    KernelLog* log_;
  };

  /// Runs `body` as a call that sees all of this thread's ops.
  void run(c10::function_ref<void()> body);

  WeightStore weights;

 private:
  /// Logs each `reason` once.
  void note(const std::string& reason, LogLevel level = LogLevel::kPhases);
  /// Returns `precision` if the kernels can compute in it here, and otherwise float32.
  at::ScalarType usable(at::ScalarType precision);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Arena>> idle_arenas_;
  std::set<std::string> noted_;
};

}  // namespace blockgraph::detail
