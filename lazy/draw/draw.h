#pragma once

#include <chrono>
#include <filesystem>
#include <iosfwd>
#include <optional>

#include "blockgraph/lazy/draw/profile.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph {

/// What the colours of a picture show. `kMemory` counts the results that are not views.
enum class ColorBy : uint8_t { kStage, kTime, kMemory, kMultiplyAdds };

/// Chooses what a picture shows. An interactive page opens in this state.
struct DrawOptions {
  /// Blocks this many levels down are drawn closed, and those above them as frames. The default is
  /// the deepest level that is still easy to take in.
  std::optional<int> depth = std::nullopt;
  /// Whether parameters, buffers and constants get boxes. A page and a .json file always have them.
  bool parameters = false;
  /// Whether equal layers are drawn once, and likewise the steps of a loop. Each may have weights
  /// and caches of its own.
  bool roll = true;
  /// Whether to draw every op with a plain label and no frames or tensor boxes, which is the DOT
  /// that Netron reads.
  bool flat = false;
  /// What the colours show. By default that is time if there is a profile, and otherwise the stage.
  std::optional<ColorBy> color = std::nullopt;
  /// A profile adds durations, ready times and the critical path. One of another graph is refused.
  std::optional<Profile> profile = std::nullopt;
};

/// Writes the graph in Graphviz's DOT language, with stages and checkpointing as they are set now.
BLOCKGRAPH_API void write_dot(const Graph& graph, std::ostream& stream,
                              const DrawOptions& options = {});

/// Draws the graph in the format that the file's extension names: .html for an interactive page,
/// .json for Model Explorer, .dot or .gv, or .svg, .png, .pdf and Graphviz's other formats. All but
/// .json, .dot and .gv need Graphviz's `dot` program. Missing folders are created, and a failure
/// leaves no file.
BLOCKGRAPH_API void draw(const Graph& graph, const std::filesystem::path& file,
                         const DrawOptions& options = {});

/// Draws a pipeline's timeline as .svg or, with Graphviz, as .png, or writes it as a Chrome trace
/// if the file ends in .json.
BLOCKGRAPH_API void draw(const Timeline& timeline, const std::filesystem::path& file);

/// Sets how long one run of Graphviz may take, for all pictures of this process. After that it is
/// stopped and the call throws. The default is one minute.
BLOCKGRAPH_API void set_graphviz_timeout(std::chrono::milliseconds timeout);

}  // namespace blockgraph
