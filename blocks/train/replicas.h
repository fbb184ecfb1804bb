#pragma once

#include "blockgraph/blocks/train/buffer_members.h"
#include "blockgraph/blocks/train/holdings.h"
#include "blockgraph/blocks/train/sharding.h"
#include "blockgraph/blocks/train/synced_norms.h"

namespace blockgraph::detail {

/// Keeps one worker's tensors the same on all replicas, and sums their results.
class Replicas {
 public:
  explicit Replicas(Ranks& ranks) : ranks_(ranks) {}

  /// Returns a digest of the names, types and trainability of the tensors that this worker
  /// exchanges with its peers in the other replicas, so that ranks can check that they agree.
  uint64_t digest(const Holdings& holdings) const;
  /// Is called once the ranks have agreed on a call, and shards what is still to be sharded. Up to
  /// and including the first call that does more than prepare, it also gives every replica the
  /// parameters and buffers of replica 0.
  void start(const Holdings& holdings, Sharding& sharding, const SyncedNorms& norms, bool prepares);
  /// Has the step sum the gradient of one more tensor, which it reads from outside the model.
  void add_trained(const at::Tensor& tensor) { replicated_.whole_trained.push_back(tensor); }
  const ReplicatedTensors& replicated() const { return replicated_; }

  /// Replaces each of `results` by its sum over the replicas. The tensors for which `is_written`
  /// holds on any replica take the values of replica 0.
  void conclude(c10::function_ref<bool(const at::Tensor&)> is_written,
                std::span<at::Tensor* const> results);
  /// Registers the tensors that forward has assigned to the members of buffers, and gives them the
  /// values of replica 0.
  void share_assigned(const BufferMembers& members);

  /// Returns the sums over the replicas of `numbers` and then of `tensors`, as one vector of
  /// doubles on the CPU.
  at::Tensor sum(std::span<const double> numbers, std::span<at::Tensor* const> tensors);

 private:
  Ranks& ranks_;
  std::optional<ExchangeOrder> order_;
  ReplicatedTensors replicated_;
  /// The tensors of which every replica has a whole copy.
  std::vector<at::Tensor> copies_;
  bool has_started_ = false;
};

}  // namespace blockgraph::detail
