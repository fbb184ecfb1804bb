#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/footprint.h"

namespace blockgraph::detail {

/// The bytes of tensors over one training step that starts with no gradients.
struct MemoryUse {
  int64_t peak = 0;
  /// `weights` is the size of the parameters, buffers and constants, and `gradients` the size of
  /// the gradients that backward leaves on them. All other tensors are working memory.
  int64_t weights = 0, gradients = 0;
  /// The working memory that is held between forward and backward.
  int64_t held = 0;
  /// The peak during each node's forward or backward.
  std::vector<int64_t> at_node;
  /// The most working memory at each moment. The moments are the forward of each node in order, and
  /// then the backward of each node in reverse order.
  std::vector<int64_t> working_at;
};

/// How memory goes up and down over one training step, and what it holds at its peak.
struct MemoryHistory {
  enum class Use : uint8_t { kWeight, kActivation, kGradient, kTemporary };
  struct Holding {
    Use use = Use::kTemporary;
    /// The value that the memory holds, or holds the gradient of. For memory inside an op, it is
    /// that op's first result.
    ValueId value = kNoValue;
    int64_t bytes = 0;
  };

  /// The most bytes at each moment, in the order of `MemoryUse::working_at`.
  std::vector<int64_t> bytes;
  /// The position of the peak in `bytes`.
  size_t peak = 0;
  std::vector<Holding> at_peak;
};

/// What checkpointing one region drops after forward, and what it runs and reads to get that back.
struct Recomputation {
  /// One value for each storage that the region gives up between forward and backward.
  std::vector<ValueId> dropped;
  /// The sum of `Footprint::inner_bytes` over the region, which is given up too.
  int64_t inner_bytes = 0;
  /// The nodes that run again.
  std::vector<NodeId> nodes;
  /// One value for each storage from outside the region that `nodes` read.
  std::vector<ValueId> inputs;
};

/// Predicts memory by following each tensor's life through forward and backward.
class MemoryModel {
 public:
  explicit MemoryModel(const GraphData& graph);

  /// Predicts the memory of a step that runs only `nodes`, with `regions` checkpointed. A value
  /// that a later node of the graph reads is kept to the end, as a pipeline's stage keeps it.
  MemoryUse simulate(std::span<const NodeId> nodes, std::span<const BlockCall> regions) const;
  /// Simulates the same step as `simulate`, and also notes each moment and what the peak holds.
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

  /// Whether `region` can recompute `value`: it makes the memory, and no later node writes to that.
  bool can_drop(ValueId value, std::span<const NodeId> region) const;
  /// Fills in the nodes and inputs of `plan`, given what it drops. The nodes in `with_inner` have
  /// inner tensors, and so run again in any case.
  void find_work(Recomputation& plan, std::span<const NodeId> region,
                 std::span<const NodeId> with_inner) const;

  const GraphData& graph_;
  std::vector<Footprint> footprints_;
  /// For each storage, these hold its size, whether some node saves it, and the last node that uses
  /// it. A result of the graph is last used one past the last node.
  std::vector<int64_t> bytes_;
  std::vector<bool> saved_;
  std::vector<size_t> last_use_;
};

}  // namespace blockgraph::detail
