#pragma once

#include "blockgraph/blocks/holdings.h"
#include "blockgraph/lazy/pipeline/agreement.h"

namespace blockgraph::detail {

/// Keeps one worker's tensors the same on all replicas, and sums their results.
class Replicas {
 public:
  explicit Replicas(Link& link) : link_(link) {}

  /// Tells the step which gradients to sum. Returns a digest of all that this worker will exchange
  /// with those of the other replicas, but for shards.
  uint64_t plan(const Holdings& holdings, PipelineStep& step);
  /// At the first call, gives every replica the parameters and buffers of replica 0.
  void start();
  /// Replaces each of `results` by its sum over the replicas. The tensors that any replica's
  /// forward has written to take the values of replica 0.
  void conclude(const PipelineStep& step, std::span<at::Tensor* const> results);

 private:
  Link& link_;
  /// The tensors of which every replica has a whole copy.
  std::vector<at::Tensor> copies_;
  bool has_started_ = false;
};

}  // namespace blockgraph::detail
