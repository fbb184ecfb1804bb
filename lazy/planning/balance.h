#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

/// The cost of each node's backward. `recomputed` is the part of `whole` that checkpointing adds,
/// and `weights` the part that goes to the gradients of a product's weights.
struct BackwardCosts {
  std::vector<double> whole, recomputed, weights;
};

/// Estimates each node's backward as twice its cost in `forward`, plus that cost once more each
/// time that checkpointing recomputes the node.
BackwardCosts backward_costs(const GraphData& graph, const MemoryModel& memory,
                             std::span<const double> forward);

/// Cuts a graph into stages at the borders of `eligible` blocks, given the cost of each node.
class Balancer {
 public:
  /// A place at which a stage may begin.
  struct Border {
    size_t position = 0;
    double cost_before = 0;
    /// The bytes that a cut here would have to send.
    double traffic = 0;
  };

  Balancer(const GraphData& graph, const ConfigSet& eligible, std::span<const double> costs);

  int most_stages() const { return most_stages_; }
  /// Chooses the cuts that send the least data, among those whose costliest stage is within 2% of
  /// the best possible. Returns the outermost blocks that lie in one stage each, with that stage.
  /// Throws if `stages` is above `most_stages()`.
  std::vector<std::pair<const Scope*, int>> choose(int stages) const;

 private:
  /// One of the layouts from `ways_to_place`, with the borders that it allows.
  struct Way {
    std::vector<BlockCall> blocks;
    std::vector<Border> borders;
  };

  std::vector<Way> ways_;
  int most_stages_ = 0;
};

}  // namespace blockgraph::detail
