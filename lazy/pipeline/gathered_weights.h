#pragma once

#include <deque>

#include "blockgraph/lazy/pipeline/collectives.h"
#include "blockgraph/lazy/pipeline/shard_events.h"
#include "blockgraph/lazy/pipeline/stage_weights.h"

namespace blockgraph::detail {

/// The sharded parameters of one micro-batch on one stage. Each has a leaf of the whole shape,
/// whose memory is there only from just before its first op to its last. Views and autograd's saved
/// tensors share that storage, so they are whole again when backward fetches it anew.
///
/// A pass is a list of events that is the same on every replica, and `reach` carries them out up to
/// a node. So the replicas' messages match, however far a pass gets before it fails.
class GatheredWeights {
 public:
  GatheredWeights(const PipelineStep& step, const Action& action, const StageWeights& weights);
  GatheredWeights(const GatheredWeights&) = delete;
  GatheredWeights& operator=(const GatheredWeights&) = delete;
  ~GatheredWeights() = default;

  /// Returns a digest of the messages that this worker's shards take in a step, in their order.
  static uint64_t digest(const PipelineStep& step);

  bool empty() const { return items_.empty(); }
  /// Returns the leaf that stands for a source, or an undefined tensor if that is not sharded.
  at::Tensor find(ValueId source) const;

  void begin(ShardPass pass);
  /// Is called before the node at this position of the stage runs, or its backward.
  void reach(size_t position);
  /// Has forward and backward call `reach`. For the forward, inside `outer`.
  Around watch(Around outer);
  /// Gives those of the forward's outputs that lie in a gathered parameter memory of their own.
  void detach_outputs(std::vector<at::Tensor>& outputs) const;
  /// Carries out the rest of the pass, also after a failure.
  void end();

 private:
  struct Item {
    /// The leaf of the whole shape, and the one that collects the shard's gradient.
    at::Tensor whole, shard;
    Link::Swap arriving;
  };
  struct Reducing {
    size_t item;
    bool has_gradient;
    ReduceScatter reduction;
  };

  static std::vector<ParameterUse> sharded_uses(const StagedGraph& staged, int stage);

  /// Returns the rows of each replica in a tensor of the whole shape, as vectors.
  std::vector<at::Tensor> parts_of(const at::Tensor& whole) const;
  void carry_out_until(size_t time);
  void fetch(Item& item);
  void retire(size_t item);
  void finish_oldest_reduction();

  const PipelineStep& step_;
  const GraphData& graph_;
  size_t nodes_;
  /// These two have an entry for each parameter.
  std::vector<ParameterUse> uses_;
  std::vector<Item> items_;
  ShardPass pass_ = ShardPass::kForward;
  std::deque<ShardEvent> events_;
  std::deque<Reducing> reducing_;
};

}  // namespace blockgraph::detail
