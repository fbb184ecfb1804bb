#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>
#include <c10/util/FunctionRef.h>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Returns the generator that a random node draws from: its argument, or else its device's default.
at::Generator generator_of(const NodeData& node, at::Device device);
at::Generator generator_of(const GraphData& graph, const NodeData& node);

/// `clone_of`, `state_of` and `set_state` take the generator's lock, which its own methods do not.
at::Generator clone_of(at::Generator generator);
at::Tensor state_of(at::Generator generator);
void set_state(at::Generator generator, const at::Tensor& state);

/// Calls `change` on a CPU generator's engine, under its lock.
void change_engine(at::Generator generator, c10::function_ref<void(at::mt19937&)> change);

/// On destruction, puts a generator back in the state that it had on construction.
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

/// Takes one number from a generator of the CPU.
uint64_t draw_number(at::Generator generator);

}  // namespace blockgraph::detail
