#pragma once

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

namespace detail {
class Runner;
}

/// Runs a graph by itself, such as an extracted block, from its inputs to its outputs. It uses
/// autograd and the model's live tensors. Unlike a trace, it does not notice a changed member or
/// train mode.
class BLOCKGRAPH_API Program {
 public:
  explicit Program(const Graph& graph);
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs) const;

 private:
  std::shared_ptr<const detail::Runner> runner_;
};

}  // namespace blockgraph
