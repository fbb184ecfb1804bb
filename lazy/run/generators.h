#pragma once

#include <ATen/core/Generator.h>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// The generator that a random node draws from.
at::Generator generator_of(const GraphData& graph, const NodeData& node);

at::Tensor state_of(at::Generator generator);
void set_state(at::Generator generator, const at::Tensor& state);

/// Puts a generator back as it was.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(at::Generator generator)
      : generator_(std::move(generator)), state_(state_of(generator_)) {}
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;
  ~GeneratorGuard();

 private:
  at::Generator generator_;
  at::Tensor state_;
};

}  // namespace blockgraph::detail
