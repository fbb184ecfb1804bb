// The graph as one HTML file. page/data.d.ts describes the data that its script gets.

#include "blockgraph/lazy/draw/formats.h"
#include "blockgraph/lazy/draw/json.h"
#include "blockgraph/lazy/draw/page_files.h"
#include "blockgraph/lazy/draw/page_memory.h"
#include "blockgraph/lazy/draw/sketch.h"
#include "blockgraph/lazy/draw/written_versions.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class PageData {
 public:
  using Json = nlohmann::json;

  PageData(const GraphData& graph, const Figures& figures, const DrawOptions& options)
      : graph_(graph),
        figures_(figures),
        picture_(graph, figures.stages, options.roll, kMaxItems),
        depth_(options.depth ? *options.depth : picture_.fitting_depth(kFirstBoxes)),
        sketches_(graph, picture_) {}

  Json write() {
    Json data{{"ops", ops()},           {"tensors", tensors()},         {"groups", groups()},
              {"sketches", sketches()}, {"timed", figures_.is_timed()}, {"color", figures_.color}};
    data["texts"] = std::move(texts_);
    const auto tints = [](const Tints& t) {
      return Json{{"line", t.line}, {"box", t.box}, {"ground", t.ground}};
    };
    data["look"] = {{"plain", tints(kGrey)},
                    {"heat", kHeat},
                    {"percentiles", kTimePercentiles},
                    {"percentages", kSizePercentages}};
    for (const Tints& stage : kStageTints) data["look"]["stages"].push_back(tints(stage));
    return data;
  }

 private:
  /// Graphviz lays out this many at once in some tens of milliseconds.
  static constexpr size_t kMaxItems = 128;
  static constexpr size_t kFirstBoxes = 16;

  /// Texts repeat from layer to layer, so each is stored once.
  size_t text(std::string_view content) {
    const auto [entry, added] = known_.try_emplace(std::string(content), known_.size());
    if (added) texts_.push_back(entry->first);
    return entry->second;
  }

  Json ops() {
    Json list = Json::array();
    for (uint32_t n = 0; n < graph_.nodes.size(); ++n) {
      const NodeData& node = graph_.nodes[n];
      Json facts = Json::array();
      for (const auto& [name, value] : facts_of(graph_, NodeId{n}, figures_))
        facts.push_back({text(name), text(value)});
      Json op{{"name", text(node.name())},
              {"group", picture_.group_of_node[n]},
              {"facts", std::move(facts)},
              {"inputs", std::span(node.inputs)},
              {"outputs", std::span(node.outputs)}};
      const Cost& cost = figures_.costs[n];
      if (cost.bytes != 0) op["bytes"] = cost.bytes;
      if (cost.multiply_adds != 0) op["products"] = cost.multiply_adds;
      if (!figures_.stages.empty()) op["stage"] = figures_.stages[n];
      if (node.site.placement == Placement::kGuessed) op["guessed"] = true;
      if (figures_.is_timed()) {
        const Ready& ready = figures_.ready[n];
        op["seconds"] = cost.seconds;
        op["ready"] = text(ready.text());
        if (ready.critical) op["next"] = ready.next ? static_cast<int>(*ready.next) : kNone;
      }
      list.push_back(std::move(op));
    }
    return list;
  }

  Json tensors() {
    const std::vector<std::vector<size_t>> positions = output_positions(graph_);
    Json list = Json::array();
    for (size_t v = 0; v < graph_.values.size(); ++v) {
      const ValueData& value = graph_.values[v];
      const bool output = value.producer && !positions[v].empty();
      Json tensor{{"title", text(tensor_title(graph_, value, positions[v]))},
                  {"type", text(type_text(value.type))},
                  {"strides", text(fmt::to_string(fmt::join(value.type.strides, ", ")))},
                  {"role", text(role_name(output ? Role::kOutput : value.role))},
                  {"size", {value.type.numel(), bytes_of(value.type)}},
                  {"home", sketches_.homes[v]}};
      if (value.type.requires_grad) tensor["grad"] = true;
      if (value.view_of) tensor["base"] = *value.view_of;
      if (sketches_.bundled[v] > 0) tensor["more"] = sketches_.bundled[v];
      list.push_back(std::move(tensor));
    }
    return list;
  }

  Json groups() {
    Json list = Json::array();
    for (int g = 0; g < std::ssize(picture_.groups); ++g) {
      const Picture::Group& group = picture_.groups[g];
      Json slots = Json::array();
      for (const Slot& slot : sketches_.slots[g]) slots.push_back({slot.kind, slot.id});
      const bool call = group.kind == Picture::Group::Kind::kCall;
      Json entry{{"title", group.title},
                 {"kind", text(picture_.kind_text(g))},
                 {"parent", group.parent},
                 {"ops", {group.begin, group.end}},
                 {"sketch", sketches_.sketch_of[g]},
                 {"slots", std::move(slots)}};
      if (group.repeats > 0) entry["repeats"] = group.repeats;
      if (call) entry["path"] = text(display_path(*group.scope));
      if (call && !picture_.is_closed(g, depth_)) entry["open"] = true;
      if (picture_.is_checkpointed(g)) entry["checkpointed"] = true;
      if (figures_.profile && figures_.profile->is_of_step()) {
        StepTimes sum;
        for (size_t n = group.begin; n < group.end; ++n) sum += figures_.profile->times(NodeId(n));
        entry["step"] = {sum.forward, sum.backward, sum.recomputation};
      }
      if (call) entry["config"] = text(config_text(group.scope->config()));
      list.push_back(std::move(entry));
    }
    return list;
  }

  Json sketches() const {
    Json list = Json::array();
    for (const Sketch& sketch : sketches_.distinct) {
      Json entry{{"places", Json::array()}, {"edges", Json::array()}};
      for (const auto& [x, rank] : sketch.places) entry["places"].push_back({x, rank});
      for (const auto& [from, to, crossings] : sketch.edges)
        entry["edges"].push_back({from, to, crossings});
      list.push_back(std::move(entry));
    }
    return list;
  }

  const GraphData& graph_;
  const Figures& figures_;
  Picture picture_;
  int depth_;
  Sketches sketches_;
  std::unordered_map<std::string, size_t> known_;
  Json texts_ = Json::array();
};

}  // namespace

std::string page_html(const GraphData& graph, const Figures& figures, const DrawOptions& options) {
  nlohmann::json all = PageData(with_written_versions(graph), figures, options).write();
  all["memory"] = page_memory(graph);
  all["notes"] = graph.notes;
  // No name can then end the script element.
  std::string data;
  for (const char c : json_text(all)) c == '<' ? data += "\\u003c" : data += c;
  return fmt::format(R"html(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{}</title>
<style>
{}</style>
{}<script id="data" type="application/json">{}</script>
<script type="module">
{}</script>
</html>
)html",
                     escape_markup(display_path(*graph.root)), page_styles(), page_markup(), data,
                     page_script());
}

}  // namespace blockgraph::detail
