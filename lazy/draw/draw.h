#pragma once

#include <filesystem>
#include <iosfwd>
#include <optional>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

struct DrawOptions {
  /// Blocks this many levels down are drawn closed, and those above as clusters. By default, the
  /// deepest level that gives at most 300 boxes.
  std::optional<int> depth = std::nullopt;
  /// Whether parameters, buffers and constants get boxes of their own.
  bool parameters = false;
};

/// Writes the graph in Graphviz's DOT language, with stages and checkpointing as they are set now.
BLOCKGRAPH_API void write_dot(const Graph& graph, std::ostream& stream,
                              const DrawOptions& options = {});

/// Writes a picture in the format that the extension names: .dot or .gv, or through Graphviz's
/// `dot` program .svg, .png, .pdf and the rest. Creates missing folders; a failure leaves no file.
BLOCKGRAPH_API void draw(const Graph& graph, const std::filesystem::path& file,
                         const DrawOptions& options = {});

}  // namespace blockgraph
