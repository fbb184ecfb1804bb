#pragma once

#include "blockgraph/lazy/hooks/hook_runner.h"
#include "blockgraph/lazy/trace/capture.h"

namespace blockgraph::detail {

/// Stands before a recorder, and runs the model's hooks. Their ops are recorded like any others,
/// and each lies in a region of the call whose hook made it.
class HookedRecording final : public OpSink {
 public:
  HookedRecording(const ModelView& model, Placer& placer, Recorder& recorder,
                  Precisions& precisions);

  void begin(std::span<const at::Tensor> inputs);
  void on_op(const c10::OperatorHandle& op, Stack& stack) override;
  /// Runs the hooks on the function's `results`.
  void finish(std::span<at::Tensor> results);
  /// Lets go of all tensors, which would otherwise count as kept by forward.
  void stop();

  /// Returns the site of a hook's `op`, given the `sites` of the placer's own ops.
  Site site_of(int op, std::span<const Site> sites, const ScopePtr& root);

 private:
  const ModuleIndex& index_;
  Recorder& recorder_;
  std::optional<HookRunner> runner_;
  std::vector<std::pair<HookRunner::Running, SourceLocation>> ops_;
  /// The region of the hooks before or after each call.
  std::map<std::pair<const Scope*, bool>, ScopePtr> regions_;
};

}  // namespace blockgraph::detail
