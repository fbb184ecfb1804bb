#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

/// For each node: the cost of its backward, and the parts of that which are recomputation and the
/// gradients of a product's weights.
struct BackwardCosts {
  std::vector<double> whole, recomputed, weights;
};

/// Given the cost of each node's forward.
BackwardCosts backward_costs(const GraphData& graph, const MemoryModel& memory,
                             std::span<const double> forward);

/// Cuts a graph into stages at the borders of `eligible` blocks, given the cost of each node.
class Balancer {
 public:
  /// A place at which a stage may begin.
  struct Border {
    size_t position = 0;
    double cost_before = 0;
    double traffic = 0;
  };

  Balancer(const GraphData& graph, const ConfigSet& eligible, std::span<const double> costs);

  int most_stages() const { return most_stages_; }
  /// Chooses cuts such that the costliest stage is within 2% of the least possible, and then the
  /// least data crosses. Returns the outermost blocks that lie in one stage each. Throws if there
  /// are too few blocks.
  std::vector<std::pair<const Scope*, int>> choose(int stages) const;

 private:
  struct Way {
    std::vector<BlockCall> blocks;
    std::vector<Border> borders;
  };

  std::vector<Way> ways_;
  int most_stages_ = 0;
};

}  // namespace blockgraph::detail
