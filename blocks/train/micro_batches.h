#pragma once

#include "blockgraph/blocks/pipeline_runner.h"
#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/pipeline/sample_flow.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// Cuts a call's arguments into micro-batches, the larger ones first.
class BatchSplit {
 public:
  /// Throws if the arguments cannot be split so.
  BatchSplit(const PipelineCall& call, const PipelineOptions& options, bool has_stages);

  /// Returns what the other replicas need to know of this one's share of the batch.
  Statements share_statements() const;
  /// Takes those from the start of every rank's `statements`. With `in_step`, all replicas get the
  /// same number of micro-batches.
  void take_shares(const Ranks& ranks, const std::vector<std::vector<uint64_t>>& statements,
                   bool in_step);

  const PipelineCall& call() const { return call_; }
  int count() const { return count_; }
  /// Whether the function sees less than the whole batch.
  bool is_split() const { return count_ > 1 || has_replicas_; }
  /// Whether the options name the number of micro-batches, and the dimensions to split.
  bool is_asked_for() const { return is_asked_for_; }
  bool has_default_dims() const { return has_default_dims_; }
  /// Whether any list is split by its items.
  bool cuts_lists() const { return std::ranges::count(cut_, true) > 0; }
  /// Returns the samples of a micro-batch, of this replica, and of all replicas.
  int64_t size_of(int number) const { return start_of(number + 1) - start_of(number); }
  int64_t samples() const { return samples_; }
  int64_t all_samples() const { return all_samples_; }

  /// Returns a micro-batch with its inputs and its weight filled in.
  MicroBatch micro_batch(int number) const;
  /// Returns the call with a micro-batch's items in its lists, and its other tensors still whole.
  const Invocation& with_items_of(int number) const;
  /// Returns the call of the function on a micro-batch, with these tensors for its inputs.
  Invocation call_on(int number, std::vector<at::Tensor> inputs) const;
  /// Returns how each input of a micro-batch holds its samples.
  std::vector<InputSamples> samples_in(int number) const;
  /// Throws if a micro-batch writes to the input at `position`, and copying that micro-batch's part
  /// back would not stand for it. `writer` names the op.
  void check_write(int number, size_t position, const std::string& writer) const;
  /// Does that for each input to which the graph of a micro-batch writes.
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

/// Returns the first position at which `tensors` has the very tensor that it has at `position`.
size_t first_occurrence(std::span<const at::Tensor> tensors, size_t position);

}  // namespace blockgraph::detail
