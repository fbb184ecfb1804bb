#pragma once

#include <memory>
#include <string>

namespace blockgraph::detail {

/// A white sheet on which to put boxes, lines and text, in pixels from its top left corner. Colours
/// are as in SVG, and text is this library's own.
class Surface {
 public:
  /// A fill that is hatched where the format allows it.
  static constexpr std::string_view kHatched = "url(#hatch)";
  enum class Anchor : int8_t { kStart = -1, kMiddle, kEnd };

  static std::unique_ptr<Surface> svg(double width, double height);
  /// Graphviz paints this one.
  static std::unique_ptr<Surface> png(double width, double height);
  virtual ~Surface() = default;

  /// `tip` is what hovering shows. `line` may be "none".
  virtual void box(double x, double y, double width, double height, std::string_view fill,
                   std::string_view line, std::string_view tip) = 0;
  virtual void line(double x0, double y0, double x1, double y1, std::string_view colour) = 0;
  /// `y` is the text's baseline.
  virtual void text(double x, double y, Anchor anchor, std::string_view ink, std::string_view words,
                    bool heading) = 0;
  /// The bytes of the file.
  virtual std::string finish() = 0;
};

}  // namespace blockgraph::detail
