#pragma once

#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/distributed/group.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {

/// Brings the parameters of one pipeline into line with their blocks' `sharded` setting.
class Sharding {
 public:
  explicit Sharding(ShardLayout layout) : layout_(layout) {}

  /// Finds the parameters of `part` that are still to be sharded, and leaves the model as it is.
  /// Returns a digest of all that will then be sharded. Throws if those that are sharded already no
  /// longer fit the config.
  uint64_t plan(const Part& part);
  /// Shards the parameters that `plan` found. Real ones take the values of replica 0, and deferred
  /// ones get their rows later.
  void apply(Group& replicas);
  /// Returns the parameters that are sharded.
  const std::vector<at::Tensor>& parameters() const { return sharded_; }

  /// Passes on to the shards any `zero_grad` or `requires_grad_` that the user has called on the
  /// model's own parameters.
  void follow_model() const;
  /// Gives a lazy gradient to each parameter whose shard has a real one. That makes `zero_grad` on
  /// the model work, and makes an optimizer of the model's own parameters throw where it would
  /// otherwise train nothing.
  void mark_gradients() const;

 private:
  ShardLayout layout_;
  std::vector<at::Tensor> sharded_;
  /// The parameters that `apply` is to shard, with those that share memory in one entry.
  std::vector<std::pair<std::vector<at::Tensor>, std::optional<at::ScalarType>>> pending_;
  bool has_warned_ = false;
};

}  // namespace blockgraph::detail
