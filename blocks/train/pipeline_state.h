#pragma once

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/blocks/train/replicas.h"
#include "blockgraph/blocks/train/split_checks.h"
#include "blockgraph/blocks/train/step_planner.h"
#include "blockgraph/lazy/pipeline/executor.h"

namespace blockgraph::detail {

/// What a pipeline keeps from call to call.
struct PipelineState {
  PipelineState(const Block& model, PipelineOptions given);

  /// Returns what all ranks must have in common to make any call together.
  Statement same_options(const PipelineCall& call, bool has_stages) const;
  /// Whether the replicas have to run their micro-batches in step, for shards or for norms.
  bool runs_in_step() const;
  /// Returns what the same worker of each replica must have in common, and plans the sharding.
  Statements same_tensors();

  Block root;
  PipelineOptions options;
  /// These two are null if all workers are threads of this process.
  std::unique_ptr<Ranks> ranks;
  std::unique_ptr<Link> link;
  /// It is empty with one replica.
  std::optional<Replicas> replicas;
  Sharding sharding;
  /// The norms that share their statistics in the present call.
  SyncedNorms norms;
  BufferMembers buffer_members{Tree::of(root)};
  SplitChecks checks;
  /// What this process holds, once a call has shown that.
  std::optional<Holdings> holdings;
  std::optional<Timeline> timeline;

  /// Runs the calls without stages.
  LiveRunner live{root};
  /// Whether forward has been seen to set stages with a ScopeGuard.
  bool guards_set_stages = false;

  /// These plan and run the calls with stages.
  StepPlanner planner{root, options, buffer_members};
  Executor executor;
  /// The plan from which `holdings` were taken.
  std::weak_ptr<const StagedGraph> holdings_of;
  /// What a `Loss` counted for each sample in the last step with stages.
  double count_per_sample = 1;

  /// The process that has the pipeline's threads or connections, once there are any.
  std::optional<int64_t> process;
  std::map<std::string, at::Tensor> metrics;
  /// Lets in one call at a time.
  std::mutex mutex;
};

/// Returns "prepare", "step" or "forward".
std::string_view name_of(PipelineCall::Kind kind);

/// Runs a call for real, as one stage. It returns nothing for `prepare`.
Outcome run_live_step(PipelineState& state, const PipelineCall& call);
/// Runs the function lazily, and its ops on the stages. It returns nothing for `prepare`.
Outcome run_staged_step(PipelineState& state, const PipelineCall& call);

}  // namespace blockgraph::detail
