#pragma once

#include <map>

#include "blockgraph/lazy/pipeline/step.h"
#include "blockgraph/lazy/pipeline/step_gradients.h"
#include "blockgraph/lazy/tensor/backup.h"

namespace blockgraph::detail {

/// The model's tensors during one step. A stage that alone holds a parameter accumulates into its
/// grad() as eager would. Several that share one each get a leaf of their own, and their gradients
/// are summed in the order of the stages, so that every run and every rank gets the same bits. In a
/// step that holds gradients back, every parameter gets such leaves.
class StageWeights {
 public:
  /// Moves the local stages' tensors to their devices.
  explicit StageWeights(const PipelineStep& step);

  /// What `stage` reads for a parameter, a buffer or a constant. Safe from any thread.
  at::Tensor get(const ValueData& value, int stage) const;

  /// Returns the leaves that collect a tensor's gradient on this process's stages.
  std::vector<at::Tensor> stand_ins(const at::Tensor& tensor) const;
  /// Has `gradient` count as what they have collected.
  void give_gradient(const at::Tensor& parameter, at::Tensor gradient);

  /// Returns a digest of the parameters that ranks share, and of the stages that read them.
  uint64_t digest_of_ties() const;
  /// Throws on every rank if the copies of a tied parameter differ.
  void check_ties() const;
  /// Sums the shared gradients across ranks. `tag` is the first that is free.
  void exchange(int tag);
  /// Adds the collected gradients to the model, and `others` to their tensors, each times `factor`.
  void commit(Gradients others, double factor);
  /// Puts gradients and buffers back as they were before the step.
  void roll_back() const;

 private:
  struct Weight {
    /// For a sharded parameter, this is the shard.
    at::Tensor tensor;
    std::string name;
    bool sharded = false, written = false, registered = false;
    /// For each stage that reads it, what stands in for it there, if anything.
    std::map<int, at::Tensor> copies;
    std::map<int, at::Tensor> gradients;
  };

  /// Moves tensors that are over the same memory to the device of their first stage here, and
  /// returns whether they were elsewhere.
  bool move_home(std::span<Weight* const> tied) const;
  void prepare(Weight& weight);
  bool spans_ranks(const Weight& weight) const;

  const PipelineStep& step_;
  /// In the order of their first use, which is the same on every rank.
  std::vector<Weight> weights_;
  std::unordered_map<const at::TensorImpl*, size_t> positions_;
  std::vector<Backup> backups_;
  Gradients earlier_gradients_;
  /// The gradients of parameters that only other replicas have read.
  Gradients unread_;
};

}  // namespace blockgraph::detail
