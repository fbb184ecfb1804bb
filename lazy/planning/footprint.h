#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The memory that autograd keeps for one node's backward, and the memory which that backward
/// needs.
struct Footprint {
  /// The node's inputs and outputs whose memory autograd saves.
  ValueIds saved;
  /// The size of the saved tensors that are neither inputs nor outputs, such as a dropout's mask.
  int64_t inner_bytes = 0;
  /// The size of what backward needs for a moment, such as a gradient between the op's own steps.
  int64_t scratch_bytes = 0;
  /// Whether autograd regards a result as a view, even if only of a temporary inside the op.
  bool gives_views = false;
};

/// Returns each node's footprint, found by running the node on lazy tensors and looking at what it
/// leaves in autograd's graph.
std::vector<Footprint> footprints_of(const GraphData& graph);

}  // namespace blockgraph::detail
