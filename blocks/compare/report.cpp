// A comparison as a table and as a picture.

#include <ostream>
#include <range/v3/view/enumerate.hpp>
#include <set>

#include "blockgraph/blocks/compare.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

std::string title_of_row(const BlockComparison& row) {
  const std::string path = detail::display_path(row.path, row.class_name);
  return row.call_number == 0 ? path : fmt::format("{} (call {})", path, row.call_number + 1);
}

std::string difference_text(std::optional<double> difference) {
  if (!difference) return "-";
  return *difference == 0 ? "0" : fmt::format("{:.1e}", *difference);
}

std::string verdict_on(const Comparison& comparison) {
  if (comparison.agrees()) {
    const auto paired = std::ranges::count_if(
        comparison.rows, [](const BlockComparison& row) { return row.output.has_value(); });
    return fmt::format("All {} paired calls agree within {}.", paired, comparison.tolerance);
  }
  const BlockComparison& first = comparison.rows.at(*comparison.first);
  const BlockComparison& origin = comparison.rows.at(comparison.origin.value_or(*comparison.first));
  return fmt::format("The first difference past {} arises in {}{}{}{}.", comparison.tolerance,
                     title_of_row(origin),
                     &origin == &first ? "" : ", before it calls " + title_of_row(first),
                     origin.notes.empty() ? "" : ": ", fmt::join(origin.notes, ", "));
}

/// Returns the calls whose callees are drawn.
std::set<size_t> opened_calls(const Comparison& comparison) {
  constexpr size_t kEasyRows = 30;
  std::set<size_t> opened{0};
  for (const BlockComparison& row : comparison.rows) {
    if (comparison.rows.size() <= kEasyRows) opened.insert(row.caller.value_or(0));
  }
  for (auto call = comparison.first; call; call = comparison.rows.at(*call).caller)
    opened.insert(*call);
  return opened;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Comparison& comparison) {
  std::vector<size_t> depths;
  std::vector<std::array<std::string, 5>> lines{{"Block", "Class", "Input", "Output", ""}};
  for (const auto [position, row] : ranges::views::enumerate(comparison.rows)) {
    depths.push_back(row.caller ? depths.at(*row.caller) + 1 : 0);
    std::vector<std::string> notes = row.notes;
    if (position == comparison.first) notes.insert(notes.begin(), "<- first difference");
    lines.push_back({std::string(2 * depths.back(), ' ') + title_of_row(row), row.class_name,
                     difference_text(row.input), difference_text(row.output),
                     fmt::to_string(fmt::join(notes, ", "))});
  }
  size_t paths = 0, classes = 0;
  for (const auto& line : lines) {
    paths = std::max(paths, line[0].size());
    classes = std::max(classes, line[1].size());
  }
  for (const auto& [path, class_name, input, output, notes] : lines) {
    stream << fmt::format("{:{}}  {:{}}  {:>7}  {:>7}{}{}\n", path, paths, class_name, classes,
                          input, output, notes.empty() ? "" : "  ", notes);
  }
  if (!comparison.unpaired.empty()) {
    stream << fmt::format(
        "Only in the second net: {}.\n",
        detail::shorten(fmt::to_string(fmt::join(comparison.unpaired, ", ")), 400));
  }
  return stream << verdict_on(comparison) << '\n';
}

void draw(const Comparison& comparison, const std::filesystem::path& file) {
  using namespace detail;
  if (const std::string format = format_of("draw", file, ".svg, .png, .pdf or .dot");
      format == "html" || format == "htm" || format == "json")
    fail("draw: a comparison cannot be a .{}. Draw it to .svg, .png, .pdf or .dot.", format);
  const std::array<LegendEntry, 4> kinds{
      {{"agrees", dot_op_style(kBlue.box, kBlue.line)},
       {"the difference arises here", dot_op_style(kHeat.back(), kInk) + " penwidth=2.5"},
       {"differs", dot_op_style(kOrange.box, kOrange.line)},
       {"not compared", dot_op_style("white", kGrey.line, /*dashed=*/true)}}};
  const std::set<size_t> opened = opened_calls(comparison);
  std::string text = dot_preamble() + "graph [rankdir=LR];\n";
  for (const auto [position, row] : ranges::views::enumerate(comparison.rows)) {
    if (row.caller && !opened.contains(*row.caller)) continue;
    const size_t kind = !row.output                          ? 3
                        : position == comparison.origin      ? 1
                        : *row.output > comparison.tolerance ? 2
                                                             : 0;
    std::vector<std::string> notes{fmt::format("{}: in {}, out {}", shorten(row.class_name),
                                               difference_text(row.input),
                                               difference_text(row.output))};
    for (const std::string& note : row.notes) notes.push_back(shorten(note, 60));
    text += fmt::format("b{} [{} {} {}];\n", position, dot_label(title_of_row(row), notes),
                        dot_tooltip(title_of_row(row)), kinds.at(kind).style);
    if (row.caller) text += fmt::format("b{} -> b{} [arrowhead=none];\n", *row.caller, position);
  }
  write_picture("draw", file,
                text + dot_legend("Comparison", kinds, std::array{verdict_on(comparison)}) + "}\n");
}

}  // namespace blockgraph
