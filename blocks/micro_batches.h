#pragma once

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/lazy/pipeline/agreement.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Cuts a call's tensors into micro-batches, the larger ones first, and joins their results.
class BatchSplit {
 public:
  /// Throws if the arguments cannot be split so. With `sums`, the function returns a `Loss`.
  BatchSplit(const Leaves& arguments, const PipelineOptions& options, bool sums);

  /// Returns what the other replicas need to know of this one's share of the batch.
  Statements share_statements() const;
  /// Takes those from the end of every rank's `statements`. With `in_step`, all replicas get the
  /// same number of micro-batches.
  void take_shares(const Link& link, const std::vector<std::vector<uint64_t>>& statements,
                   bool in_step);

  int count() const { return count_; }
  int64_t size_of(int number) const { return start_of(number + 1) - start_of(number); }
  /// Returns the dimension along which the first tensor is split.
  int64_t first_dim() const {
    return **std::ranges::find_if(dims_, &std::optional<int64_t>::has_value);
  }
  bool is_default() const { return is_default_; }
  std::span<const at::Tensor> arguments() const { return arguments_.tensors; }
  /// Returns a power of two near the inverse of what a `Loss` may count in the whole batch.
  /// Backward begins with that, so that gradients have their usual size and are scaled without
  /// rounding.
  double loss_factor() const;

  /// Returns a micro-batch with its inputs and its weight filled in.
  MicroBatch micro_batch(int number) const;
  /// Throws if the graph of a micro-batch writes to an argument, and copying that
  /// micro-batch's part back would not stand for it.
  void check_writes(const GraphData& graph) const;
  /// Finds how the first `results` outputs join, or throws. Where the ops leave it open which
  /// dimension has the samples, that shows beside the graph of the `whole` batch.
  void plan_joins(std::span<const MicroBatch> batches, size_t results,
                  c10::function_ref<Graph()> whole);
  /// Whether a result is a sum or an average over the samples, to which all replicas add.
  bool is_reduced(size_t position) const { return !join_dims_[position]; }
  /// Returns output `position` for this replica's samples. If it is reduced, it has at least the
  /// precision of float32 or int64.
  at::Tensor join(std::span<const MicroBatch> batches, size_t position) const;

 private:
  int64_t start_of(int number) const;
  std::optional<int64_t> plain_join_dim(std::span<const MicroBatch> batches, size_t position) const;

  const Leaves& arguments_;
  int count_;
  bool sums_, is_default_, has_replicas_;
  /// The samples of this replica, and those of all.
  int64_t samples_ = 0, all_samples_ = 0;
  /// The number of elements in the smallest tensor that is split, over all replicas.
  int64_t elements_ = std::numeric_limits<int64_t>::max();
  /// The dimension along which each tensor is split, or nullopt if it is passed whole.
  std::vector<std::optional<int64_t>> dims_;
  /// The dimension along which each result is joined, or nullopt if it is reduced.
  std::vector<std::optional<int64_t>> join_dims_;
};

}  // namespace blockgraph::detail
