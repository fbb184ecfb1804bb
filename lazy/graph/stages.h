#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Each node's stage under the present config. It is that of the nearest scope that sets one, else
/// the highest among the nodes that feed it, and a node that no input feeds goes where it is first
/// used. Empty if no scope sets a stage.
std::vector<int> stages_of(const GraphData& graph);

}  // namespace blockgraph::detail
