#include "blockgraph/lazy/draw/activations/activation_sheet.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr int64_t kLineHeight = 22;
constexpr int64_t kRowGap = 8;
constexpr int64_t kSwatchWidth = 64;

std::string tinted(std::string_view text, std::string_view colour, bool bold = false) {
  if (text.empty()) return {};
  return fmt::format(R"(<FONT COLOR="{}">{}{}  {}</FONT>)", colour, bold ? "<B>" : "",
                     dot_text(text), bold ? "</B>" : "");
}

/// Lines of markup, one under the other, each `kLineHeight` pixels high.
Raster typeset(std::span<const std::string> lines, int64_t width) {
  std::string cells;
  for (const std::string& line : lines) {
    cells += fmt::format(
        R"(<TR><TD FIXEDSIZE="TRUE" WIDTH="{}" HEIGHT="{}" ALIGN="LEFT">{}<BR ALIGN="LEFT"/></TD></TR>)"
        "\n",
        width, kLineHeight, line);
  }
  const std::string source = fmt::format(
      "{}graph [dpi=72 pad=0];\nlines [shape=plain margin=0 fontsize=13 label=<"
      R"(<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{}</TABLE>>];}})",
      dot_preamble(), cells);
  return Raster::from_png(run_dot("draw_activations", "png", source));
}

/// One line, or two where that would be more than about `letters` long.
std::vector<std::string> label_lines(const SheetRow& row, int64_t sample, size_t letters) {
  const std::string title = shorten(row.title, letters / 3);
  const std::string& faults = row.tiles.faults(sample);
  const std::string caption = row.tiles.caption(sample);
  const std::string start =
      tinted(title, kInk, !row.variance) + tinted(faults, kVermilion.line, true);
  if (title.size() + faults.size() + row.note.size() + caption.size() + 10 > letters)
    return {start + tinted(row.note, kFaintInk), tinted(caption, kFaintInk)};
  return {start + tinted(row.note.empty() ? caption : row.note + " · " + caption, kFaintInk)};
}

/// Breaks at spaces, where there are any.
std::vector<std::string_view> wrapped_lines(std::string_view text, size_t letters) {
  std::vector<std::string_view> lines;
  while (text.size() > letters && text.rfind(' ', letters) != std::string_view::npos) {
    lines.push_back(text.substr(0, text.rfind(' ', letters)));
    text.remove_prefix(lines.back().size() + 1);
  }
  lines.push_back(text);
  return lines;
}

struct Swatch {
  std::string_view text;
  std::function<Rgb(double)> colour;
};

std::vector<Swatch> swatches_for(std::span<const SheetRow> rows, bool faults) {
  std::vector<Swatch> swatches{
      {"Low to high, as each label says. A tile is a channel; a strip is a vector.",
       [](double share) { return shade(Shading::kNormalised, share); }}};
  if (std::ranges::any_of(rows, &SheetRow::variance)) {
    swatches.push_back({"Variance across the batch, from none to much.",
                        [](double share) { return shade(Shading::kVariance, share); }});
  }
  if (faults) {
    swatches.push_back({"NaN", [](double) { return kNanColour; }});
    swatches.push_back({"Infinity, of either sign", [](double) { return kInfinityColour; }});
  }
  return swatches;
}

}  // namespace

std::string activation_sheet(std::string_view title, std::span<const std::string> warnings,
                             std::span<const SheetRow> rows, int64_t sample, int64_t width) {
  const int64_t inner = width - 2 * kSheetMargin;
  // A letter takes about seven pixels.
  const auto letters = static_cast<size_t>(inner / 7);
  std::vector<std::string> lines{fmt::format(R"(<FONT POINT-SIZE="16">{}</FONT>)",
                                             tinted(shorten(title, letters * 2 / 3), kInk, true))};
  for (const std::string& warning : warnings) {
    for (const std::string_view part : wrapped_lines(warning, letters * 5 / 6))
      lines.push_back(tinted(shorten(part, letters * 5 / 6), kVermilion.line, true));
  }
  const auto heading = std::ssize(lines);
  std::vector<std::vector<std::string>> labels;
  bool faults = false;
  int64_t height = 2 * kSheetMargin;
  for (const SheetRow& row : rows) {
    const int64_t shown = row.variance ? 0 : sample;
    faults |= !row.tiles.faults(shown).empty();
    labels.push_back(label_lines(row, shown, letters));
    height += (row.variance ? 0 : kRowGap) + row.tiles.height();
  }
  const std::vector<Swatch> swatches = swatches_for(rows, faults);
  for (const Swatch& swatch : swatches) lines.push_back(tinted(swatch.text, kFaintInk));
  for (const auto& label : labels) lines.insert(lines.end(), label.begin(), label.end());
  height += std::ssize(lines) * kLineHeight;
  if (constexpr int64_t kMostPixels = int64_t{1} << 28; width * height > kMostPixels) {
    fail(
        "draw_activations: a picture would take {}×{} pixels, and the limit is {}. Select blocks, "
        "or lower depth or row_height.",
        width, height, with_commas(kMostPixels));
  }

  Raster sheet(width, height);
  int64_t y = kSheetMargin;
  int64_t line = 0;
  std::optional<Raster> text;
  const auto write_line = [&](int64_t indent) {
    constexpr int64_t kLinesAtOnce = 1000;  // Graphviz would scale a taller picture down.
    if (line % kLinesAtOnce == 0) {
      const int64_t count = std::min(kLinesAtOnce, std::ssize(lines) - line);
      text = typeset(std::span(lines).subspan(line, count), inner);
    }
    sheet.paste(kSheetMargin + indent, y, *text, line++ % kLinesAtOnce * kLineHeight, kLineHeight);
    y += kLineHeight;
  };
  while (line < heading) write_line(0);
  for (const Swatch& swatch : swatches) {
    sheet.fill(kSheetMargin, y + 3, kSwatchWidth + 2, kLineHeight - 6, kFrameColour);
    for (int64_t x = 0; x < kSwatchWidth; ++x) {
      sheet.fill(kSheetMargin + 1 + x, y + 4, 1, kLineHeight - 8,
                 swatch.colour(static_cast<double>(x) / (kSwatchWidth - 1)));
    }
    write_line(kSwatchWidth + 10);
  }
  for (size_t r = 0; r < rows.size(); ++r) {
    const SheetRow& row = rows[r];
    y += row.variance ? 0 : kRowGap;
    for (size_t i = 0; i < labels[r].size(); ++i) write_line(0);
    row.tiles.paint(sheet, kSheetMargin, y, row.variance ? 0 : sample);
    y += row.tiles.height();
  }
  return sheet.to_png();
}

}  // namespace blockgraph::detail
