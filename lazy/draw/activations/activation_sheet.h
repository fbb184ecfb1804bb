#pragma once

#include <span>

#include "blockgraph/lazy/draw/activations/tiles.h"

namespace blockgraph::detail {

/// The white space on each side of a sheet's rows, in pixels.
inline constexpr int64_t kSheetMargin = 12;

struct SheetRow {
  /// The title is drawn in bold, and the note after it in plain type.
  std::string title, note;
  Tiles tiles;
  /// Whether it is the variance of the row before, and so the same for each sample.
  bool variance = false;
};

/// The PNG of one sample: a title, warnings, a legend, and each row under its label. Graphviz sets
/// the text.
std::string activation_sheet(std::string_view title, std::span<const std::string> warnings,
                             std::span<const SheetRow> rows, int64_t sample, int64_t width);

}  // namespace blockgraph::detail
