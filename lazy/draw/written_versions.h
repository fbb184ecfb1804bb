#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The graph with arrows for writes through views, which would else be dead ends in a picture. A
/// value that is read after such a write becomes an input of the writer too, and the reader gets a
/// new output of the writer in its place. The nodes keep their ids; the result is only to be drawn.
GraphData with_written_versions(GraphData graph);

}  // namespace blockgraph::detail
