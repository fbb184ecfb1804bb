#pragma once

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/blocks/train/rank_state.h"
#include "blockgraph/blocks/train/step_planner.h"
#include "blockgraph/lazy/pipeline/executor.h"

// The two ways in which a pipeline runs a call, each with what it keeps from one call to the next.
// For `prepare`, the outcome is empty.
namespace blockgraph::detail {

struct StepOutcome {
  Outcome outcome;
  /// It is set if the options ask for one.
  std::optional<Timeline> timeline = std::nullopt;
};

/// Runs calls for real, as one stage.
struct LiveSteps {
  explicit LiveSteps(RankState& state) : rank(state) {}
  StepOutcome run(const PipelineCall& call);

  RankState& rank;
  LiveRunner runner{rank.root};
  /// Whether forward has been seen to set stages with a ScopeGuard.
  bool guards_set_stages = false;
};

/// Runs the function lazily, and its ops on the stages.
struct StagedSteps {
  explicit StagedSteps(RankState& state) : rank(state) {}
  StepOutcome run(const PipelineCall& call);

  RankState& rank;
  /// It is null if all workers are threads of this process.
  std::unique_ptr<Link> link = rank.ranks ? std::make_unique<Link>(*rank.ranks) : nullptr;
  StepPlanner planner{rank.root, rank.options, rank.buffer_members};
  Executor executor;
  /// The process that has the executor's threads, once there are any.
  std::optional<int64_t> process;
  /// What a `Loss` counted for each sample in the last step.
  double count_per_sample = 1;
};

/// Returns "prepare", "step" or "forward".
inline std::string_view name_of(PipelineCall::Kind kind) {
  return std::array{"prepare", "step", "forward"}[static_cast<int>(kind)];
}

}  // namespace blockgraph::detail
