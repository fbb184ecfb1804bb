#pragma once

#include "blockgraph/lazy/trace/capture.h"

// What a lazy run of forward has left in the model, and in whatever else it could reach.
namespace blockgraph::detail {

struct SideEffects {
  /// Whether the members have been put back. If not, forward's C++ effects stay.
  bool undone = false;
  /// What forward does that a replay cannot repeat, if anything. It continues "forward ".
  std::optional<std::string> unrepeatable;
  std::vector<Assignment> assignments;
  std::vector<Survivor> survivors;
  MemberGuard members;
  /// These two are as in `Capture`.
  std::vector<const void*> changed;
  Members::Changes changes;
};

/// Called once forward has ended and its arguments and results are gone. Puts back all that it did
/// to the members, or none of it. Adds the tensors that it stored to the graph's outputs, and tells
/// each value that no op made where a replay finds it.
SideEffects settle_side_effects(Recorder& recorder, Members members, const ModelView& model,
                                const CaptureOptions& options);

}  // namespace blockgraph::detail
