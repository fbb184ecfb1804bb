#pragma once

#include "blockgraph/blocks/pipeline_runner.h"
#include "blockgraph/blocks/train/replicas.h"
#include "blockgraph/blocks/train/split_checks.h"

namespace blockgraph::detail {

/// This process's share of a model, and its ties to the other ranks. Steps with and without stages
/// both work on it.
struct RankState {
  /// Throws if the options contradict each other.
  RankState(const Block& model, PipelineOptions given);

  /// Returns what all ranks must have in common to make any call together.
  Statement same_options(const PipelineCall& call, bool has_stages) const;
  /// Whether the replicas have to run their micro-batches in step, for shards or for norms.
  bool runs_in_step() const;
  /// Returns what the same worker of each replica must have in common, and plans the sharding.
  Statements same_tensors();

  Block root;
  std::shared_ptr<const bool> mark = Tree::of(root).pipelines;
  PipelineOptions options;
  /// It is null if all workers are threads of this process.
  std::unique_ptr<Ranks> ranks;
  /// It is empty with one replica.
  std::optional<Replicas> replicas;
  Sharding sharding;
  /// The norms that share their statistics in the present call.
  SyncedNorms norms;
  BufferMembers buffer_members{Tree::of(root)};
  SplitChecks checks;
  LossScale loss_scale;
  /// What this process holds, once a call has shown that.
  std::optional<Holdings> holdings;
  /// The plan with stages from which `holdings` were taken, if they were.
  std::weak_ptr<const StagedGraph> holdings_of;
};

/// Returns the device of this process's first stage, if the options name one.
std::optional<at::Device> own_device(const PipelineOptions& options);

}  // namespace blockgraph::detail
