#pragma once

#include <torch/csrc/autograd/edge.h>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

class Recorder;

/// Traces the backward of a custom Function. The graph's inputs are a gradient for each defined
/// tensor in `results`, then the values of `outer` that are appended to `captured`. Its outputs are
/// the gradients of the function's valid edges. Null for a Function two backwards deep.
std::shared_ptr<GraphData> trace_backward(Recorder& outer, torch::autograd::Node& function,
                                          std::span<const at::Tensor> results, ValueIds& captured);

}  // namespace blockgraph::detail
