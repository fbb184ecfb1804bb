#include "blockgraph/lazy/draw/written_versions.h"

#include <algorithm>
#include <numeric>

namespace blockgraph::detail {

GraphData with_written_versions(GraphData graph) {
  std::vector<std::optional<NodeId>> last_writer(graph.writers.size());
  std::vector<uint32_t> latest(graph.values.size());
  std::iota(latest.begin(), latest.end(), 0);
  const auto as_written = [&](ValueId id) {
    const ValueId seen{latest[index(id)]};
    const std::optional<NodeId> writer = last_writer[graph[id].storage];
    if (!writer || graph[seen].producer >= writer) return seen;
    NodeData& node = graph.nodes[index(*writer)];
    if (std::ranges::count(node.inputs, seen) == 0) node.inputs.push_back(seen);
    latest[index(id)] = graph.values.size();
    graph.values.push_back({.type = graph[id].type,
                            .producer = writer,
                            .view_of = graph[id].view_of.value_or(id),
                            .storage = graph[id].storage});
    return node.outputs.emplace_back(ValueId{latest[index(id)]});
  };
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    NodeData& node = graph.nodes[n];
    for (ValueId& input : node.inputs) input = as_written(input);
    for (const ValueId written : node.writes) {
      // Statistics that a norm updates on the side would only clutter the picture.
      const uint32_t storage = graph[written].storage;
      const auto is_over = [&](ValueId id) { return graph[id].storage == storage; };
      if (std::ranges::any_of(node.outputs, is_over)) last_writer[storage] = NodeId{n};
    }
  }
  for (ValueId& output : graph.outputs) {
    const ValueId old = std::exchange(output, as_written(output));
    if (output != old && graph[old].role == Role::kOutput) graph[old].role = Role::kActivation;
  }
  // Where layers take turns to write to one cache, the last one then has a result like the others.
  for (uint32_t v = 0; v < latest.size(); ++v) {
    if (latest[v] != v && !graph.values[v].producer) as_written(ValueId{v});
  }
  return graph;
}

}  // namespace blockgraph::detail
