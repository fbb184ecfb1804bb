#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// What autograd keeps and needs for one node.
struct Footprint {
  /// The inputs and outputs whose memory it saves.
  ValueIds saved;
  /// The size of the saved tensors that are neither inputs nor outputs, such as a dropout's mask.
  int64_t inner_bytes = 0;
  /// The size of what backward needs for a moment, such as a gradient between the op's own steps.
  int64_t scratch_bytes = 0;
  /// Whether autograd takes a result for a view, be it of a tensor that only the op knows.
  bool gives_views = false;
};

/// Runs each node on lazy tensors, and looks at what it leaves in autograd's graph.
std::vector<Footprint> footprints_of(const GraphData& graph);

}  // namespace blockgraph::detail
