#pragma once

#include "blockgraph/blocks/erased_call.h"
#include "blockgraph/blocks/tree.h"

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
  /// Returns the call's outcome from the outputs of its graph, to which an edit may have added.
  Outcome outcome_of(std::vector<at::Tensor> outputs) const;
};

/// Runs `call` lazily. The caller must have the model to itself. Unless it `keeps_results`, the
/// shape loses its values if a tensor outlives the call. `ended` is called when forward has
/// returned.
Recording record(
    ModelView model, const Invocation& call, CaptureOptions options, bool keeps_results,
    c10::function_ref<void()> ended = [] {});

/// What the lazy runs of one model have in common when each counts as a call, as those of a
/// pipeline do. Nothing is undone after them, so they watch no members.
class LazyCalls {
 public:
  ModelView view(const Tree& tree, std::string_view operation);

  CaptureMemory memory;

 private:
  /// These are the tensors that modules held in members at the first run, so that ops are placed as
  /// in a trace.
  std::optional<ModelTensors> held_in_members_;
};

}  // namespace blockgraph::detail
