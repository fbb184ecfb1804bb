// The graph in the JSON that Google's Model Explorer opens, with a namespace for each block.

#include "blockgraph/lazy/draw/formats.h"
#include "blockgraph/lazy/draw/json.h"
#include "blockgraph/lazy/draw/picture.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

nlohmann::json key_values(const Facts& facts) {
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [key, value] : facts) list.push_back({{"key", key}, {"value", value}});
  return list;
}

/// Returns Model Explorer's namespace for each group. A slash in a name would begin another level.
std::vector<std::string> namespaces_of(const Picture& picture) {
  std::vector<std::string> names(picture.groups.size());
  for (size_t g = 1; g < names.size(); ++g) {
    const Picture::Group& group = picture.groups[g];
    names[g] = group.parent == 0 ? "" : names[group.parent] + '/';
    for (const char c : group.title) names[g] += c == '/' ? "\\/" : std::string(1, c);
  }
  return names;
}

}  // namespace

std::string explorer_json(const GraphData& graph, const Figures& figures) {
  using nlohmann::json;
  const Picture picture(graph, figures.stages, /*roll=*/false);
  const std::vector<std::string> namespaces = namespaces_of(picture);
  const auto edges_from = [&](std::span<const ValueId> ids) {
    json edges = json::array();
    for (const ValueId id : ids) {
      const std::optional<NodeId> producer = graph[id].producer;
      edges.push_back({{"sourceNodeId", producer ? fmt::format("n{}", index(*producer))
                                                 : fmt::format("v{}", index(id))},
                       {"sourceNodeOutputId", std::to_string(index(id))},
                       {"targetNodeInputId", std::to_string(edges.size())}});
    }
    return edges;
  };
  const auto metadata_of = [&](std::span<const ValueId> ids) {
    json list = json::array();
    for (const ValueId id : ids) {
      const ValueData& value = graph[id];
      Facts facts{{"tensor_shape", fmt::format("{}[{}]", dtype_name(value.type.dtype),
                                               sizes_text(value.type, ","))}};
      if (value.view_of) facts.emplace_back("view of", graph.describe(*value.view_of));
      if (value.producer && figures.is_timed())
        facts.emplace_back("timing", figures.ready[index(*value.producer)].text());
      list.push_back({{"id", std::to_string(index(id))}, {"attrs", key_values(facts)}});
    }
    return list;
  };

  json nodes = json::array();
  const std::vector<int> homes = picture.homes(graph);
  for (uint32_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    if (value.producer || homes[v] == kNone) continue;
    nodes.push_back({{"id", fmt::format("v{}", v)},
                     {"label", tensor_title(graph, value)},
                     {"namespace", namespaces[homes[v]]},
                     {"attrs", key_values({{"role", std::string(role_name(value.role))}})},
                     {"outputsMetadata", metadata_of(std::array{ValueId{v}})}});
  }
  Coloring coloring(figures.color, figures.costs);
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    const Tints tints = coloring.of(figures.costs[n], figures.stage_of(n));
    nodes.push_back({{"id", fmt::format("n{}", n)},
                     {"label", short_op(node.name())},
                     {"namespace", namespaces[picture.group_of_node[n]]},
                     {"attrs", key_values(facts_of(graph, NodeId{n}, figures))},
                     {"style", {{"backgroundColor", tints.box}, {"borderColor", tints.line}}},
                     {"incomingEdges", edges_from(node.inputs)},
                     {"outputsMetadata", metadata_of(node.outputs)}});
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    nodes.push_back({{"id", fmt::format("o{}", i)},
                     {"label", output_title(graph, i)},
                     {"namespace", ""},
                     {"incomingEdges", edges_from(std::array{graph.outputs[i]})}});
  }
  json classes = json::object();
  for (int g = 0; g < std::ssize(namespaces); ++g)
    classes[namespaces[g]]["class"] = picture.kind_text(g);
  const std::string& title = picture.groups[0].title;
  json only = {
      {"id", title}, {"nodes", std::move(nodes)}, {"groupNodeAttributes", std::move(classes)}};
  return json_text({{"label", title}, {"graphs", json::array({std::move(only)})}});
}

}  // namespace blockgraph::detail
