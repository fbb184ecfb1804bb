#pragma once

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Cuts a call's tensors into micro-batches, the larger ones first, and joins their results.
class BatchSplit {
 public:
  /// Throws if the arguments cannot be split so.
  BatchSplit(const Leaves& arguments, const PipelineOptions& options);

  /// With the inputs and the weight filled in.
  MicroBatch micro_batch(int number) const;
  /// Output `position` of the whole batch.
  at::Tensor join(std::span<const MicroBatch> batches, size_t position) const;
  /// The dimension of that output to join along; nullopt for a scalar. Throws if there is none.
  std::optional<int64_t> join_dim(std::span<const MicroBatch> batches, size_t position) const;

 private:
  int64_t start_of(int number) const;

  const Leaves& arguments_;
  int count_;
  int64_t samples_ = 0;
  /// For each tensor.
  std::vector<std::optional<int64_t>> dims_;
  int64_t first_dim_ = 0;
};

}  // namespace blockgraph::detail
