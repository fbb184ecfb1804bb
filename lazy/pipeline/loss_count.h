#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

// A step's loss is a sum over a count, and backward has eager's scale only if the whole batch's
// count is known before the first micro-batch's backward. Most counts follow from the targets.
namespace blockgraph::detail {

/// Runs only the ops behind `count` on these inputs, whose sizes may differ from the graph's.
/// Returns an undefined tensor if that takes a parameter, a draw or anything that forward changes.
at::Tensor count_ahead(const GraphData& graph, ValueId count, std::span<const at::Tensor> inputs);

/// Whether the ops behind `count` read the values of any input.
bool counts_values(const GraphData& graph, ValueId count);

/// Returns what gradients still have to be multiplied by, after a backward that divided by
/// `assumed` where the count is `actual`. A difference that rounding explains is none.
double count_correction(double assumed, double actual);

/// Whether the backward of `loss` runs the user's code, in a hook or a custom Function. Unlike
/// libtorch's own formulas, that may depend on the scale of the gradient.
bool runs_users_backward(const at::Tensor& loss);
bool runs_users_backward(const GraphData& graph);

}  // namespace blockgraph::detail
