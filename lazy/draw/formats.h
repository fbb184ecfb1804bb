#pragma once

#include <string>

#include "blockgraph/lazy/draw/figures.h"
#include "blockgraph/lazy/draw/output.h"

// A graph in each of the formats that `draw` writes.
namespace blockgraph::detail {

struct DotText {
  std::string text;
  size_t boxes = 0;
  std::vector<FrameTitle> titles;
};

DotText nested_dot(const GraphData& graph, const Figures& figures, const DrawOptions& options);
DotText flat_dot(const GraphData& graph, const Figures& figures, const DrawOptions& options);
std::string explorer_json(const GraphData& graph, const Figures& figures);
/// Unlike the others, this takes the graph without `with_written_versions`.
std::string page_html(const GraphData& graph, const Figures& figures, const DrawOptions& options);

}  // namespace blockgraph::detail
