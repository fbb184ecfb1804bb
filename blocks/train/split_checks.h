#pragma once

#include "blockgraph/blocks/train/result_joins.h"

namespace blockgraph::detail {

/// A call is compared with one on this many times its samples.
inline constexpr int64_t kLargerTimes = 3;

/// One micro-batch's ops, from a lazy forward or from one that ran for real.
struct BatchGraph {
  const GraphData* graph = nullptr;
  /// Fills in the nodes' blocks and lines. A forward that ran for real puts that off, since it
  /// takes time and few calls need it.
  std::function<void()> place = [] {};

  /// Returns text such as "aten::sum in head (model.cpp:12)".
  std::string describe(NodeId node) const {
    place();
    return graph->describe(node);
  }
};

/// Traces the function on `kLargerTimes` the samples, to show which numbers follow the batch's
/// size. One size can leave that in doubt: `0.5 * sum` over two samples may or may not be a mean.
class LargerCall {
 public:
  /// The trace is made on first use, as if on `device`. It needs the model to itself, so set
  /// `has_model` if the caller already holds the model's gate.
  LargerCall(const Block& root, const BatchSplit& split, std::span<const at::Tensor> first_inputs,
             std::optional<at::Device> device, bool has_model)
      : root_(root), split_(split), inputs_(first_inputs), device_(device), has_model_(has_model) {}

  /// Returns the larger call's graph, or null if that call cannot be traced.
  const GraphData* graph();

 private:
  const Block& root_;
  const BatchSplit& split_;
  std::span<const at::Tensor> inputs_;
  std::optional<at::Device> device_;
  bool has_model_, has_tried_ = false;
  std::optional<Graph> graph_;
};

/// Checks the means that may leave out targets, such as a loss with an ignored index. How many
/// terms they have is known only once they have run.
class MeanCounts {
 public:
  /// Notes the means of the next micro-batch.
  void add(const BatchGraph& batch, std::vector<SampleFlow::Mean> means) {
    batches_.emplace_back(batch, std::move(means));
  }

  /// Throws unless all micro-batches count the same share of their terms, in which case the average
  /// of their means is the whole batch's. Returns a digest of those shares, or 0 without samples.
  uint64_t check(std::span<const MicroBatch> batches) const;
  /// Throws on every rank unless the replicas got the same digest from `check`. Each rank's digest
  /// is at `position` in its `statements`.
  void compare(Ranks& ranks, const std::vector<std::vector<uint64_t>>& statements,
               size_t position) const;

 private:
  [[noreturn]] void refuse(size_t batch, std::optional<NodeId> node) const;

  std::vector<std::pair<BatchGraph, std::vector<SampleFlow::Mean>>> batches_;
  /// A mean of the first micro-batch that leaves terms out, once `check` has found one.
  mutable std::optional<NodeId> partial_;
};

/// Looks for the ops that would make a split batch's result differ from that of the whole batch.
class SplitChecks {
 public:
  /// Throws if a sum or a weighted mean over the samples stands where a plain mean is expected. An
  /// op that mixes samples is refused under the default number of micro-batches, and otherwise gets
  /// one warning. Returns the means that can be checked only after they have run.
  MeanCounts run(const BatchSplit& split, std::span<const BatchGraph> batches,
                 const ResultJoins& joins, size_t results, LargerCall& larger);

 private:
  /// What the larger call has shown of some ops.
  struct Comparison {
    /// Whether the larger call could be traced, whether it has a weighted mean, and whether it has
    /// a sum that is not clearly a mean.
    bool is_traced = false, weighs = false, doubts_sums = false;
    /// Whether the doubtful sums are scaled by the inverse of the number of samples. It is unset if
    /// the sums of the two calls could not be paired.
    std::optional<bool> are_means = std::nullopt;
    /// Describes the op that mixes samples, if there is one.
    std::string mixing;
  };

  void judge(const BatchSplit& split, const BatchGraph& batch, int64_t samples, SampleFlow flow,
             c10::function_ref<Comparison()> compare);

  /// The comparisons so far, by a digest of the ops, so that later steps need no larger call.
  std::unordered_map<uint64_t, Comparison> comparisons_;
  bool has_warned_ = false;
};

}  // namespace blockgraph::detail
