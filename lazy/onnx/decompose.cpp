#include "blockgraph/lazy/onnx/decompose.h"

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/trace/record_function.h"

namespace blockgraph::detail::lowering {
namespace {

/// How many composite ops may lie inside each other. It ends the search among ops that call each
/// other in a circle.
constexpr int kDeepest = 8;

bool needs_decomposing(const GraphData& graph, const NodeData& node, const UserRules& rules) {
  return node.kind == NodeData::Kind::kOp && !(node.outputs.empty() && node.writes.empty()) &&
         find_rule(graph, node) == nullptr && find_rule(rules, node) == nullptr;
}

/// A number that libtorch has wrapped in a tensor takes part in type promotion as a number.
bool is_wrapped_number(const ValueData& value) {
  return value.source.kept.defined() &&
         value.source.kept.unsafeGetTensorImpl()->is_wrapped_number();
}

/// The ops that one node's kernel calls.
struct Parts {
  GraphData graph;
  /// For each input of that graph, the value that the node reads.
  std::vector<ValueId> inputs;
};

Stack stack_for(const NodeData& node, c10::function_ref<at::Tensor(ValueId)> tensor_of) {
  Stack stack;
  for (const Argument& argument : node.arguments) {
    std::vector<at::Tensor> tensors;
    for (const ValueId id : argument.values)
      tensors.push_back(id == kNoValue ? at::Tensor() : tensor_of(id));
    if (argument.kind == Argument::Kind::kOptionalTensorList) {
      c10::List<std::optional<at::Tensor>> list;
      for (const at::Tensor& item : tensors)
        list.push_back(item.defined() ? std::optional(item) : std::nullopt);
      stack.emplace_back(list);
    } else if (argument.kind == Argument::Kind::kTensorList) {
      stack.emplace_back(tensors);
    } else {
      stack.push_back(tensors.empty() ? argument.constant : tensors[0]);
    }
  }
  return stack;
}

std::optional<Parts> record_parts(const GraphData& graph, const NodeData& node) {
  using enum c10::DispatchKey;
  static constexpr std::array kComposites{CompositeImplicitAutograd, CompositeExplicitAutograd,
                                          CompositeExplicitAutogradNonFunctional};
  const auto* key = std::ranges::find_if(
      kComposites, [&](c10::DispatchKey each) { return node.op->hasKernelForDispatchKey(each); });
  if (key == kComposites.end()) return std::nullopt;
  Parts parts;
  std::vector<TensorType> types;
  for (const ValueId id : node.inputs) {
    if (is_wrapped_number(graph[id]) || std::ranges::count(parts.inputs, id) > 0) continue;
    parts.inputs.push_back(id);
    types.push_back(graph[id].type);
    types.back().requires_grad = false;
    if (types.back().strides.size() != types.back().sizes.size()) return std::nullopt;
  }
  const auto run = [&](const std::vector<at::Tensor>& lazy) {
    Stack stack = stack_for(node, [&](ValueId id) {
      if (is_wrapped_number(graph[id])) return graph[id].source.kept;
      return lazy[std::ranges::find(parts.inputs, id) - parts.inputs.begin()];
    });
    node.op->callBoxedForDispatchKey(*key, stack);
    std::vector<at::Tensor> results;
    for_each_tensor(stack, [&](const at::Tensor& result) { results.push_back(result); });
    return results;
  };
  try {
    parts.graph =
        record_function(types, {.grad = false, .default_dtype = node.modes.default_dtype}, run);
  } catch (const Error&) {
    return std::nullopt;  // The kernel computes on data, and so is not made of other ops alone.
  }
  return parts;
}

/// Returns the position of the first of `inputs` that shares memory with `value`, or their number.
size_t shared_input(const GraphData& graph, std::span<const ValueId> inputs, ValueId value) {
  const auto storage = [&](ValueId id) { return graph[id].storage; };
  return std::ranges::find(inputs, storage(value), storage) - inputs.begin();
}

/// Whether the parts give what the node gives, and depend neither on values nor on memory layout.
bool can_stand_for(const Parts& parts, const GraphData& graph, const NodeData& node) {
  const GraphData& made = parts.graph;
  const auto is_alike = [&](ValueId ours, ValueId theirs) {
    const bool is_view = shared_input(graph, parts.inputs, ours) < parts.inputs.size();
    return graph[ours].type.sizes == made[theirs].type.sizes &&
           graph[ours].type.dtype == made[theirs].type.dtype &&
           (!is_view || shared_input(made, made.inputs, theirs) < made.inputs.size());
  };
  return std::ranges::equal(node.outputs, made.outputs, is_alike) &&
         std::ranges::none_of(made.nodes, [](const NodeData& part) {
           return part.can_miss() || part.has(Fact::kReadsOffsets);
         });
}

/// Appends the parts to `graph`, and then nodes that hand their outputs on as those of `node`.
void splice(GraphData& graph, const NodeData& node, Parts parts) {
  std::vector<ValueId> values(parts.graph.values.size(), kNoValue);
  std::unordered_map<uint32_t, uint32_t> storages;
  for (size_t i = 0; i < parts.inputs.size(); ++i) {
    values[index(parts.graph.inputs[i])] = parts.inputs[i];
    storages[parts.graph[parts.graph.inputs[i]].storage] = graph[parts.inputs[i]].storage;
  }
  for (size_t v = 0; v < values.size(); ++v) {
    if (values[v] != kNoValue) continue;
    ValueData value = parts.graph.values[v];
    const auto [storage, is_new] = storages.try_emplace(value.storage, graph.writers.size());
    if (is_new) graph.writers.emplace_back();
    value.storage = storage->second;
    if (value.view_of) {
      const ValueId base = values[index(*value.view_of)];
      value.view_of = graph[base].view_of.value_or(base);
    }
    if (!value.producer)
      value.source = {.kept = value.source.kept, .temporary = true, .literal = true};
    values[v] = ValueId(graph.values.size());
    graph.values.push_back(std::move(value));
  }
  const auto translate = [&](ValueIds& ids) {
    for (ValueId& id : ids) id = id == kNoValue ? id : values[index(id)];
  };
  for (NodeData& part : parts.graph.nodes) {
    for (Argument& argument : part.arguments) translate(argument.values);
    translate(part.results);
    translate(part.writes);
    part.inputs = part.outputs = {};
    part.site = node.site;
    graph.append(std::move(part));
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const ValueId made = values[index(parts.graph.outputs[i])];
    NodeData link = graph[made].storage == graph[node.outputs[i]].storage
                        ? aten_node("alias", "", {made})
                        : aten_node("clone", "", {made}, {c10::IValue()});
    link.results = {node.outputs[i]};
    link.site = node.site;
    graph.append(std::move(link));
  }
}

/// libtorch's C++ views the values of index_put_ without their first axes wherever those have the
/// size 1. The op takes them as well with those axes, and then one graph holds for all sizes.
bool trims_values(const GraphData& graph, size_t position) {
  if (position + 1 == graph.nodes.size() || !graph.nodes[position].is("view")) return false;
  const NodeData& view = graph.nodes[position];
  const NodeData& put = graph.nodes[position + 1];
  if (put.name() != "aten::index_put_" || put.arguments[2].values[0] != view.outputs[0])
    return false;
  const at::IntArrayRef before = graph[view.inputs[0]].type.sizes;
  const at::IntArrayRef after = graph[view.outputs[0]].type.sizes;
  const auto reads_it = [&](const NodeData& node) {
    return std::ranges::count(node.inputs, view.outputs[0]);
  };
  return before.size() > after.size() && before.slice(before.size() - after.size()) == after &&
         graph[view.inputs[0]].type.numel() > 0 && reads_it(put) == 1 &&
         std::ranges::count_if(graph.nodes, reads_it) == 1 &&
         std::ranges::count(graph.outputs, view.outputs[0]) == 0;
}

void undo_trimming(GraphData& graph, size_t position) {
  NodeData& view = graph.nodes[position];
  graph[view.outputs[0]].type = graph[view.inputs[0]].type;
  view.op = KnownOp("alias").handle();
  view.arguments.resize(1);
}

/// Decomposes in place, and returns whether every op now has a rule.
bool decompose_all(GraphData& graph, const UserRules& rules, int depth) {
  bool is_complete = true;
  for (std::vector<NodeId>& writers : graph.writers) writers.clear();
  for (NodeData& node : std::exchange(graph.nodes, {})) {
    if (needs_decomposing(graph, node, rules)) {
      auto parts = depth < kDeepest ? record_parts(graph, node) : std::nullopt;
      if (parts && can_stand_for(*parts, graph, node) &&
          decompose_all(parts->graph, rules, depth + 1)) {
        splice(graph, node, std::move(*parts));
        continue;
      }
      if (depth > 0) return false;
      is_complete = false;
    }
    node.inputs = node.outputs = {};
    graph.append(std::move(node));
  }
  return is_complete;
}

}  // namespace

Graph decompose(const Graph& graph, const UserRules& rules) {
  const GraphData& data = GraphAccess::data(graph);
  const auto is_open = [&](const NodeData& node) { return needs_decomposing(data, node, rules); };
  std::vector<size_t> trims;
  for (size_t n = 0; n < data.nodes.size(); ++n) {
    if (trims_values(data, n)) trims.push_back(n);
  }
  if (trims.empty() && std::ranges::none_of(data.nodes, is_open)) return graph;
  GraphData copy = data;
  for (const size_t position : trims) undo_trimming(copy, position);
  decompose_all(copy, rules, 0);
  return GraphAccess::make(std::move(copy));
}

}  // namespace blockgraph::detail::lowering
