#pragma once

#include "blockgraph/blocks/pipeline_runner.h"
#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/pipeline/sample_flow.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Cuts a call's arguments into micro-batches, the larger ones first.
class BatchSplit {
 public:
  /// Throws if the arguments cannot be split as `options` ask.
  BatchSplit(const PipelineCall& call, const PipelineOptions& options, bool has_stages);

  /// Returns what the other replicas need to know of this one's share of the batch.
  Statements share_statements() const;
  /// Reads the other replicas' shares from `statements`, which for each rank begin with its
  /// `share_statements`. With `in_step`, all replicas get the same number of micro-batches.
  void take_shares(const Ranks& ranks, const std::vector<std::vector<uint64_t>>& statements,
                   bool in_step);

  const PipelineCall& call() const { return call_; }
  int count() const { return count_; }
  /// Whether the function sees less than the whole batch.
  bool is_split() const { return count_ > 1 || has_replicas_; }
  /// Whether the user has set `micro_batches`.
  bool is_asked_for() const { return is_asked_for_; }
  /// Whether the user has left `split_dims` empty.
  bool has_default_dims() const { return has_default_dims_; }
  /// Whether any list is split by its items.
  bool cuts_lists() const { return std::ranges::count(cut_, true) > 0; }
  /// Returns the number of samples in a micro-batch.
  int64_t size_of(int number) const { return start_of(number + 1) - start_of(number); }
  /// Returns the number of samples in this replica's share.
  int64_t samples() const { return samples_; }
  /// Returns the number of samples in the shares of all replicas.
  int64_t all_samples() const { return all_samples_; }

  /// Returns a micro-batch with its inputs and its weight filled in.
  MicroBatch micro_batch(int number) const;
  /// Returns the call with a micro-batch's items in its lists, and its other tensors still whole.
  const Invocation& with_items_of(int number) const;
  /// Returns the call of the function on a micro-batch, with these tensors for its inputs.
  Invocation call_on(int number, std::vector<at::Tensor> inputs) const;
  /// Returns how each input of a micro-batch holds its samples.
  std::vector<InputSamples> samples_in(int number) const;
  /// Is called for a write to the input at `position`, by the op that `writer` names. Throws unless
  /// copying the micro-batch's part back to the argument has the effect that eager's write would.
  void check_write(int number, size_t position, const std::string& writer) const;
  /// Calls `check_write` for each input to which the graph of a micro-batch writes.
  void check_writes(int number, const GraphData& graph) const;

 private:
  /// Finds the number of samples, and the lists that have an item for each.
  void count_samples();
  int64_t start_of(int number) const;
  size_t argument_of(const Leaves& arguments, size_t tensor) const;
  /// Returns the dimension along which a tensor is split, or nullopt if it is not.
  std::optional<int64_t> dim_of(const Leaves& arguments, size_t tensor) const;

  const PipelineCall& call_;
  std::span<const std::optional<int64_t>> requested_;
  int count_;
  bool is_asked_for_, has_default_dims_, has_replicas_;
  int64_t samples_ = 1, all_samples_ = 1;
  /// For each argument, whether it is a list that is split by its items.
  std::vector<bool> cut_;
  /// Whether the number of samples was taken from the tensors in a list, for want of any other.
  bool counts_in_list_ = false;
  /// The calls with fewer items, by micro-batch.
  mutable std::map<int, Invocation> shortened_;
};

/// Returns the first position in `tensors` that holds the same tensor as `position` does.
size_t first_occurrence(std::span<const at::Tensor> tensors, size_t position);

}  // namespace blockgraph::detail
