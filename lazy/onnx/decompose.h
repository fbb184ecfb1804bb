#pragma once

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {

/// Returns the graph with each op that has no rule replaced by the ops of which libtorch composes
/// it, if all of those can be exported. They get its block and line. Values keep their ids.
Graph decompose(const Graph& graph, const UserRules& rules);

}  // namespace blockgraph::detail::lowering
