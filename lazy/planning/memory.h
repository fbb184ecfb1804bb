#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/footprint.h"

namespace blockgraph::detail {

/// The bytes of tensors over one training step that starts with no gradients.
struct MemoryUse {
  int64_t peak = 0;
  /// Parameters, buffers and constants, and the gradients that backward leaves on them.
  int64_t weights = 0, gradients = 0;
  /// The size of the other tensors, the working memory, between forward and backward.
  int64_t held = 0;
  /// The peak during each node's forward or backward.
  std::vector<int64_t> at_node;
  /// The most working memory during the forward of each node, and then during its backward, the
  /// last node first.
  std::vector<int64_t> working_at;
};

/// How memory goes up and down over such a step, and what it holds at its peak.
struct MemoryHistory {
  enum class Use : uint8_t { kWeight, kActivation, kGradient, kTemporary };
  struct Holding {
    Use use = Use::kTemporary;
    /// The value that it is, or is the gradient of, or else the first result of the op that keeps
    /// it.
    ValueId value = kNoValue;
    int64_t bytes = 0;
  };

  /// The most bytes during the forward of each node, and then during its backward, the last node
  /// first.
  std::vector<int64_t> bytes;
  /// The position of the peak among those.
  size_t peak = 0;
  std::vector<Holding> at_peak;
};

/// What checkpointing one region means.
struct Recomputation {
  /// The memory that it gives up between forward and backward, as values over it.
  std::vector<ValueId> dropped;
  int64_t inner_bytes = 0;
  /// The nodes that run again, and the values from outside that those read.
  std::vector<NodeId> nodes;
  std::vector<ValueId> inputs;
};

/// Predicts memory by following each tensor's life through forward and backward.
class MemoryModel {
 public:
  explicit MemoryModel(const GraphData& graph);

  /// Predicts the memory of running only `nodes`, which hand on the values that other nodes read.
  MemoryUse simulate(std::span<const NodeId> nodes, std::span<const BlockCall> regions) const;
  MemoryHistory history(std::span<const NodeId> nodes, std::span<const BlockCall> regions) const;
  /// Predicts what checkpointing these consecutive nodes of a plan does, with no region around or
  /// inside them.
  Recomputation recomputation(std::span<const NodeId> region) const;

  int64_t storage_bytes(ValueId value) const { return bytes_[graph_[value].storage]; }
  /// Whether some node saves the memory of `value`, or it outlives the step anyway.
  bool is_kept_anyway(ValueId value) const;
  /// Whether a node after `node` reads the memory of `value`, or it is a result.
  bool is_used_after(ValueId value, NodeId node) const;

 private:
  class Simulation;

  bool can_drop(ValueId value, std::span<const NodeId> region) const;
  /// Completes `plan` from what it drops.
  void find_work(Recomputation& plan, std::span<const NodeId> region,
                 std::span<const NodeId> with_inner) const;

  const GraphData& graph_;
  std::vector<Footprint> footprints_;
  /// The size of each storage.
  std::vector<int64_t> bytes_;
  std::vector<bool> saved_;
  std::vector<size_t> last_use_;
};

}  // namespace blockgraph::detail
