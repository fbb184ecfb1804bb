#pragma once

#include <unordered_set>

#include "blockgraph/blocks/part.h"
#include "blockgraph/blocks/weights/safetensors.h"
#include "blockgraph/lazy/pipeline/step.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {

/// Brings the parameters of one pipeline into line with their blocks' `sharded` setting.
class Sharding {
 public:
  explicit Sharding(ShardLayout layout) : layout_(layout) {}

  /// Finds the parameters of `part` that are still to be sharded, and changes nothing. Throws if
  /// those that are sharded no longer fit the config, or if a stage could not run on shards.
  /// Returns a digest of all that will be sharded.
  uint64_t plan(const Part& part, const PipelineStep& step);
  /// Shards those. Real ones take the values of replica 0, and deferred ones get their rows later.
  /// Returns whether there were any.
  bool apply(Link* link);
  bool has_shards() const { return !sharded_.empty() || !pending_.empty(); }

  /// Lets the shards follow what has been done to the model's own parameters: `zero_grad`, and
  /// `requires_grad_`.
  void follow_model() const;
  /// Gives a parameter whose shard has a gradient a lazy one. So `zero_grad` on the model shows,
  /// and an optimizer of the model's own parameters throws where it would train nothing.
  void mark_gradients() const;

 private:
  void refuse_writes(const PipelineStep& step) const;

  ShardLayout layout_;
  std::vector<at::Tensor> sharded_;
  /// Each entry has the parameters over one memory.
  std::vector<std::vector<at::Tensor>> pending_;
  bool has_warned_ = false;
};

/// Returns a copy of this replica's rows of `whole`, which has the values of a sharded `parameter`.
at::Tensor own_rows(const at::Tensor& parameter, const at::Tensor& whole,
                    std::optional<at::Device> device);
/// Returns those rows of a stored tensor with the parameter's sizes, without reading the others.
at::Tensor own_rows(const at::Tensor& parameter, const Checkpoint& checkpoint,
                    const StoredTensor& stored, std::optional<at::Device> device);
/// Has the shards of `parameter`, and of those that are tied to it, hold such rows.
void give_rows(const at::Tensor& parameter, const at::Tensor& rows);

}  // namespace blockgraph::detail
