#pragma once

#include <unordered_map>

#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/tensor/backup.h"

namespace blockgraph::detail {

/// Compares one run of a traced graph with one eager forward, op by op and bit for bit. It keeps a
/// hash of each result, and no tensor.
class Verification final : public LiveWatcher {
 public:
  /// Runs the graph on `inputs`, and leaves the model as it was. The generators are then set to
  /// draw the same numbers again.
  Verification(const Runner& traced, std::span<const at::Tensor> inputs);

  /// For an edited form of that graph: throws unless its first `results` outputs are within
  /// rounding of the traced graph's. The model stays as it is.
  void check_edited(const Runner& edited, size_t results) const;

  /// Runs an op of the eager forward as it is, without checkpointing.
  void on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) override;
  /// Puts back the tensors that the eager forward wrote to, and the generators that it drew from.
  void undo_eager();
  /// Throws, naming the first node that differs, unless the eager forward and its `results` agree.
  void check_eager(std::span<const at::Tensor> results) const;

 private:
  struct Step {
    c10::OperatorHandle op;
    uint64_t hash = 0;
  };

  const Runner& traced_;
  const GraphData& graph_;
  std::span<const at::Tensor> inputs_;
  std::vector<at::Tensor> outputs_;
  /// A checksum of the results of each node that computes something.
  std::vector<std::pair<NodeId, uint64_t>> replayed_;
  std::vector<Step> eager_;
  /// The storages that the eager forward has made, and so need no backup.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<at::StorageImpl>> made_;
  std::vector<Backup> backups_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace blockgraph::detail
