#include "blockgraph/lazy/draw/surface.h"

#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

class SvgSurface : public Surface {
 public:
  SvgSurface(double width, double height)
      : text_(fmt::format(
            R"svg(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="Helvetica,Arial,sans-serif" font-size="12">
<pattern id="hatch" width="5" height="5" patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><rect width="5" height="5" fill="{2}"/><rect width="1.5" height="5" fill="{3}"/></pattern>
<rect width="100%" height="100%" fill="white"/>
)svg",
            width, height, kOrange.box, kOrange.line)) {}

  void box(double x, double y, double width, double height, std::string_view fill,
           std::string_view line, std::string_view tip) override {
    text_ += fmt::format(
        "<rect x=\"{:.1f}\" y=\"{}\" width=\"{:.1f}\" height=\"{}\" fill=\"{}\" stroke=\"{}\" "
        "stroke-width=\"0.7\"><title>{}</title></rect>\n",
        x, y, width, height, fill, line, tip);
  }

  void line(double x0, double y0, double x1, double y1, std::string_view colour) override {
    text_ += fmt::format("<path d=\"M{:.1f} {}L{:.1f} {}\" stroke=\"{}\" stroke-width=\"0.8\"/>\n",
                         x0, y0, x1, y1, colour);
  }

  void text(double x, double y, Anchor anchor, std::string_view ink, std::string_view words,
            bool heading) override {
    constexpr std::array kAnchors{"start", "middle", "end"};
    text_ += fmt::format("<text x=\"{:.1f}\" y=\"{}\" text-anchor=\"{}\" fill=\"{}\"{}>{}</text>\n",
                         x, y, kAnchors.at(static_cast<int>(anchor) + 1), ink,
                         heading ? R"( font-size="16" font-weight="bold")" : "", words);
  }

  std::string finish() override { return text_ + "</svg>\n"; }

 private:
  std::string text_;
};

/// Writes shapes as the background of a graph, in Graphviz's xdot format, whose y goes up. Each
/// text is a node, since Graphviz 14 crashes on text in a background.
class PngSurface : public Surface {
 public:
  PngSurface(double width, double height) : width_(width), height_(height) {}

  void box(double x, double y, double width, double height, std::string_view fill,
           std::string_view line, std::string_view /*tip*/) override {
    if (fill == kHatched) fill = kOrange.box;
    operations_ += fmt::format("c {0} C {1} P 4 {2:.1f} {4} {3:.1f} {4} {3:.1f} {5} {2:.1f} {5} ",
                               counted(line == "none" ? fill : line), counted(fill), x, x + width,
                               height_ - y, height_ - y - height);
  }

  void line(double x0, double y0, double x1, double y1, std::string_view colour) override {
    operations_ += fmt::format("c {} L 2 {:.1f} {} {:.1f} {} ", counted(colour), x0, height_ - y0,
                               x1, height_ - y1);
  }

  void text(double x, double y, Anchor anchor, std::string_view ink, std::string_view words,
            bool heading) override {
    // The text is aligned within a node ten inches wide, whose middle is given.
    constexpr double kHalfWidth = 360;
    constexpr std::array kLineEnds{"\\l", "", "\\r"};
    const int side = static_cast<int>(anchor);
    nodes_ += fmt::format(
        "text{} [pos=\"{:.1f},{}\" fontname=\"{}\" fontsize={} fontcolor=\"{}\" label=\"{}{}\"]\n",
        nodes_.size(), x - side * kHalfWidth, height_ - y + 4,
        heading ? "Helvetica-Bold" : "Helvetica", heading ? 15 : 10, ink, words,
        kLineEnds.at(side + 1));
  }

  std::string finish() override {
    // Graphviz reads no longer a string than this, but joins several.
    constexpr size_t kLongestString = 8000;
    std::string strings = "\"\"";
    for (size_t at = 0; at < operations_.size(); at += kLongestString)
      strings += fmt::format(" + \"{}\"", operations_.substr(at, kLongestString));
    return run_dot("draw", "png",
                   fmt::format("digraph {{ layout=nop2 notranslate=true dpi=108 pad=0 "
                               "viewport=\"{},{},1,{},{}\" _background={}\nnode [shape=box "
                               "penwidth=0 margin=0 fixedsize=true width=10]\n{}}}",
                               width_, height_, width_ / 2, height_ / 2, strings, nodes_));
  }

 private:
  static std::string counted(std::string_view text) {
    return fmt::format("{} -{}", text.size(), text);
  }

  double width_, height_;
  std::string operations_, nodes_;
};

}  // namespace

std::unique_ptr<Surface> Surface::svg(double width, double height) {
  return std::make_unique<SvgSurface>(width, height);
}

std::unique_ptr<Surface> Surface::png(double width, double height) {
  return std::make_unique<PngSurface>(width, height);
}

}  // namespace blockgraph::detail
