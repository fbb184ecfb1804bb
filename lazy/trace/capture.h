#pragma once

#include "blockgraph/lazy/trace/assignments.h"
#include "blockgraph/lazy/trace/recorder.h"

namespace blockgraph::detail {

/// What tracing needs to know of a model.
struct ModelView {
  const ModuleIndex* index = nullptr;
  /// What the root's scope inherits from.
  ScopePtr outer;
  ModelTensors tensors;
  std::vector<at::Tensor> registered;
  std::vector<Region> regions;
};

/// One traced call.
struct Capture {
  Graph graph;
  Assignments assignments;
  MemberGuard members;
  std::vector<UnreadTensor> unread;
  /// The block where forward changed C++ state that cannot be put back. The trace then stands for
  /// the one call that has half happened.
  std::optional<std::string> changed_state;
};

struct CaptureOptions {
  /// Whether attention's `equal(query, key)` may be taken as false without computing either.
  bool assume_unequal = true;
  /// Records as if every tensor were on this device.
  std::optional<at::Device> device;
};

/// Returns the outputs, and puts `GraphData::output_names` in its second argument.
using TracedCall =
    c10::function_ref<std::vector<at::Tensor>(std::vector<at::Tensor>, std::vector<std::string>&)>;

/// Records `call` on lazy stand-ins for `inputs`, and leaves the model as it was, also on a throw.
Capture capture(ModelView model, std::span<const at::Tensor> inputs,
                std::span<const std::string> names, TracedCall call, const CaptureOptions& options);

}  // namespace blockgraph::detail
