#pragma once

#include "blockgraph/blocks/train/result_joins.h"

namespace blockgraph::detail {

/// A call is compared with one on this many times its samples.
inline constexpr int64_t kLargerTimes = 3;

/// One micro-batch's ops, from a lazy forward or from one that ran for real.
struct BatchGraph {
  const GraphData* graph = nullptr;
  /// For a forward that ran for real, this gives the nodes their sites, which takes time.
  std::function<void()> place = [] {};

  /// Returns "aten::sum in head (model.cpp:12)".
  std::string describe(NodeId node) const {
    place();
    return graph->describe(node);
  }
};

/// The trace of a call on more samples. It tells what follows the batch's size where one size
/// leaves that in doubt: `0.5 * sum` over two samples may be a mean or not.
class LargerCall {
 public:
  /// The trace is made on first need, as for `device`, and takes the model to itself.
  LargerCall(const Block& root, const BatchSplit& split, std::span<const at::Tensor> first_inputs,
             std::optional<at::Device> device, bool has_model)
      : root_(root), split_(split), inputs_(first_inputs), device_(device), has_model_(has_model) {}

  /// Returns null if forward cannot be traced so.
  const GraphData* graph();

 private:
  const Block& root_;
  const BatchSplit& split_;
  std::span<const at::Tensor> inputs_;
  std::optional<at::Device> device_;
  bool has_model_, has_tried_ = false;
  std::optional<Graph> graph_;
};

/// The means of one call whose numbers of terms show only as they run.
class MeanCounts {
 public:
  /// Notes the means of the next micro-batch.
  void add(const BatchGraph& batch, std::vector<SampleFlow::Mean> means) {
    batches_.emplace_back(batch, std::move(means));
  }

  /// Throws unless all micro-batches count the same share of their terms, in which case the average
  /// of their means is the whole batch's. Returns a digest of those shares, or 0 without samples.
  uint64_t check(std::span<const MicroBatch> batches) const;
  /// Throws on every rank unless the replicas have the same digest, which is every rank's statement
  /// at `position`.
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
  /// Throws for a sum or a weighted mean over the samples where a mean is expected. For an op that
  /// mixes samples it throws if nobody asked for the split, and otherwise warns once.
  MeanCounts run(const BatchSplit& split, std::span<const BatchGraph> batches,
                 const ResultJoins& joins, size_t results, LargerCall& larger);

 private:
  /// What the larger call has shown of some ops.
  struct Comparison {
    bool is_traced = false, weighs = false, doubts_sums = false;
    /// Whether the sums in doubt are scaled by the inverse of the samples, if they could be paired.
    std::optional<bool> are_means = std::nullopt;
    /// Describes the op that mixes samples, if there is one.
    std::string mixing;
  };

  void judge(const BatchSplit& split, const BatchGraph& batch, int64_t samples, SampleFlow flow,
             c10::function_ref<Comparison()> compare);

  /// The comparisons by a digest of the ops.
  std::unordered_map<uint64_t, Comparison> comparisons_;
  bool has_warned_ = false;
};

}  // namespace blockgraph::detail
