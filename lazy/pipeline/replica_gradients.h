#pragma once

#include "blockgraph/lazy/pipeline/collectives.h"
#include "blockgraph/lazy/pipeline/stage_weights.h"

namespace blockgraph::detail {

/// Sums the gradients of a step's whole parameters over the replicas. They travel in buckets, each
/// as soon as the worker's last backward has completed it, and the buckets become the gradients.
class ReplicaGradients {
 public:
  ReplicaGradients(const PipelineStep& step, StageWeights& weights);
  ReplicaGradients(const ReplicaGradients&) = delete;
  ReplicaGradients& operator=(const ReplicaGradients&) = delete;
  ~ReplicaGradients();

  /// Says that the backward which now begins on `stage` is this worker's last action.
  void begin_last_backward(int stage);
  /// Sends what is left, and hands the sums to the weights. Every replica has to get here, also
  /// after a failure.
  void finish();

 private:
  struct Bucket {
    std::vector<at::Tensor> parameters;
    int64_t elements = 0;
    /// How many of its gradients the last backward has yet to complete.
    size_t awaited = 0;
    /// The gradients, one after the other.
    at::Tensor data;
    std::optional<ReduceScatter> reducing;
    Link::Swap gathering;
  };

  void send_ready_buckets();
  void send_next_bucket();
  void fill(Bucket& bucket);
  /// Finishes the oldest reductions, until those under way have at most this size.
  void share_sums(size_t left_bytes);

  const PipelineStep& step_;
  StageWeights& weights_;
  std::vector<Bucket> buckets_;
  /// How many buckets have been sent, and how many of those have been summed.
  size_t sent_ = 0, summed_ = 0;
  size_t bytes_under_way_ = 0;
  /// For each parameter that has been sent, whether this replica has a gradient.
  std::vector<int32_t> present_;
  std::vector<at::Tensor> hooked_;
};

}  // namespace blockgraph::detail
