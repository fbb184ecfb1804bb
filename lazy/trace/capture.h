#pragma once

#include "blockgraph/lazy/trace/members.h"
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

/// What a replay does to a Tensor member once its graph has run.
struct Assignment {
  at::Tensor* member = nullptr;
  /// A position among the graph's outputs; nullopt clears the member.
  std::optional<size_t> output;
};

/// A tensor of one of the user's modules that no op read. Forward may still have read its sizes, or
/// its data through a pointer.
class UnreadTensor {
 public:
  explicit UnreadTensor(const at::Tensor& tensor);
  bool has_changed() const;

 private:
  WeakTensor tensor_;
  std::pair<const at::StorageImpl*, int64_t> state_;
};

/// One traced call.
struct Capture {
  Graph graph;
  std::vector<Assignment> assignments;
  MemberGuard members;
  std::vector<UnreadTensor> unread;
  /// Why the graph cannot be replayed, with the block, the line and a remedy.
  std::optional<std::string> refusal;
  /// The block where forward changed C++ state that cannot be put back. The trace then stands for
  /// the one call that has half happened.
  std::optional<std::string> changed_state;
};

using TracedCall = c10::function_ref<std::vector<at::Tensor>(std::vector<at::Tensor>)>;

/// Records `call` on lazy stand-ins for `inputs`, and leaves the model as it was, also on a throw.
Capture capture(ModelView model, std::span<const at::Tensor> inputs,
                std::span<const std::string> names, TracedCall call, bool assume_unequal);

}  // namespace blockgraph::detail
