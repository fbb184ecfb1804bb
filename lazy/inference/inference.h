#pragma once

#include "blockgraph/lazy/inference/engine.h"
#include "blockgraph/lazy/program/runner.h"

namespace blockgraph::detail {

/// A graph after the folding passes, which runs on an engine. Several threads may call it at once.
class Inference {
 public:
  explicit Inference(const Graph& traced);

  const Graph& graph() const { return runner_.graph(); }
  std::vector<at::Tensor> operator()(std::span<const at::Tensor> inputs) const;

 private:
  Runner runner_;
  mutable Engine engine_;
};

}  // namespace blockgraph::detail
