// The table and the picture of a step's statistics.

#include <ostream>

#include "blockgraph/blocks/inspection.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

std::string row_title(const BlockStatistics& call) {
  return fmt::format("{}{}{}", display_path(call.path, call.class_name),
                     call.call_number > 0 ? fmt::format(" (call {})", call.call_number + 1) : "",
                     call.is_guess ? " (a guess)" : "");
}

std::array<std::string, 4> figures_of(const std::optional<TensorStatistics>& tensor) {
  if (!tensor) return {};
  return {fmt::format("{:.3g}", tensor->mean), fmt::format("{:.3g}", tensor->deviation),
          fmt::format("{:.0f}%", 100 * tensor->zeros), fmt::format("{:.3g}", tensor->norm)};
}

/// Returns a cell with a bar that fills a `share` of it.
std::string bar_cell(double share, std::string_view colour) {
  constexpr int kWidth = 90;
  constexpr int kGap = 4;
  const long width = std::isfinite(share) ? std::lround(std::clamp(share, 0.0, 1.0) * kWidth) : 0;
  if (width < 2) return fmt::format(R"(<TD WIDTH="{}"></TD>)", kWidth + kGap);
  return fmt::format(R"(<TD><TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR>)"
                     R"(<TD WIDTH="{}" BGCOLOR="{}"></TD><TD WIDTH="{}"></TD></TR></TABLE></TD>)",
                     width, colour, kWidth + kGap - width);
}

/// Places deviations on a logarithmic scale, from a decade below the smallest to the largest.
class DeviationScale {
 public:
  void include(const std::optional<TensorStatistics>& tensor) {
    if (!tensor || !std::isnormal(tensor->deviation)) return;
    low_ = std::min(low_, std::log10(tensor->deviation) - 1);
    high_ = std::max(high_, std::log10(tensor->deviation));
  }

  std::string cells(const std::optional<TensorStatistics>& tensor, const Tints& tints) const {
    if (!tensor) return R"(<TD COLSPAN="6">none</TD>)";
    const auto [mean, deviation, zeros, norm] = figures_of(tensor);
    const auto cell = [&](const std::string& text) {
      return fmt::format(
          R"(<TD ALIGN="RIGHT"{}>{}</TD>)",
          std::isfinite(tensor->norm) ? "" : fmt::format(R"( BGCOLOR="{}")", kVermilion.box), text);
    };
    return cell(mean) + cell(deviation) +
           bar_cell((std::log10(tensor->deviation) - low_) / (high_ - low_), tints.line) +
           cell(zeros) + bar_cell(tensor->zeros, kGrey.line) + cell(norm);
  }

 private:
  double low_ = INFINITY, high_ = -INFINITY;
};

int depth_for(const StepStatistics& statistics) {
  constexpr int kMostRows = 80;
  int depth = 1;
  for (ptrdiff_t rows = 0; rows < std::ssize(statistics.calls); ++depth) {
    rows = std::ranges::count_if(
        statistics.calls, [&](const BlockStatistics& call) { return call.depth <= depth + 1; });
    if (rows > kMostRows) break;
  }
  return depth;
}

}  // namespace
}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const StepStatistics& statistics) {
  constexpr std::array kHeadings{"Mean", "Std", "Zeros", "Norm"};
  stream << fmt::format("{:^39} | {:^39} |\n{:>9} | {:>9} | Block\n", "Output", "Gradient",
                        fmt::join(kHeadings, " "), fmt::join(kHeadings, " "));
  for (const BlockStatistics& call : statistics.calls) {
    stream << fmt::format("{:>9} | {:>9} | {:{}}{}\n",
                          fmt::join(detail::figures_of(call.activation), " "),
                          fmt::join(detail::figures_of(call.gradient), " "), "", 2 * call.depth,
                          detail::row_title(call));
  }
  return stream;
}

void draw(const StepStatistics& statistics, const std::filesystem::path& file,
          std::optional<int> depth) {
  constexpr size_t kMostRows = 2000;
  const int deepest = depth.value_or(detail::depth_for(statistics));
  std::vector<BlockStatistics> calls = statistics.calls;
  std::erase_if(calls, [&](const BlockStatistics& call) { return call.depth > deepest; });
  if (calls.empty() || calls.size() > kMostRows) {
    detail::fail("draw: {} calls are at most {} levels down, and a picture takes 1 to {}.",
                 calls.size(), deepest, kMostRows);
  }
  detail::DeviationScale activations;
  detail::DeviationScale gradients;
  for (const BlockStatistics& call : calls) {
    activations.include(call.activation);
    gradients.include(call.gradient);
  }
  constexpr std::string_view kHeadings =
      R"(<TD ALIGN="RIGHT">mean</TD><TD COLSPAN="2" ALIGN="LEFT">std, on a log scale</TD>)"
      R"(<TD COLSPAN="2" ALIGN="LEFT">zeros</TD><TD ALIGN="RIGHT">norm</TD>)";
  std::string text =
      detail::dot_preamble() +
      fmt::format(
          R"(table [shape=plain style="" label=<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="3">)"
          R"(<TR><TD></TD><TD COLSPAN="6" BGCOLOR="{}"><B>Output</B></TD>)"
          R"(<TD COLSPAN="6" BGCOLOR="{}"><B>Gradient</B></TD></TR>)"
          R"(<TR><TD ALIGN="LEFT">block</TD>{}{}</TR><HR/>)",
          detail::kBlue.box, detail::kOrange.box, kHeadings, kHeadings);
  for (const BlockStatistics& call : calls) {
    text += fmt::format("\n<TR><TD ALIGN=\"LEFT\">{:{}}{}</TD>{}{}</TR>", "", 3 * call.depth,
                        detail::dot_text(detail::shorten(detail::row_title(call), 60)),
                        activations.cells(call.activation, detail::kBlue),
                        gradients.cells(call.gradient, detail::kOrange));
  }
  detail::write_picture("draw", file, text + "</TABLE>>];\n}\n");
}

}  // namespace blockgraph
