#pragma once

#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {

/// One call of a block, with the activations that crossed its border.
struct CallValues {
  BlockCall call;
  /// The inputs are in the order of their first reads, and as they were then. The outputs are as
  /// they were when the call ended. The root's are the graph's.
  std::vector<at::Tensor> inputs, outputs;
};

/// Runs `graph`, with the model and the generators left as they are. Returns its calls, each before
/// those inside it.
std::vector<CallValues> values_of_calls(const Graph& graph, std::span<const at::Tensor> inputs);

}  // namespace blockgraph::detail
