#pragma once

#include "blockgraph/lazy/pipeline/shard_events.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

/// Predicts what one stage of one replica holds during a pipeline's step.
class StageMemory {
 public:
  struct Setting {
    int replicas = 1, optimizer_tensors = 0;
    /// The most micro-batches that are between their forward and the end of their backward.
    int under_way = 1;
    /// Whether there are several micro-batches, so that a forward finds the gradients there
    /// already.
    bool accumulates = false;
  };
  /// The whole sizes of the stage's parameters.
  struct Parameters {
    int64_t sharded = 0, sharded_trained = 0, whole_trained = 0;
  };
  struct Prediction {
    int64_t weights = 0, peak = 0;
    /// The most memory during each node's forward or backward, if no other micro-batch is under
    /// way.
    std::vector<int64_t> at_node;
  };

  StageMemory(const GraphData& graph, const MemoryModel& model, std::vector<NodeId> nodes,
              c10::function_ref<bool(ValueId)> is_sharded, Setting setting);

  std::span<const NodeId> nodes() const { return nodes_; }
  const Parameters& parameters() const { return parameters_; }
  /// Returns the size of the parameters, their gradients and the optimizer's state.
  int64_t kept_bytes() const;
  /// The blocks in `checkpointed` count as flagged.
  Prediction predict(const ConfigSet& checkpointed) const;

 private:
  int64_t shard_of(int64_t bytes) const { return bytes / setting_.replicas; }
  int64_t trained_bytes() const {
    return parameters_.whole_trained + shard_of(parameters_.sharded_trained);
  }
  /// Returns the bytes of gradients and of gathered parameters at each moment of
  /// `MemoryUse::working_at`.
  std::vector<int64_t> parameter_bytes(const ConfigSet& checkpointed) const;

  const GraphData* graph_;
  const MemoryModel* model_;
  std::vector<NodeId> nodes_;
  Setting setting_;
  std::unordered_set<ValueId> sharded_;
  std::vector<ParameterUse> whole_;
  Parameters parameters_;
  int64_t whole_frozen_ = 0;
};

}  // namespace blockgraph::detail
