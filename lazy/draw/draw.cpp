#include "blockgraph/lazy/draw/draw.h"

#include <sstream>

#include "blockgraph/lazy/draw/output.h"

namespace blockgraph {

void draw(const Graph& graph, const std::filesystem::path& file, const DrawOptions& options) {
  std::ostringstream source;
  write_dot(graph, source, options);
  detail::write_picture("draw", file, source.str());
}

}  // namespace blockgraph
