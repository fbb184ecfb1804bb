#pragma once

#include "blockgraph/lazy/trace/capture.h"

// What a lazy run of forward has left in the model, and in whatever else it could reach.
namespace blockgraph::detail {

/// The model's members and its parameters' gradients, as they are before a lazy run.
struct Watch {
  /// Takes the registered tensors out of `model`, so that their references can be counted.
  explicit Watch(ModelView& model);

  std::optional<Members> members;
  /// Each is a write that has no `after` yet.
  std::vector<MemberChanges::Write> gradients;
};

struct SideEffects {
  /// Whether the members have been put back. If not, forward's C++ effects stay.
  bool undone = false;
  /// What forward does that its graph cannot repeat, if anything. It continues "forward ".
  std::optional<std::string> unrepeatable;
  std::vector<Assignment> assignments;
  std::vector<Survivor> survivors;
  /// These two are as in `Capture`.
  std::vector<const void*> changed;
  MemberChanges changes;
};

/// Called once forward has ended and its arguments and results are gone. Puts back all that it did
/// to the members, or none of it. Adds the tensors that it stored to the graph's outputs, and tells
/// each value that no op made where a run of the graph finds it.
SideEffects settle_side_effects(Recorder& recorder, Watch watch, const ModelView& model,
                                const CaptureOptions& options);

}  // namespace blockgraph::detail
