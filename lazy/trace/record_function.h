#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Traces a function that belongs to no model, on lazy tensors of these types. Its nodes have no
/// sites, and the graph keeps the tensors that it captures. Errors are worded for
/// `GraphEditor::add`.
GraphData record_function(std::span<const TensorType> types, const Modes& modes,
                          const TensorFunction& compute);

}  // namespace blockgraph::detail
