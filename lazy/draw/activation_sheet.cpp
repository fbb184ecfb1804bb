#include "blockgraph/lazy/draw/activation_sheet.h"

#include <algorithm>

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
  for (const std::string& warning : warnings)
    lines.push_back(tinted(shorten(warning, letters * 5 / 6), kVermilion.line, true));
  const auto heading = std::ssize(lines);
  std::vector<std::string> labels;
  bool faults = false;
  int64_t height = 2 * kSheetMargin;
  for (const SheetRow& row : rows) {
    const int64_t shown = row.variance ? 0 : sample;
    const std::string& fault = row.tiles.faults(shown);
    faults |= !fault.empty();
    labels.push_back(tinted(shorten(row.title, letters / 3), kInk, !row.variance) +
                     tinted(fault, kVermilion.line, true) +
                     tinted(fmt::format("{}{}{}", row.note, row.note.empty() ? "" : " · ",
                                        row.tiles.caption(shown)),
                            kFaintInk));
    height += (row.variance ? 0 : kRowGap) + row.tiles.height();
  }
  const std::vector<Swatch> swatches = swatches_for(rows, faults);
  for (const Swatch& swatch : swatches) lines.push_back(tinted(swatch.text, kFaintInk));
  lines.insert(lines.end(), labels.begin(), labels.end());
  height += std::ssize(lines) * kLineHeight;
  if (constexpr int64_t kMostPixels = int64_t{1} << 28; width * height > kMostPixels) {
    fail(
        "draw_activations: a picture would take {}×{} pixels, and the limit is {}. Select blocks, "
        "or lower depth or row_height.",
        width, height, with_commas(kMostPixels));
  }

  const Raster text = typeset(lines, inner);
  Raster sheet(width, height);
  int64_t y = kSheetMargin;
  int64_t line = 0;
  const auto write_line = [&](int64_t indent) {
    sheet.paste(kSheetMargin + indent, y, text, line++ * kLineHeight, kLineHeight);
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
  for (const SheetRow& row : rows) {
    y += row.variance ? 0 : kRowGap;
    write_line(0);
    row.tiles.paint(sheet, kSheetMargin, y, row.variance ? 0 : sample);
    y += row.tiles.height();
  }
  return sheet.to_png();
}

}  // namespace blockgraph::detail
