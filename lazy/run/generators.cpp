#include "blockgraph/lazy/run/generators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <mutex>

#include "blockgraph/lazy/graph/devices.h"

namespace blockgraph::detail {

at::Generator generator_of(const NodeData& node, at::Device device) {
  for (const Argument& argument : node.arguments) {
    if (argument.constant.isGenerator()) return argument.constant.toGenerator();
  }
  return at::globalContext().defaultGenerator(is_absent(device) ? at::kCPU : device);
}

at::Generator generator_of(const GraphData& graph, const NodeData& node) {
  const ValueIds& values = node.outputs.empty() ? node.inputs : node.outputs;
  return generator_of(node, values.empty() ? at::kCPU : graph[values[0]].type.device);
}

at::Generator clone_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

at::Tensor state_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

void change_engine(at::Generator generator, c10::function_ref<void(at::mt19937&)> change) {
  const std::scoped_lock lock(generator.mutex());
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  change(engine);
  impl->set_engine(engine);
}

GeneratorGuard::~GeneratorGuard() { set_state(generator_, state_); }

uint64_t draw_number(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

}  // namespace blockgraph::detail
