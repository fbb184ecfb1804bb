#pragma once

#include "blockgraph/blocks/trace_cache.h"
#include "blockgraph/lazy/trace/capture.h"

namespace blockgraph::detail {

/// One lazy run of a call: its graph, and the C++ values around its tensors.
struct Recording {
  Capture capture;
  /// The call's outcome with its tensors taken out.
  Outcome shape;
  /// How many of the graph's outputs go into `shape`.
  size_t results = 0;
  /// The names of those outputs: "output" and its parts, and then any arguments that were changed.
  std::vector<std::string> names;

  const GraphData& data() const { return GraphAccess::data(capture.graph); }
};

/// Runs `call` lazily. The caller must have the model to itself. Unless it `keeps_results`, the
/// shape loses its values if a tensor outlives the call. `ended` is called when forward has
/// returned.
Recording record(
    ModelView model, const Invocation& call, CaptureOptions options, bool keeps_results,
    c10::function_ref<void()> ended = [] {});

}  // namespace blockgraph::detail
