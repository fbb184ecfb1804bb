#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace torch::autograd {
struct AutogradContext;
}

namespace blockgraph::detail {

/// Runs a node of kind kFunction. `stack` holds the lists of its inputs, results and saved tensors,
/// and is left with the results, whose grad_fn now runs the traced backward.
void attach_backward(const GraphData& graph, const NodeData& node, torch::jit::Stack& stack);

/// Whether `attach_backward` made the node.
bool is_replayed_function(const torch::autograd::Node& node);
/// Returns the context that the backward node of any custom Function holds.
const torch::autograd::AutogradContext& context_of(const torch::autograd::Node& node);
/// Returns the class name of the custom Function behind a backward node, such as "GradReverse". For
/// a node from `attach_backward`, that is the Function which was traced.
std::string function_class(const torch::autograd::Node& node);

}  // namespace blockgraph::detail
