#include "blockgraph/lazy/graph/queries.h"

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/graph/compact.h"
#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::GraphAccess;
using detail::GraphData;

std::vector<NodeId> ids_in(const GraphData& graph, std::string_view block,
                           std::optional<int> call) {
  std::vector<NodeId> nodes;
  size_t covered = 0;
  for (const detail::BlockCall& each : detail::block_calls(graph)) {
    if (each.scope->path() != block ||
        each.scope->call_number() != call.value_or(each.scope->call_number()))
      continue;
    for (size_t n = std::max(covered, each.begin); n < each.end; ++n) nodes.push_back(NodeId(n));
    covered = std::max(covered, each.end);
  }
  return nodes;
}

/// What crosses the border of some nodes of a graph.
class Borders {
 public:
  explicit Borders(const GraphData& graph) : graph_(graph), reads_(graph.values.size()) {
    for (const detail::NodeData& node : graph.nodes) {
      for (const ValueId input : node.inputs) ++reads_[detail::index(input)];
    }
    for (const ValueId output : graph.outputs) ++reads_[detail::index(output)];
  }

  std::vector<ValueId> outputs(std::span<const NodeId> nodes) const {
    std::unordered_map<ValueId, int> inside;
    for (const NodeId node : nodes) {
      for (const ValueId input : graph_[node].inputs) ++inside[input];
    }
    std::vector<ValueId> values;
    for (const NodeId node : nodes) {
      for (const ValueId value : graph_[node].outputs) {
        if (reads_[detail::index(value)] > inside[value]) values.push_back(value);
      }
    }
    return values;
  }

  Graph cut_out(std::span<const NodeId> nodes) const {
    std::vector<ValueId> inputs;
    std::unordered_set<ValueId> seen;
    for (const NodeId node : nodes) {
      for (const ValueId input : graph_[node].inputs) {
        const bool passed = graph_[input].producer || graph_[input].role == Role::kInput;
        if (seen.insert(input).second && passed) inputs.push_back(input);
      }
      seen.insert(graph_[node].outputs.begin(), graph_[node].outputs.end());
    }
    return GraphAccess::make(detail::compact(graph_, nodes, inputs, outputs(nodes)).graph);
  }

 private:
  const GraphData& graph_;
  std::vector<int> reads_;
};

}  // namespace

Needs needs_of(const Graph& graph, const std::vector<ValueId>& outputs) {
  const GraphData& data = GraphAccess::data(graph);
  Needs needs;
  std::unordered_set<ValueId> seen;
  const auto note = [&](ValueId id) {
    if (data[id].producer || !seen.insert(id).second) return;
    const std::array lists{&needs.inputs, &needs.parameters, &needs.buffers, &needs.constants};
    lists.at(static_cast<size_t>(data[id].role))->push_back(id);
  };
  for (const NodeId node : toposort(graph, {}, outputs)) {
    for (const ValueId input : data[node].inputs) note(input);
    if (std::ranges::any_of(data[node].writes,
                            [&](ValueId id) { return !data.base_of(id).producer; }))
      needs.updates.push_back(node);
  }
  for (const ValueId output : outputs) note(output);
  return needs;
}

std::vector<Node> nodes_in(const Graph& graph, std::string_view block) {
  std::vector<Node> nodes;
  for (const NodeId id : ids_in(GraphAccess::data(graph), block, std::nullopt))
    nodes.push_back(graph.node(id));
  return nodes;
}

std::vector<Node> nodes_of(const Graph& graph, std::string_view op) {
  std::vector<Node> nodes;
  std::ranges::copy_if(graph.nodes(), std::back_inserter(nodes),
                       [&](const Node& node) { return node.op_name() == op; });
  return nodes;
}

std::vector<Value> values_of(const Graph& graph, Role role) {
  std::vector<Value> values;
  std::ranges::copy_if(graph.values(), std::back_inserter(values),
                       [&](const Value& value) { return value.role() == role; });
  return values;
}

std::vector<Value> outputs_of(const Graph& graph, std::string_view block) {
  const GraphData& data = GraphAccess::data(graph);
  detail::check_guessed_border(data, block, "outputs_of");
  const std::vector<NodeId> nodes = ids_in(data, block, std::nullopt);
  if (nodes.empty())
    detail::fail(
        "outputs_of: no op ran in a block \"{}\". Take one that forward calls for these arguments.",
        block);
  std::vector<Value> values;
  for (const ValueId id : Borders(data).outputs(nodes)) values.push_back(graph.value(id));
  return values;
}

std::map<std::string, int64_t> count_by_op(const Graph& graph) {
  std::map<std::string, int64_t> counts;
  for (const Node& node : graph.nodes()) ++counts[node.op_name()];
  return counts;
}

std::map<std::string, int64_t> count_by_block(const Graph& graph) {
  std::map<std::string, int64_t> counts;
  for (const Node& node : graph.nodes()) ++counts[node.block_path()];
  return counts;
}

void walk(const Graph& graph, const std::function<void(const Graph&, const Node&)>& visit,
          bool into_subgraphs) {
  std::vector<std::pair<Graph, size_t>> open{{graph, 0}};
  while (!open.empty()) {
    auto& [current, next] = open.back();
    if (next == current.nodes().size()) {
      open.pop_back();
      continue;
    }
    const Node node = current.nodes()[next++];
    visit(current, node);
    if (auto inner = into_subgraphs ? node.subgraph() : std::nullopt) open.emplace_back(*inner, 0);
  }
}

Graph extract(const Graph& graph, std::string_view block, int call_number) {
  const GraphData& data = GraphAccess::data(graph);
  detail::check_guessed_border(data, block, "extract");
  const std::vector<NodeId> nodes = ids_in(data, block, call_number);
  if (nodes.empty())
    detail::fail("extract: no op ran in call {} of a block \"{}\". The summary lists the blocks.",
                 call_number, block);
  return Borders(data).cut_out(nodes);
}

std::vector<std::pair<std::string, Graph>> checkpoint_graphs(const Graph& graph) {
  const GraphData& data = GraphAccess::data(graph);
  const std::vector<NodeId> nodes = detail::all_nodes(data);
  const Borders borders(data);
  std::vector<std::pair<std::string, Graph>> graphs;
  for (const detail::BlockCall& region : detail::checkpoint_regions(data, nodes)) {
    graphs.emplace_back(region.scope->path(), borders.cut_out(std::span(nodes).subspan(
                                                  region.begin, region.end - region.begin)));
  }
  return graphs;
}

}  // namespace blockgraph
