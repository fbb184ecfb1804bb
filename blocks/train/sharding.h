#pragma once

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/distributed/group.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {

/// Brings the parameters of one pipeline into line with their blocks' `sharded` setting.
class Sharding {
 public:
  explicit Sharding(ShardLayout layout) : layout_(layout) {}

  /// Finds the parameters of `part` that are still to be sharded, and changes nothing. Throws if
  /// those that are sharded no longer fit the config.
  /// Returns a digest of all that will be sharded.
  uint64_t plan(const Part& part);
  /// Shards those. Real ones take the values of replica 0, and deferred ones get their rows later.
  void apply(Group& replicas);
  /// Returns the parameters that are sharded.
  const std::vector<at::Tensor>& parameters() const { return sharded_; }

  /// Lets the shards follow what has been done to the model's own parameters: `zero_grad`, and
  /// `requires_grad_`.
  void follow_model() const;
  /// Gives a parameter whose shard has a gradient a lazy one. So `zero_grad` on the model works,
  /// and an optimizer of the model's own parameters throws where it would train nothing.
  void mark_gradients() const;

 private:
  ShardLayout layout_;
  std::vector<at::Tensor> sharded_;
  /// Each entry has the parameters over one memory.
  std::vector<std::vector<at::Tensor>> pending_;
  bool has_warned_ = false;
};

}  // namespace blockgraph::detail
