#include "blockgraph/lazy/graph/compact.h"

namespace blockgraph::detail {

Compacted compact(const GraphData& graph, std::span<const NodeId> nodes,
                  std::span<const ValueId> inputs, std::span<const ValueId> outputs) {
  Compacted result{{.modes = graph.modes,
                    .root = graph.root,
                    .refusal = graph.refusal,
                    .rewired = graph.rewired,
                    .traced_draws = graph.traced_draws,
                    .origins = graph.origins}};
  GraphData& made = result.graph;
  made.nodes.reserve(nodes.size());
  std::unordered_map<uint32_t, ValueId> bases;
  const auto copy = [&](ValueId old) {
    if (old == kNoValue) return kNoValue;
    const auto [entry, is_new] = result.values.try_emplace(old, ValueId(made.values.size()));
    if (!is_new) return entry->second;
    ValueData& value = made.values.emplace_back(graph[old]);
    const auto [base, first] = bases.try_emplace(value.storage, entry->second);
    value.view_of = first ? std::nullopt : std::optional(base->second);
    value.storage = first ? made.writers.size() : made[base->second].storage;
    if (first) made.writers.emplace_back();
    if (value.role == Role::kOutput) value.role = Role::kActivation;
    value.producer.reset();
    return entry->second;
  };
  for (const ValueId input : inputs) {
    ValueData& value = made[made.inputs.emplace_back(copy(input))];
    if (value.role != Role::kInput)
      value.name = "argument " + std::to_string(made.inputs.size() - 1);
    value.role = Role::kInput;
    value.hooks.clear();
  }
  for (const NodeId id : nodes) {
    NodeData node = graph[id];
    for (Argument& argument : node.arguments) {
      for (ValueId& value : argument.values) value = copy(value);
    }
    for (ValueId& value : node.writes) value = copy(value);
    for (ValueId& value : node.results) value = copy(value);
    node.inputs.clear();
    node.outputs.clear();
    result.nodes[id] = made.append(std::move(node));
  }
  for (const ValueId output : outputs) {
    ValueData& value = made[made.outputs.emplace_back(copy(output))];
    if (value.role == Role::kActivation) value.role = Role::kOutput;
  }
  return result;
}

}  // namespace blockgraph::detail
