#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "blockgraph/lazy/graph/graph.h"

// What all pictures share. No meaning rests on hue alone: a word, an outline or a step in
// lightness goes with each colour.
namespace blockgraph::detail {

struct Tints {
  std::string_view line, box, ground;
};

// Okabe and Ito's hues, which colour-blind readers tell apart.
inline constexpr Tints kBlue{"#0072B2", "#C7E0EF", "#F0F7FB"};
inline constexpr Tints kOrange{"#B87F00", "#F9E3B3", "#FEF9EE"};
inline constexpr Tints kGreen{"#009E73", "#BFE7DC", "#EFF9F6"};
inline constexpr Tints kPurple{"#B0558A", "#F0D7E5", "#FBF4F8"};
inline constexpr Tints kVermilion{"#D55E00", "#F5D2B8", "#FCF4EE"};
inline constexpr Tints kYellow{"#7A7400", "#F7F2A8", "#FDFCEC"};
inline constexpr Tints kGrey{"#5F6B7A", "#E6EBF1", "#F9FAFB"};
inline constexpr std::array kStageTints{kBlue, kOrange, kGreen, kPurple, kVermilion, kYellow};
/// Four steps of one hue, each darker than the last.
inline constexpr std::array<std::string_view, 4> kHeat{"#F3F1EC", "#FDE3B4", "#FBB669", "#F58A45"};
inline constexpr std::string_view kInk = "#1F2933";
inline constexpr std::string_view kFaintInk = "#343F4B";

/// At most `length` characters, with an ellipsis in place of the middle.
std::string shorten(std::string_view text, size_t length = 36);
/// "float32 1×64×56×56", with the device unless it is the CPU.
std::string type_text(const TensorType& type);
/// "1.25 ms"
std::string duration_text(double seconds);

/// Users' text as the content of an element or an attribute, in HTML or SVG.
std::string escape_markup(std::string_view text);

/// The first lines of a DOT graph, with the fonts and spacing of all pictures.
std::string dot_preamble();
/// A DOT statement that ends Graphviz's search for fewer crossings and straighter arrows early. In
/// a tangled graph that search takes most of the time, and gains little.
inline constexpr std::string_view kQuickLayout = "graph [nslimit=0.2 mclimit=0.1];\n";
/// Users' text inside an HTML-like label.
std::string dot_text(std::string_view text);
/// A `label=` attribute: a title, shortened, over a line in small print for each note that is not
/// empty.
std::string dot_label(std::string_view title, std::span<const std::string> notes, bool bold = true,
                      std::string_view align = "CENTER");
/// A `tooltip=` attribute.
std::string dot_tooltip(std::string_view text);
/// The attributes of a box for an op or a block.
std::string dot_op_style(std::string_view fill, std::string_view line, bool dashed = false);
/// Returns the DOT attributes of a tensor's box: square and white, with an outline that tells its
/// role and is dotted for a view.
std::string dot_tensor_style(Role role, bool view = false);

struct LegendEntry {
  std::string text;
  /// Attributes of a DOT node, as the two functions above give them.
  std::string style;
};
/// Statements that put a title and a legend beside the graph.
std::string dot_legend(std::string_view title, std::span<const LegendEntry> entries,
                       std::span<const std::string> notes = {});

}  // namespace blockgraph::detail
