#pragma once

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Cuts a call's tensors into micro-batches, the larger ones first, and joins their results.
class BatchSplit {
 public:
  /// Throws if the arguments cannot be split so.
  BatchSplit(const Leaves& arguments, const PipelineOptions& options);

  /// Returns a micro-batch with its inputs and its weight filled in.
  MicroBatch micro_batch(int number) const;
  /// Throws if the graph of a micro-batch writes to an argument, and copying that
  /// micro-batch's part back would not stand for it.
  void check_writes(const GraphData& graph) const;
  /// Finds how the first `results` outputs join, or throws. Where the ops leave it open which
  /// dimension has the samples, that shows beside the graph of the `whole` batch.
  void plan_joins(std::span<const MicroBatch> batches, size_t results,
                  c10::function_ref<Graph()> whole);
  /// Output `position` of the whole batch.
  at::Tensor join(std::span<const MicroBatch> batches, size_t position) const;

 private:
  int64_t start_of(int number) const;
  std::optional<int64_t> plain_join_dim(std::span<const MicroBatch> batches, size_t position) const;

  const Leaves& arguments_;
  int count_;
  int64_t samples_ = 0;
  /// The dimension along which each tensor is split, or nullopt if it is passed whole.
  std::vector<std::optional<int64_t>> dims_;
  /// The dimension along which each result is joined, or nullopt if it is averaged.
  std::vector<std::optional<int64_t>> join_dims_;
};

}  // namespace blockgraph::detail
