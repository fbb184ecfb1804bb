#pragma once

#include <map>

#include "blockgraph/lazy/pipeline/step.h"
#include "blockgraph/lazy/tensor/backup.h"

namespace blockgraph::detail {

/// The model's tensors during one step. A stage that alone holds a parameter accumulates into its
/// grad() as eager would. Several that share one each get a leaf of their own, and their gradients
/// are summed in the order of the stages, so that every run and every rank gets the same bits.
class StageWeights {
 public:
  /// Moves the local stages' tensors to their devices.
  explicit StageWeights(const PipelineStep& step);

  /// What `stage` reads for a parameter, a buffer or a constant. Safe from any thread.
  at::Tensor get(const ValueData& value, int stage) const;

  /// Throws on every rank if the copies of a tied parameter differ.
  void check_ties() const;
  /// Sums the shared gradients across ranks. `tag` is the first that is free.
  void exchange(int tag);
  /// Adds the shared gradients to the model, and `gradients` to `roots`.
  void commit(std::vector<at::Tensor> roots, std::vector<at::Tensor> gradients);
  /// Puts gradients and buffers back as they were before the step.
  void roll_back() const;

 private:
  struct Weight {
    at::Tensor tensor;
    std::string name;
    bool written = false, registered = false;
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
  std::vector<std::pair<at::Tensor, at::Tensor>> earlier_gradients_;
};

}  // namespace blockgraph::detail
