#pragma once

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

namespace detail {
class Runner;
}

/// A frozen graph, such as an extracted block, that runs from its inputs to its outputs without the
/// user's forward. It uses autograd and the model's live tensors. It follows no later change to a
/// member or to the train mode, and assigns to no member.
class BLOCKGRAPH_API Program {
 public:
  /// Runs forward lazily once or twice, with the model to itself, and throws unless every call is
  /// seen to give the graph that was traced.
  explicit Program(const Graph& graph);
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& inputs) const;

 private:
  std::shared_ptr<const detail::Runner> runner_;
};

}  // namespace blockgraph
