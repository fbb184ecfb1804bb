#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Runs a node of kind kFunction: replaces its three lists on `stack` with its results, whose
/// grad_fn now runs the traced backward.
void attach_backward(const NodeData& node, torch::jit::Stack& stack);

}  // namespace blockgraph::detail
