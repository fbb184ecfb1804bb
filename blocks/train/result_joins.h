#pragma once

#include "blockgraph/blocks/train/micro_batches.h"

namespace blockgraph::detail {

/// Makes the function's results for a whole batch from those of its micro-batches.
class ResultJoins {
 public:
  /// Gives the graph of a call on `kLargerTimes` the first micro-batch, or null if there is none.
  using Larger = c10::function_ref<const GraphData*()>;

  /// Finds how to join the first `results` outputs of the micro-batches' graphs, or throws. Where
  /// the ops leave open which dimension has the samples, it is the one that grows in the `larger`
  /// graph.
  ResultJoins(const BatchSplit& split, std::span<const GraphData* const> graphs, size_t results,
              Larger larger);

  /// Whether a result is a sum or an average over the samples, to which all replicas add.
  bool is_reduced(size_t position) const { return !dims_[position]; }
  /// Returns a digest of the names and the sizes of the reduced results.
  uint64_t digest(const GraphData& graph, std::span<const std::string> names) const;
  /// Returns the results for this replica's samples. The reduced ones have at least the precision
  /// of float32 or int64.
  std::vector<at::Tensor> join(std::span<const MicroBatch> batches) const;
  /// Returns pointers to those of `results` that are reduced.
  std::vector<at::Tensor*> reduced_among(std::vector<at::Tensor>& results) const;
  /// Converts the averages among `results` back to the dtypes that they have in `first`. Call it
  /// after the replicas have added theirs.
  void narrow(std::vector<at::Tensor>& results, const MicroBatch& first) const;

 private:
  std::optional<int64_t> plain_dim(std::span<const GraphData* const> graphs, size_t position) const;
  int64_t find_dim(std::span<const GraphData* const> graphs, size_t position, Larger larger) const;

  const BatchSplit& split_;
  /// The dimension along which each result is joined, or nullopt if it is reduced.
  std::vector<std::optional<int64_t>> dims_;
};

}  // namespace blockgraph::detail
