#include <unordered_set>

#include "blockgraph/lazy/graph/slice.h"

namespace blockgraph {
namespace detail {

std::vector<NodeId> slice_between(const GraphData& graph, std::span<const ValueId> inputs,
                                  std::span<const ValueId> outputs) {
  const std::unordered_set<ValueId> given(inputs.begin(), inputs.end());
  const std::unordered_set<ValueId> results(graph.outputs.begin(), graph.outputs.end());
  std::unordered_map<uint32_t, NodeId> given_at;
  for (const ValueId input : inputs) {
    if (const auto producer = graph[input].producer) {
      NodeId& latest = given_at[graph[input].storage];
      latest = std::max(latest, *producer);
    }
  }
  std::vector<ValueId> at_end;
  std::vector<NodeId> producers;
  for (const ValueId output : outputs) {
    if (results.contains(output)) {
      at_end.push_back(output);
    } else if (graph[output].producer && !given.contains(output)) {
      producers.push_back(*graph[output].producer);
    }
  }
  return slice(graph, at_end, producers,
               {.given = [&](ValueId value) { return given.contains(value); },
                .first_writer =
                    [&](uint32_t storage) {
                      const auto latest = given_at.find(storage);
                      return latest == given_at.end() ? 0 : index(latest->second) + 1;
                    }});
}

std::vector<NodeId> sort_nodes(const GraphData& graph, const std::vector<NodeId>& nodes,
                               std::span<const Ordering> extra) {
  constexpr size_t kAbsent = std::numeric_limits<size_t>::max();
  std::vector<size_t> positions(graph.nodes.size(), kAbsent);
  for (size_t p = 0; p < nodes.size(); ++p) positions[index(nodes[p])] = p;
  std::vector<c10::SmallVector<NodeId, 4>> needs(nodes.size());
  const auto require = [&](std::optional<NodeId> before, NodeId after) {
    if (before && positions[index(*before)] != kAbsent && positions[index(after)] != kAbsent)
      needs[positions[index(after)]].push_back(*before);
  };
  struct Uses {
    std::optional<NodeId> write;
    std::vector<NodeId> reads;
  };
  std::unordered_map<uint32_t, Uses> uses;
  for (const NodeId id : nodes) {
    for (const ValueId value : graph[id].writes) uses[graph[value].storage];
  }
  std::optional<NodeId> last_draw;
  for (const NodeId id : nodes) {
    const NodeData& node = graph[id];
    for (const ValueId input : node.inputs) {
      require(graph[input].producer, id);
      const auto use = uses.find(graph[input].storage);
      if (use == uses.end()) continue;
      require(use->second.write, id);
      use->second.reads.push_back(id);
    }
    for (const ValueId value : node.writes) {
      Uses& use = uses[graph[value].storage];
      for (const NodeId read : std::exchange(use.reads, {})) {
        if (read != id) require(read, id);
      }
      use.write = id;
    }
    if (node.random) require(std::exchange(last_draw, id), id);
  }
  for (const auto& [before, after] : extra) require(before, after);

  bool sorted = true;
  const auto position = [&](NodeId id) { return positions[index(id)]; };
  for (size_t p = 0; p < nodes.size(); ++p) {
    std::ranges::sort(needs[p], {}, position);
    sorted &= needs[p].empty() || position(needs[p].back()) < p;
  }
  if (sorted) return nodes;
  return toposort(
      nodes, [&](NodeId id) -> auto& { return needs[position(id)]; },
      [&](NodeId id) { return graph.describe(id); });
}

}  // namespace detail

using detail::GraphAccess;

std::vector<NodeId> toposort(const Graph& graph, const std::vector<ValueId>& inputs,
                             const std::vector<ValueId>& outputs,
                             const std::vector<Ordering>& extra) {
  // Looking a value up throws if its id is out of range.
  for (const ValueId id : inputs) graph.value(id);
  for (const ValueId id : outputs) graph.value(id);
  for (const auto& [before, after] : extra) graph.node(std::max(before, after));
  const detail::GraphData& data = GraphAccess::data(graph);
  const std::vector<NodeId> nodes = detail::slice_between(data, inputs, outputs);
  return extra.empty() ? nodes : detail::sort_nodes(data, nodes, extra);
}

bool depends_on(const Graph& graph, const Node& a, const Node& b) {
  const detail::GraphData& data = GraphAccess::data(graph);
  const NodeId later = GraphAccess::own(data, a, "depends_on");
  const NodeId earlier = GraphAccess::own(data, b, "depends_on");
  const auto between = [&](NodeId node) { return node >= earlier; };
  return later > earlier &&
         detail::slice(data, {}, {&later, 1}, {.within = between}).front() == earlier;
}

bool depends_on(const Graph& graph, const Value& a, const Value& b) {
  const detail::GraphData& data = GraphAccess::data(graph);
  const ValueId result = GraphAccess::own(data, a, "depends_on");
  const ValueId needed = GraphAccess::own(data, b, "depends_on");
  return std::ranges::any_of(detail::slice_between(data, {}, {&result, 1}), [&](NodeId node) {
    return std::ranges::count(data[node].inputs, needed) > 0;
  });
}

}  // namespace blockgraph
