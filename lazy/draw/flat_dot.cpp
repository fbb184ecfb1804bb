// The graph as ops and edges alone. Netron reads an op's type and attributes from a record label in
// the form that torch.fx draws.

#include "blockgraph/lazy/draw/formats.h"
#include "blockgraph/lazy/draw/picture.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Netron knows no escapes there, so what has a meaning in a record gives way to its full-width
/// form.
std::string record_text(std::string_view text) {
  static const std::map<char, std::string_view> kLookalikes{{'|', "｜"},  {'{', "｛"}, {'}', "｝"},
                                                            {'<', "＜"},  {'>', "＞"}, {'"', "＂"},
                                                            {'\\', "＼"}, {'&', "＆"}};
  std::string safe;
  for (const char c : text) {
    if (const auto lookalike = kLookalikes.find(c); lookalike != kLookalikes.end()) {
      safe += lookalike->second;
    } else {
      safe += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return safe;
}

std::string record(std::string_view id, std::string_view type, const Facts& facts,
                   std::string_view style) {
  std::string rows;
  for (const auto& [name, value] : facts)
    rows += fmt::format("{}: {}\\l", record_text(name), record_text(value));
  return fmt::format("{0} [label=\"{{{0}|op_code=call_function|{1}\\l{2}}}\" {3}];\n", id,
                     record_text(type), rows, style);
}

}  // namespace

DotText flat_dot(const GraphData& graph, const Figures& figures, const DrawOptions& options) {
  Coloring coloring(figures.color, figures.costs);
  DotText dot{dot_preamble() + "node [shape=record fontsize=9];\n"};
  std::set<ValueId> sources;
  const auto origin_of = [&](ValueId id) {
    const ValueData& value = graph[id];
    if (value.producer) return fmt::format("n{}", index(*value.producer));
    const std::string box = fmt::format("v{}", index(id));
    if (sources.insert(id).second) {
      dot.text +=
          record(box, role_name(value.role),
                 {{"name", tensor_title(graph, value)}, {"tensor", type_text(value.type)}}, "");
    }
    return box;
  };
  const auto add_edge = [&](ValueId id, const std::string& to) {
    const std::string from = origin_of(id);
    dot.text += fmt::format("{} -> {} [label=\" {}\"];\n", from, to, type_text(graph[id].type));
  };
  for (const ValueId input : graph.inputs) origin_of(input);
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    const std::string box = fmt::format("n{}", n);
    const Tints tints = coloring.of(figures.costs[n], figures.stage_of(n));
    Facts facts = facts_of(graph, NodeId{n}, figures);
    for (const ValueId id : node.outputs) facts.emplace_back("result", type_text(graph[id].type));
    if (figures.is_timed()) facts.emplace_back("timing", figures.ready[n].text());
    dot.text +=
        record(box, short_op(node.name()), facts,
               dot_op_style(tints.box, tints.line, node.site.placement == Placement::kGuessed));
    for (const ValueId id : node.inputs) {
      if (options.parameters || graph[id].producer || graph[id].role == Role::kInput ||
          std::ranges::count(node.writes, id) > 0)
        add_edge(id, box);
    }
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const std::string box = fmt::format("o{}", i);
    dot.text += record(box, "output", {{"tensor", type_text(graph[graph.outputs[i]].type)}}, "");
    add_edge(graph.outputs[i], box);
  }
  dot.text += "}\n";
  dot.boxes = graph.nodes.size() + sources.size() + graph.outputs.size();
  return dot;
}

}  // namespace blockgraph::detail
