#pragma once

#include "blockgraph/blocks/trace/trace_family.h"

namespace blockgraph::detail {

/// Returns the graph of the family's largest trace, with an origin that runs forward again when the
/// graph is to be frozen. The origin keeps neither the model alive, nor a function that captures.
Graph with_origin(const Block& root, const TraceFamily& family);

}  // namespace blockgraph::detail
