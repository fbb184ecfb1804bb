#pragma once

#include "blockgraph/lazy/distributed/units.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

/// Predicts what one stage of one replica holds during a pipeline's step.
class StageMemory {
 public:
  struct Setting {
    int replicas = 1, optimizer_tensors = 0;
    /// The most micro-batches that are between their forward and the end of their backward.
    int under_way = 1;
    /// Whether there are several micro-batches, so that gradients exist from the start of a
    /// forward.
    bool accumulates = false;
  };
  /// The bytes of the stage's parameters, before they are divided among the replicas.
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
  /// Predicts the memory under the present config, with the blocks in `checkpointed` checkpointed
  /// too.
  Prediction predict(const ConfigSet& checkpointed) const;

 private:
  int64_t shard_of(int64_t bytes) const { return bytes / setting_.replicas; }
  int64_t trained_bytes() const {
    return parameters_.whole_trained + shard_of(parameters_.sharded_trained);
  }
  /// Returns the bytes of gradients and of gathered parameters at each moment of
  /// `MemoryUse::working_at`.
  std::vector<int64_t> parameter_bytes(const ConfigSet& checkpointed) const;

  /// Has an entry for each op of a pass that may read units: its moment, the position of its node,
  /// and whether it is being recomputed.
  using Reads = std::vector<std::tuple<size_t, size_t, bool>>;
  /// Plays through the pass from moment `begin` to `end`, and adds to `changes` the bytes of each
  /// unit when its gather starts, and takes them off when the unit is dropped.
  void add_gathers(const Reads& reads, size_t begin, size_t end,
                   std::vector<int64_t>& changes) const;

  const GraphData* graph_;
  const MemoryModel* model_;
  std::vector<NodeId> nodes_;
  Setting setting_;
  /// A parameter, with the positions of the first and the last node that read its memory.
  struct Use {
    int64_t bytes = 0;
    bool is_trained = false;
    size_t first = 0, last = 0;
  };
  std::vector<Use> sharded_, whole_;
  /// The units into which `sharded_` is packed.
  Units units_;
  /// For each node, the units that it reads.
  std::vector<c10::SmallVector<size_t, 2>> units_at_;
  Parameters parameters_;
  int64_t whole_frozen_ = 0;
};

}  // namespace blockgraph::detail
