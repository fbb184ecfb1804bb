#include "blockgraph/lazy/run/custom_function.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/replay.h"
#include "blockgraph/scope/placement/call_stack.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The traced backward of a custom Function. Autograd's node owns it, so it may outlive the trace.
struct Backward {
  std::shared_ptr<const GraphData> graph;
  std::string name;
  size_t inputs = 0;
};

const Backward& backward_in(const AutogradContext& context) {
  return *static_cast<const Backward*>(
      context.saved_data.at("backward").toTensor().const_data_ptr());
}

struct Application {
  const NodeData& node;
  variable_list results, saved;
};

/// Stands in for the user's custom Function when a graph runs. The ops of its forward have already
/// run, without grad, so this one only saves tensors and gives the results a backward.
struct TracedFunction : torch::autograd::Function<TracedFunction> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const Application* application) {
    const auto backward = std::make_shared<Backward>(application->node.backward,
                                                     application->node.name(), inputs.size());
    // The pointer is wrapped in a tensor, since a node that holds a capsule cannot list its saved
    // tensors, which checkpointing needs.
    context->saved_data["backward"] =
        at::from_blob(backward.get(), {1}, [backward](void*) {}, at::kByte);
    variable_list dirty;
    for (const at::Tensor& result : application->results) {
      const auto same = [&](const at::Tensor& input) { return input.is_same(result); };
      if (std::ranges::any_of(inputs, same)) dirty.push_back(result);
    }
    context->mark_dirty(dirty);
    context->save_for_backward(application->saved);
    return application->results;
  }

  static variable_list backward(AutogradContext* context, variable_list given) {
    const Backward& backward = backward_in(*context);
    if (!backward.graph) {
      fail(
          "graph: {} is applied inside the backward of a backward, and no deeper gradient was "
          "traced. Call net(...) for this step.",
          backward.name);
    }
    const GraphData& graph = *backward.graph;
    // Gradients come with any strides, and the backward was traced with one layout.
    for (size_t i = 0; i < given.size(); ++i) {
      if (!has_layout(given[i], graph[graph.inputs[i]].type)) given[i] = given[i].contiguous();
    }
    for (at::Tensor& saved : context->get_saved_variables()) given.push_back(std::move(saved));
    variable_list gradients = Replay(graph)(given);
    gradients.resize(backward.inputs + 1);  // None for `application`.
    return gradients;
  }
};

using ReplayedNode = torch::autograd::CppNode<TracedFunction>;

}  // namespace

void attach_backward(const GraphData& graph, const NodeData& node, torch::jit::Stack& stack) {
  const variable_list inputs = stack[0].toTensorVector();
  Application application{node, stack[1].toTensorVector(), stack[2].toTensorVector()};
  // A tensor that the Function kept without save_for_backward may change before backward, which
  // then sees the new values. `variable_data` gives it a version of its own, so autograd allows
  // that.
  for (size_t i = 0; node.backward && i < application.saved.size(); ++i) {
    if (node.saved_for_backward[i]) continue;
    const GraphData& backward = *node.backward;
    const ValueId there = backward.inputs[backward.inputs.size() - application.saved.size() + i];
    at::Tensor& saved = application.saved[i];
    if (!saved.requires_grad() && (graph.is_written_state(node.arguments[2].values[i]) ||
                                   !backward.writers[backward[there].storage].empty()))
      saved = saved.variable_data();
  }
  stack = {TracedFunction::apply(at::TensorList(inputs), &application)};
}

bool is_replayed_function(const torch::autograd::Node& node) {
  return typeid(node) == typeid(ReplayedNode);
}

// The layout of CppNode<T> does not depend on T.
[[gnu::no_sanitize("vptr")]] const AutogradContext& context_of(const torch::autograd::Node& node) {
  return static_cast<const ReplayedNode&>(node).ctx_;
}

std::string function_class(const torch::autograd::Node& node) {
  if (is_replayed_function(node)) return backward_in(context_of(node)).name;
  const std::string name = node.name();  // "torch::autograd::CppNode<GradReverse>"
  const size_t open = name.find('<');
  return plain_name(name.substr(open + 1, name.rfind('>') - open - 1));
}

}  // namespace blockgraph::detail
