#pragma once

#include "blockgraph/lazy/distributed/gathered_weights.h"
#include "blockgraph/lazy/distributed/gradient_sums.h"
#include "blockgraph/lazy/distributed/ranks.h"

namespace blockgraph::detail {

/// What one worker has in common with that worker of the other replicas, in one order on all.
struct ReplicatedTensors {
  /// The sharded parameters, trained or not, and the whole tensors that are trained.
  std::vector<at::Tensor> sharded, whole_trained;
  /// Whether any batch norm shares its statistics.
  bool syncs_norms = false;
  /// It is kept from step to step.
  ExchangeOrder* order = nullptr;
};

/// All that one worker exchanges with the other replicas during the passes of one call: sharded
/// weights, gradients and the statistics of norms. A live step and a stage use it alike.
class ReplicaExchange final : private ExchangeOrder::Performer {
 public:
  /// One forward or backward of one micro-batch.
  struct Pass {
    /// Is the same for passes that are likely to need the same collectives in the same order.
    uint64_t kind = 0;
    bool backward = false;
    /// Whether it is this worker's last backward of the step.
    bool is_last = false;
  };

  /// Gives the leaves that collect this replica's gradient for a whole tensor. A sharded parameter
  /// is its own.
  using Leaves = c10::function_ref<std::vector<at::Tensor>(const at::Tensor&)>;

  ReplicaExchange(Ranks& ranks, const ReplicatedTensors& tensors, Leaves leaves_of);

  /// Returns the one whose pass this thread is in, or null.
  static ReplicaExchange* current();

  /// Runs `body`, and then serves the other replicas until they have ended the pass, also if it
  /// throws. Every replica has to run the same passes, if need be with nothing in them.
  void run(const Pass& pass, c10::function_ref<void()> body);
  /// Returns the sum of a float64 vector over the replicas that come to the same `id` in this pass.
  at::Tensor sum(uint32_t id, const at::Tensor& vector);
  /// Returns each trained tensor with the sum of its gradients, if any replica had one. For a
  /// sharded parameter that has this replica's rows. Every replica has to call this.
  std::vector<std::pair<at::Tensor, at::Tensor>> finish() { return gradients_.finish(); }

 private:
  int64_t bytes_to_gather(uint32_t unit) const override { return weights_.units().bytes[unit]; }
  void start_gather(uint32_t unit) override;
  void finish_gather(bool wanted) override;
  void reduce(uint32_t unit) override;
  bool sum(const Exchange& exchange, bool wanted) override;

  Group& group_;
  ExchangeOrder& order_;
  Connection& connection_;
  GatheredWeights weights_;
  GradientSums gradients_;
  /// Whether every pass may need collectives, and not only the last.
  bool exchanges_throughout_;
  /// The vector that waits to be summed, and then its sum.
  at::Tensor summand_, sum_;
};

}  // namespace blockgraph::detail
