#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Whether running either graph does the same: they have the same ops with the same constants, in
/// the same blocks, on the same tensors of the model and on equal literals. It errs towards no.
bool is_same_graph(const GraphData& a, const GraphData& b);

}  // namespace blockgraph::detail
