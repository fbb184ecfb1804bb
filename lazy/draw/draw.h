#pragma once

#include <filesystem>
#include <iosfwd>
#include <optional>

#include "blockgraph/lazy/draw/profile.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph {

/// Memory is that of the results which are no views.
enum class ColorBy : uint8_t { kStage, kTime, kMemory, kMultiplyAdds };

/// A page starts out as these say, and its reader can go on from there.
struct DrawOptions {
  /// Blocks this many levels down are drawn closed, and those above as frames. By default, the
  /// deepest level that is still easy to take in.
  std::optional<int> depth = std::nullopt;
  /// Whether parameters, buffers and constants get boxes. A page and a .json file always have them.
  bool parameters = false;
  /// Whether layers that differ in their weights alone, each feeding the next, are drawn once.
  bool roll = true;
  /// Every op and no frames or tensor boxes, in plain labels, as Netron reads DOT.
  bool flat = false;
  /// By default time if there is a profile, else stage.
  std::optional<ColorBy> color = std::nullopt;
  /// Adds durations, ready times and the critical path. Refused if it is of another graph.
  std::optional<Profile> profile = std::nullopt;
};

/// Writes the graph in Graphviz's DOT language, with stages and checkpointing as they are set now.
BLOCKGRAPH_API void write_dot(const Graph& graph, std::ostream& stream,
                              const DrawOptions& options = {});

/// Writes what the extension names: .html for an interactive page, .json for Model Explorer, .dot
/// or .gv, or .svg, .png, .pdf and Graphviz's other formats. All but .json, .dot and .gv run its
/// `dot` program. Creates missing folders; a failure leaves no file.
BLOCKGRAPH_API void draw(const Graph& graph, const std::filesystem::path& file,
                         const DrawOptions& options = {});

/// Writes .svg, or .json for a Chrome trace.
BLOCKGRAPH_API void draw(const Timeline& timeline, const std::filesystem::path& file);

}  // namespace blockgraph
