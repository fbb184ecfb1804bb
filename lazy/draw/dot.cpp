#include <map>
#include <ostream>

#include "blockgraph/lazy/draw/draw.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/picture.h"
#include "blockgraph/lazy/graph/print.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

constexpr size_t kMaxBoxes = 300;

struct Colours {
  std::string_view line, box, cluster;
};
// The Okabe-Ito hues, which colour-blind readers tell apart, each with two tints.
constexpr std::array<Colours, 6> kStageColours{{{"#0072B2", "#C7E0EF", "#F0F7FB"},
                                                {"#B87F00", "#F9E3B3", "#FEF9EE"},
                                                {"#009E73", "#BFE7DC", "#EFF9F6"},
                                                {"#B0558A", "#F0D7E5", "#FBF4F8"},
                                                {"#D55E00", "#F5D2B8", "#FCF4EE"},
                                                {"#7A7400", "#F7F2A8", "#FDFCEC"}}};
constexpr Colours kPlain{"#5F6B7A", "#E6EBF1", "#F9FAFB"};
constexpr std::string_view kNote = R"(<FONT POINT-SIZE="9" COLOR="#47515E">)";

/// Users' text inside an HTML-like label, where Graphviz also expands backslashes.
std::string escape(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    switch (c) {
      case '&':
        escaped += "&amp;";
        break;
      case '<':
        escaped += "&lt;";
        break;
      case '>':
        escaped += "&gt;";
        break;
      case '"':
        escaped += "&quot;";
        break;
      case ']':
        escaped += "&#93;";
        break;
      case '\\':
        escaped += "\\\\";
        break;
      default:
        escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return escaped;
}

/// A table, since Graphviz sets the lines of a plain label too close.
std::string label(std::string_view title, const std::vector<std::string>& notes, bool bold = true) {
  std::string rows =
      fmt::format("<TR><TD>{}{}{}</TD></TR>", bold ? "<B>" : "", escape(title), bold ? "</B>" : "");
  for (const std::string& note : notes) {
    if (!note.empty()) rows += fmt::format("<TR><TD>{}{}</FONT></TD></TR>", kNote, escape(note));
  }
  return fmt::format(R"(label=<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{}</TABLE>>)",
                     rows);
}

Colours colours_of(const std::set<int>& stages) {
  return stages.size() == 1 ? kStageColours.at(*stages.begin() % kStageColours.size()) : kPlain;
}

class DotWriter {
 public:
  DotWriter(const GraphData& graph, std::ostream& stream, const DrawOptions& options)
      : graph_(graph),
        stream_(stream),
        picture_(graph),
        depth_(options.depth ? *options.depth : picture_.fitting_depth(kMaxBoxes)),
        parameters_(options.parameters),
        box_of_call_(picture_.calls.size(), kNone) {
    for (int call = 0; call < std::ssize(picture_.calls); ++call) {
      const int parent = picture_.calls[call].parent;
      box_of_call_[call] = parent != kNone ? box_of_call_[parent] : kNone;
      if (box_of_call_[call] == kNone && picture_.is_closed(call, depth_))
        box_of_call_[call] = call;
    }
  }

  void write() {
    stream_ << "digraph blockgraph {\n"
               "graph [fontname=Helvetica fontsize=11 nodesep=0.25 ranksep=0.25 pad=0.2 "
               "labeljust=l newrank=true];\n"
               "node [fontname=Helvetica fontsize=11 shape=box height=0.3 margin=\"0.12,0.05\"];\n"
               "edge [color=\"#7B8794\" arrowsize=0.6];\n";
    write_call(0);
    write_edges();
    write_legend();
    stream_ << "}\n";
  }

 private:
  static std::string title_of(const Scope& scope) {
    const int call = scope.call_number();
    return call == 0 ? display_path(scope)
                     : fmt::format("{} (call {})", display_path(scope), call + 1);
  }

  /// Whether checkpointing begins at this call.
  static bool is_checkpointed(const Scope& scope) {
    return scope.config().activation_checkpointing().value_or(false);
  }

  static std::string describe(const Scope& scope) {
    const auto own = scope.config().activation_checkpointing();
    return fmt::format("{}{}", scope.class_name(),
                       !own   ? ""
                       : *own ? ", checkpointed"
                              : ", not checkpointed");
  }

  void write_box(const std::string& id, const std::string& text, const Colours& colours,
                 bool guessed, bool checkpointed) {
    stream_ << fmt::format(
        "{} [{} style=\"filled,rounded{}\" fillcolor=\"{}\" color=\"{}\" penwidth={}];\n", id, text,
        guessed ? ",dashed" : "", colours.box, colours.line, checkpointed ? 2.5 : 1);
    any_guessed_ |= guessed;
    any_checkpointed_ |= checkpointed;
  }

  /// "1×64×56×56", of the node's first result.
  std::string shape_of(NodeId id) const {
    const ValueIds& outputs = graph_[id].outputs;
    if (outputs.empty()) return {};
    const at::DimVector& sizes = graph_[outputs[0]].type.sizes;
    return fmt::format("{}{}", sizes.empty() ? "scalar" : fmt::to_string(fmt::join(sizes, "×")),
                       outputs.size() > 1 ? ", ..." : "");
  }

  void write_closed(int index) {
    const Picture::Call& call = picture_.calls[index];
    std::vector<std::string_view> ops;
    for (const NodeId id : call.nodes) ops.push_back(short_op(graph_[id].name()));
    const std::string contents = call.is_small()
                                     ? fmt::to_string(fmt::join(ops, ", "))
                                     : fmt::format("{} op{}", call.ops, call.ops == 1 ? "" : "s");
    write_box(fmt::format("c{}", index),
              label(title_of(*call.scope), {describe(*call.scope) + ": " + contents,
                                            call.last ? shape_of(*call.last) : ""}),
              colours_of(call.stages), call.guessed == call.ops && call.ops > 0,
              is_checkpointed(*call.scope));
  }

  void write_call(int index) {
    if (box_of_call_[index] == index) return write_closed(index);
    const Picture::Call& call = picture_.calls[index];
    const Colours colours = colours_of(call.stages);
    const bool checkpointed = is_checkpointed(*call.scope);
    any_checkpointed_ |= checkpointed;
    // The root's frame would only push the inputs aside, so its name goes into the legend.
    if (index != 0) {
      stream_ << fmt::format(
          "subgraph cluster_{} {{\nlabel=<<B>{}</B>  {}{}</FONT>>; style=\"filled,rounded\"; "
          "fillcolor=\"{}\"; color=\"{}\"; penwidth={};\n",
          index, escape(title_of(*call.scope)), kNote, escape(describe(*call.scope)),
          call.depth % 2 == 0 ? "#FFFFFF" : colours.cluster, colours.line,
          checkpointed ? 2.5 : 0.7);
    }
    for (const NodeId id : call.nodes) {
      std::set<int> stage;
      if (!picture_.stages.empty()) stage = {picture_.stages[detail::index(id)]};
      write_box(box_of(id), label(short_op(graph_[id].name()), {shape_of(id)}, false),
                colours_of(stage), graph_[id].site.placement == Placement::kGuessed, false);
    }
    for (const int inner : call.calls) write_call(inner);
    if (index != 0) stream_ << "}\n";
  }

  std::string box_of(NodeId node) const {
    const int call = box_of_call_[picture_.call_of_node[index(node)]];
    return call != kNone ? fmt::format("c{}", call) : fmt::format("n{}", index(node));
  }

  void write_tensor(const std::string& id, std::string_view title, const TensorType& type,
                    bool end) {
    stream_ << fmt::format("{} [{} {}];\n", id, label(title, {type.to_string()}),
                           end ? R"(shape=ellipse margin="0.02,0.02" color="#1F2933")"
                               : R"(shape=note color="#7B8794")");
  }

  /// The box that a value comes from, drawn on first use if it is a tensor's; empty if hidden.
  std::string origin_of(ValueId id, bool force) {
    const ValueData& value = graph_[id];
    if (value.producer) return box_of(*value.producer);
    if (value.role != Role::kInput && !parameters_ && !force) return {};
    std::string box = fmt::format("v{}", index(id));
    if (drawn_.insert(id).second) {
      write_tensor(box, value.name.empty() ? role_name(value.role) : value.name, value.type,
                   value.role == Role::kInput);
    }
    return box;
  }

  void write_edges() {
    for (const ValueId input : graph_.inputs) origin_of(input, true);
    std::set<std::pair<std::string, std::string>> edges;
    for (uint32_t n = 0; n < graph_.nodes.size(); ++n) {
      const std::string to = box_of(NodeId{n});
      for (const ValueId input : graph_.nodes[n].inputs) {
        const std::string from = origin_of(input, false);
        if (from.empty() || from == to || !edges.emplace(from, to).second) continue;
        stream_ << fmt::format("{} -> {};\n", from, to);
      }
    }
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      const std::string from = origin_of(graph_.outputs[i], true);
      write_tensor(fmt::format("o{}", i), fmt::format("output {}", i),
                   graph_[graph_.outputs[i]].type, true);
      stream_ << fmt::format("{} -> o{};\n", from, i);
    }
  }

  void write_legend() {
    std::string cells = fmt::format(R"(<TD><FONT POINT-SIZE="14"><B>{}</B></FONT>{}</TD>)",
                                    escape(title_of(*graph_.root)),
                                    is_checkpointed(*graph_.root) ? ", checkpointed" : "");
    for (const int stage : picture_.calls[0].stages) {
      const Colours colours = colours_of({stage});
      cells += fmt::format(R"(<TD BGCOLOR="{}" COLOR="{}" BORDER="1">stage {}</TD>)", colours.box,
                           colours.line, stage);
    }
    if (any_checkpointed_) cells += R"(<TD BORDER="3" COLOR="#5F6B7A">checkpointed</TD>)";
    if (any_guessed_)
      cells += R"(<TD BORDER="1" COLOR="#5F6B7A" STYLE="dashed">block guessed</TD>)";
    stream_ << R"(labelloc=t; label=<<TABLE BORDER="0" CELLSPACING="6" CELLPADDING="3"><TR>)"
            << cells << "</TR></TABLE>>;\n";
  }

  const GraphData& graph_;
  std::ostream& stream_;
  Picture picture_;
  int depth_;
  bool parameters_;
  /// The closed call that each call is, or is inside.
  std::vector<int> box_of_call_;
  std::set<ValueId> drawn_;
  bool any_checkpointed_ = false;
  bool any_guessed_ = false;
};

}  // namespace
}  // namespace detail

void write_dot(const Graph& graph, std::ostream& stream, const DrawOptions& options) {
  if (options.depth && *options.depth < 0)
    detail::fail("draw: the depth is {}, and cannot be negative.", *options.depth);
  detail::DotWriter(detail::GraphAccess::data(graph), stream, options).write();
}

}  // namespace blockgraph
