#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {

/// For each node: the cost of its backward, and the part of that which is recomputation.
struct BackwardCosts {
  std::vector<double> whole, recomputed;
};

/// Given the cost of each node's forward.
BackwardCosts backward_costs(const GraphData& graph, const MemoryModel& memory,
                             std::span<const double> forward);

/// Cuts the graph into `stages` stretches at the borders of `eligible` blocks, such that the
/// costliest is within 2% of the least possible, and then the least data crosses. Returns the
/// outermost blocks that lie in one stage each. Throws if there are too few blocks.
std::vector<std::pair<const Scope*, int>> choose_stages(const GraphData& graph,
                                                        const ConfigSet& eligible,
                                                        std::span<const double> costs, int stages);

}  // namespace blockgraph::detail
