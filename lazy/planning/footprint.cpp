#include "blockgraph/lazy/planning/footprint.h"

#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_set>

#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Runs every op lazily, so that autograd builds its nodes and no kernel computes anything.
struct LazyKernels : OpSink {
  void on_op(const c10::OperatorHandle& op, Stack& stack) override { run_lazily(op, stack); }
};

/// Returns the size of the largest gradient that passes between two of the autograd nodes that one
/// op has `made`. Only nodes that save a tensor count, since the others may be mere views.
int64_t largest_inner_gradient(std::span<const AutogradNode> made) {
  std::unordered_set<const void*> computing;
  for (const AutogradNode& node : made) {
    if (made.size() > 1 && !saved_tensors({&node, 1}, {}, {}).empty()) computing.insert(node.get());
  }
  int64_t largest = 0;
  for (const AutogradNode& node : made) {
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      if (!computing.contains(node.get()) || !computing.contains(edge.function.get())) continue;
      const auto& gradient = edge.function->input_metadata(edge.input_nr);
      const int64_t count =
          c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(gradient.shape_as_dim_vector()));
      largest = std::max<int64_t>(largest, count * gradient.dtype().itemsize());
    }
  }
  return largest;
}

/// Returns for each storage whether an op with a gradient writes to it through a view. Such a write
/// gives a history to all values over the storage, although their types do not show it.
std::vector<bool> written_with_history(const GraphData& graph) {
  std::vector<bool> trained(graph.writers.size());
  for (const NodeData& node : graph.nodes) {
    for (const ValueId output : node.outputs) {
      if (!node.writes.empty() && graph[output].view_of && graph[output].type.requires_grad)
        trained[graph[output].storage] = true;
    }
  }
  return trained;
}

/// Runs one node on lazy tensors and notes what autograd saves for it. `trained` comes from
/// `written_with_history`.
Footprint observe_footprint(const GraphData& graph, NodeId id, const std::vector<bool>& trained) {
  const NodeData& node = graph[id];
  const Plan plan(graph, {&id, 1}, {});
  std::vector<at::Tensor> sources;
  for (const ValueId source : plan.sources()) {
    const TensorType& type = graph[source].type;
    const bool requires_grad =
        type.requires_grad || (trained[graph[source].storage] && can_require_grad(type));
    sources.push_back(with_grad_like(make_lazy(type.sizes, type.strides, type.dtype, type.device),
                                     {requires_grad, /*leaf=*/false}));
  }
  Footprint footprint;
  plan.run(std::move(sources), [&](NodeId, std::span<const at::Tensor> inputs, RunNode run) {
    const AutogradMark mark;
    const std::span<const at::Tensor> outputs = run();
    const std::vector<AutogradNode> made = mark.nodes_since(inputs, outputs);
    std::unordered_set<const at::StorageImpl*> counted;
    for (const auto& [variable, tensor, operand] :
         saved_tensors(made, inputs, outputs, /*with_scalars=*/true)) {
      if (!counted.insert(tensor.storage().unsafeGetStorageImpl()).second) continue;
      if (operand) {
        footprint.saved.push_back(node.operand(*operand));
      } else if (tensor.numel() > 1) {
        footprint.inner_bytes += tensor.storage().nbytes();
      }
    }
    footprint.scratch_bytes = largest_inner_gradient(made);
    footprint.gives_views = std::ranges::any_of(outputs, &at::Tensor::is_view);
  });
  // Unless the channels come last, oneDNN copies the input and the output to a layout of its own.
  const TensorType& input = graph[node.inputs[0]].type;
  const bool convolves = node.has(Fact::kConvolution) || node.has(Fact::kTransposedConvolution) ||
                         node.is("convolution");
  if (convolves && input.device.is_cpu() && input.strides.back() == 1)
    footprint.scratch_bytes += bytes_of(input) + bytes_of(graph[node.outputs[0]].type);
  return footprint;
}

/// Returns a text that is equal for two nodes if they have the same footprint, apart from which
/// values their operands are.
std::string signature_of(const GraphData& graph, const NodeData& node,
                         const std::vector<bool>& trained) {
  std::string text = fmt::format("{} {} {} {}", std::hash<c10::OperatorHandle>()(*node.op),
                                 static_cast<int>(node.modes.autocast[0]),
                                 static_cast<int>(node.modes.autocast[1]),
                                 fmt::join(changed_attributes(node), " "));
  for (const Argument& argument : node.arguments) {
    text += '|';
    for (const ValueId id : argument.values) {
      if (id == kNoValue) continue;
      const TensorType& type = graph[id].type;
      fmt::format_to(std::back_inserter(text), "{} {} {} {} {} {} {};", fmt::join(type.sizes, ","),
                     fmt::join(type.strides, ","), static_cast<int>(type.dtype),
                     static_cast<int>(type.device.type()), type.requires_grad,
                     bool{trained[graph[id].storage]},
                     std::ranges::find(node.inputs, id) - node.inputs.begin());
    }
  }
  return text;
}

/// Turns the footprint of the node `from` into that of `to`, which has the same signature.
Footprint transferred(Footprint footprint, const NodeData& from, const NodeData& to) {
  for (ValueId& saved : footprint.saved) {
    size_t position = 0;
    while (from.operand(position) != saved) ++position;
    saved = to.operand(position);
  }
  return footprint;
}

}  // namespace

std::vector<Footprint> footprints_of(const GraphData& graph) {
  std::vector<Footprint> footprints(graph.nodes.size());
  const std::vector<bool> trained = written_with_history(graph);
  std::unordered_map<std::string, uint32_t> observed;
  LazyKernels kernels;
  const ModesGuard modes(graph.modes);
  const Interception interception(kernels);
  const auto has_gradient = [&](ValueId id) { return graph[id].type.requires_grad; };
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (!node.modes.grad || std::ranges::none_of(node.outputs, has_gradient)) continue;
    if (node.kind == NodeData::Kind::kFunction) {
      footprints[n].saved = node.arguments[2].values;
    } else if (!only_makes_views(graph, node)) {
      try {
        // Layers and the steps of a loop repeat a few signatures, so each is observed once. A node
        // with a long list of operands is unlikely to repeat, and gets a key of its own.
        constexpr size_t kMostOperands = 64;
        const std::string signature = node.inputs.size() <= kMostOperands
                                          ? signature_of(graph, node, trained)
                                          : std::to_string(n);
        const auto known = observed.find(signature);
        footprints[n] = known != observed.end() ? transferred(footprints[known->second],
                                                              graph.nodes[known->second], node)
                                                : observe_footprint(graph, NodeId{n}, trained);
        observed.try_emplace(signature, n);
      } catch (const std::exception& error) {
        // Measuring fails for an op on a sparse tensor, and for one whose sizes depend on values.
        log(node.reads_values ? LogLevel::kPhases : LogLevel::kWarnings,
            "the predicted memory assumes that {} saves its inputs, since it cannot run without "
            "data: {}",
            graph.describe(NodeId{n}), message_of(error));
        footprints[n].saved = node.inputs;
      }
    }
  }
  return footprints;
}

}  // namespace blockgraph::detail
