#include "blockgraph/lazy/pipeline/loss_count.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {

at::Tensor count_ahead(const GraphData& graph, ValueId count, std::span<const at::Tensor> inputs) {
  const at::NoGradGuard no_grad;
  const std::vector<NodeId> nodes = slice(graph, {&count, 1});
  std::unordered_map<ValueId, at::Tensor> values;
  const auto add_source = [&](ValueId id) {
    const ValueData& value = graph[id];
    if (value.producer) return true;
    const auto input = std::ranges::find(graph.inputs, id);
    const at::Tensor tensor =
        input != graph.inputs.end() ? inputs[input - graph.inputs.begin()] : value.source.get();
    const bool is_written = !graph.writers[value.storage].empty();
    if (!tensor.defined() || is_lazy(tensor) || value.role == Role::kParameter ||
        (tensor.requires_grad() && value.role != Role::kInput) ||
        (is_written && !value.source.temporary))
      return false;
    values[id] = on_device(is_written ? copy_with_storage(tensor) : tensor, value.type.device);
    return true;
  };
  for (const NodeId id : nodes) {
    const NodeData& node = graph[id];
    if (node.kind != NodeData::Kind::kOp || node.random || !node.is_aten() ||
        !std::ranges::all_of(node.inputs, add_source))
      return {};
  }
  if (!add_source(count)) return {};
  try {
    for (const NodeId id : nodes) {
      Stack stack;
      for (const Argument& argument : graph[id].arguments) {
        stack.push_back(argument_value(argument, [&, next = argument.values.begin()]() mutable {
          const ValueId value = *next++;
          return value == kNoValue ? at::Tensor() : values.at(value);
        }));
      }
      graph[id].op->callBoxed(stack);
      auto output = graph[id].outputs.begin();
      for_each_tensor(stack, [&](const at::Tensor& result) {
        if (output != graph[id].outputs.end()) values[*output++] = result;
      });
    }
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    return {};  // An op has the sizes of another micro-batch among its arguments.
  }
  return values[count];
}

bool counts_values(const GraphData& graph, ValueId count) {
  const auto is_input = [&](ValueId id) { return graph[id].role == Role::kInput; };
  return std::ranges::any_of(slice(graph, {&count, 1}), [&](NodeId id) {
    return !graph[id].has(Fact::kTakesOptions) && std::ranges::any_of(graph[id].inputs, is_input);
  });
}

double count_correction(double assumed, double actual) {
  if (std::abs(assumed - actual) <= 1e-6 * std::abs(actual)) return 1;
  return actual != 0 ? assumed / actual : 0;
}

bool runs_users_backward(const at::Tensor& loss) {
  std::unordered_set<const torch::autograd::Node*> seen;
  for (std::vector pending{history_of(loss).get()}; !pending.empty();) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    // The hooks of leaves run once, after the step.
    if (node == nullptr || !seen.insert(node).second ||
        dynamic_cast<torch::autograd::AccumulateGrad*>(node) != nullptr)
      continue;
    if (!node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
        (is_custom_function(*node) && node->name().find("blockgraph::") == std::string::npos))
      return true;
    for (const torch::autograd::Edge& edge : node->next_edges())
      pending.push_back(edge.function.get());
  }
  return false;
}

bool runs_users_backward(const GraphData& graph) {
  return std::ranges::count(graph.nodes, NodeData::Kind::kFunction, &NodeData::kind) > 0 ||
         std::ranges::any_of(graph.values, [](const ValueData& value) {
           return value.producer && !value.hooks.empty();
         });
}

}  // namespace blockgraph::detail
