#pragma once

#include <nlohmann/json.hpp>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The predicted memory over a training step, as the list of MemoryCurve in page/data.d.ts: first
/// without checkpointing, and then with it if any is set. It is empty if no result needs a
/// gradient.
nlohmann::json page_memory(const GraphData& graph);

}  // namespace blockgraph::detail
