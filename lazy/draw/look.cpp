#include "blockgraph/lazy/draw/look.h"

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

std::string doubled_backslashes(std::string_view text) {
  std::string doubled;
  for (const char c : text) doubled.append(c == '\\' ? 2 : 1, c);
  return doubled;
}

}  // namespace

std::string shorten(std::string_view text, size_t length) {
  std::vector<size_t> starts;  // Of the characters, in UTF-8.
  for (size_t i = 0; i < text.size(); ++i) {
    if ((static_cast<unsigned char>(text[i]) & 0xC0U) != 0x80U) starts.push_back(i);
  }
  if (starts.size() <= length) return std::string(text);
  // The end of a path says more than its start.
  const size_t head = length / 3;
  const size_t tail = length > head + 1 ? length - head - 1 : 0;
  starts.push_back(text.size());
  return fmt::format("{}…{}", text.substr(0, starts[head]),
                     text.substr(starts[starts.size() - 1 - tail]));
}

std::string type_text(const TensorType& type) {
  return fmt::format("{} {}{}", dtype_name(type.dtype),
                     type.sizes.empty() ? "scalar" : sizes_text(type, "×"),
                     type.device.is_cpu() ? "" : " @" + type.device.str());
}

std::string duration_text(double seconds) {
  if (seconds >= 99.95) return fmt::format("{:.0f} s", seconds);
  if (seconds >= 0.9995) return fmt::format("{:.3g} s", seconds);
  if (seconds >= 0.9995e-3) return fmt::format("{:.3g} ms", seconds * 1e3);
  if (seconds >= 1e-6) return fmt::format("{:.3g} µs", seconds * 1e6);
  return fmt::format("{:.1f} µs", seconds * 1e6);
}

std::string escape_markup(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    // Graphviz's parser ends a label at a bracket.
    if (std::string_view("&<>\"]").find(c) != std::string_view::npos) {
      escaped += fmt::format("&#{};", int{c});
    } else {
      escaped += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return escaped;
}

std::string dot_preamble() {
  return fmt::format(
      "digraph blockgraph {{\n"
      "graph [fontname=Helvetica fontsize=11 fontcolor=\"{0}\" nodesep=0.25 ranksep=0.25 pad=0.2 "
      "labeljust=l newrank=true tooltip=\" \"];\n"
      "node [fontname=Helvetica fontsize=11 fontcolor=\"{0}\" shape=box height=0.3 "
      "margin=\"0.12,0.05\"];\n"
      "edge [fontname=Helvetica fontsize=9 fontcolor=\"{1}\" color=\"#7B8794\" arrowsize=0.6 "
      "tooltip=\" \"];\n",
      kInk, kFaintInk);
}

std::string dot_text(std::string_view text) { return escape_markup(doubled_backslashes(text)); }

// A table, since Graphviz sets the lines of a plain label too close.
std::string dot_label(std::string_view title, std::span<const std::string> notes, bool bold,
                      std::string_view align) {
  std::string rows;
  if (!title.empty() || notes.empty()) {
    rows = fmt::format(R"(<TR><TD ALIGN="{}">{}{}{}</TD></TR>)", align, bold ? "<B>" : "",
                       title.empty() ? " " : dot_text(shorten(title)), bold ? "</B>" : "");
  }
  for (const std::string& note : notes) {
    if (note.empty()) continue;
    rows += fmt::format(R"(<TR><TD ALIGN="{}"><FONT POINT-SIZE="9" COLOR="{}">{}</FONT></TD></TR>)",
                        align, kFaintInk, dot_text(note));
  }
  return fmt::format(R"(label=<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{}</TABLE>>)",
                     rows);
}

// Graphviz expands a tooltip's backslashes twice.
std::string dot_tooltip(std::string_view text) {
  return fmt::format("tooltip=\"{}\"", dot_text(doubled_backslashes(text)));
}

std::string dot_op_style(std::string_view fill, std::string_view line, bool dashed) {
  return fmt::format(R"(style="filled,rounded{}" fillcolor="{}" color="{}")",
                     dashed ? ",dashed" : "", fill, line);
}

std::string dot_tensor_style(Role role, bool view) {
  const bool end = role == Role::kInput || role == Role::kOutput;
  const std::string_view shape = role == Role::kParameter  ? "note"
                                 : role == Role::kBuffer   ? "cylinder"
                                 : role == Role::kConstant ? "folder"
                                                           : "box";
  return fmt::format(
      R"(shape={} style="filled{}" fillcolor=white color="{}" penwidth={} peripheries={} )"
      R"(margin="0.08,0.03" height=0.2)",
      shape, view ? ",dotted" : "", end ? kInk : kGrey.line, role == Role::kInput ? 2 : 1,
      role == Role::kOutput ? 2 : 1);
}

std::string dot_legend(std::string_view title, std::span<const LegendEntry> entries,
                       std::span<const std::string> notes) {
  std::string below;
  for (const std::string& note : notes) below += "<BR/>" + dot_text(shorten(note, 160));
  std::string text = fmt::format(
      "labelloc=t; label=<<FONT POINT-SIZE=\"14\"><B>{}</B></FONT>{}>;\n"
      "subgraph cluster_legend {{\nlabel=Legend; fontsize=9; style=rounded; color=\"#CBD2D9\";\n"
      "node [fontsize=9 height=0.2]; edge [style=invis];\n",
      title.empty() ? " " : dot_text(shorten(title, 80)), below);
  for (size_t i = 0; i < entries.size(); ++i) {
    text += fmt::format("legend{} [label=<{}> {} tooltip=\" \"];\n", i, dot_text(entries[i].text),
                        entries[i].style);
    if (i > 0) text += fmt::format("legend{} -> legend{};\n", i - 1, i);
  }
  return text + "}\n";
}

}  // namespace blockgraph::detail
