#pragma once

#include "blockgraph/lazy/checkpoint/tape.h"
#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/trace/model_tensors.h"

namespace blockgraph::detail {

/// Feeds a tape with the ops of a forward that runs for real.
class LiveCheckpointing {
 public:
  /// `arguments` has, for each of the call's, the tensor that it is, or null. `around` may
  /// be empty.
  LiveCheckpointing(const ModelTensors& model, std::span<const at::Tensor* const> arguments,
                    CheckpointFrame::Recompute around);

  /// Replaces the arguments on `stack` with the op's results.
  void run(const c10::OperatorHandle& op, Stack& stack, Site site);
  /// Ends the open regions, while forward's results are still alive.
  void finish() { tape_.enter({}); }

 private:
  Tape::Origin origin_of(const at::Tensor& tensor);

  std::unordered_map<const at::StorageImpl*, const ModelTensor*> model_by_storage_;
  std::unordered_map<const at::StorageImpl*, std::string> argument_names_;
  Tape tape_;
  /// The scope of the previous op.
  ScopePtr scope_;
};

}  // namespace blockgraph::detail
