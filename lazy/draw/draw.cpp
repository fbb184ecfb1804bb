#include "blockgraph/lazy/draw/draw.h"

#include <ostream>

#include "blockgraph/lazy/draw/formats.h"
#include "blockgraph/lazy/draw/output.h"
#include "blockgraph/lazy/draw/written_versions.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

detail::Figures figures_for(const Graph& graph, const DrawOptions& options) {
  if (options.depth && *options.depth < 0)
    detail::fail("draw: the depth is {}, and cannot be negative.", *options.depth);
  return {detail::GraphAccess::data(graph), options};
}

detail::GraphData drawable(const Graph& graph) {
  return detail::with_written_versions(detail::GraphAccess::data(graph));
}

detail::DotText dot_of(const Graph& graph, const DrawOptions& options) {
  return (options.flat ? detail::flat_dot : detail::nested_dot)(
      drawable(graph), figures_for(graph, options), options);
}

}  // namespace

void write_dot(const Graph& graph, std::ostream& stream, const DrawOptions& options) {
  stream << dot_of(graph, options).text;
}

void draw(const Graph& graph, const std::filesystem::path& file, const DrawOptions& options) {
  const std::string format =
      detail::format_of("draw", file, ".html, .svg, .png, .pdf, .dot or .json");
  if (format == "html" || format == "htm") {
    detail::write_file(
        "draw", file,
        detail::page_html(detail::GraphAccess::data(graph), figures_for(graph, options), options));
  } else if (format == "json") {
    detail::write_file("draw", file,
                       detail::explorer_json(drawable(graph), figures_for(graph, options)));
  } else {
    const detail::DotText dot = dot_of(graph, options);
    if (dot.boxes > detail::kMaxLaidOutBoxes && !detail::is_dot(format)) {
      detail::fail(
          "draw: the picture would have {} boxes, and a .{} may have {}. Lower the depth, or draw "
          "to .html, which has no such limit.",
          dot.boxes, format, detail::kMaxLaidOutBoxes);
    }
    detail::write_picture("draw", file, dot.text, dot.titles);
  }
}

}  // namespace blockgraph
