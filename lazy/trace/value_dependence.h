#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Marks the dimensions of the node's results whose sizes depend on values: those that it finds
/// itself if it `chooses_sizes`, and those that it takes over from its inputs. Sizes are plain
/// integers in C++, so they are followed by their values. The marks are for people to read, and no
/// result depends on them.
void mark_value_dependent_sizes(GraphData& graph, const NodeData& node, bool chooses_sizes);

}  // namespace blockgraph::detail
