#pragma once

#include <c10/util/flat_hash_map.h>

#include "blockgraph/blocks/train/synced_norms.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/live/op_log.h"
#include "blockgraph/lazy/pipeline/step.h"
#include "blockgraph/lazy/pipeline/step_gradients.h"
#include "blockgraph/lazy/tensor/backup.h"

namespace blockgraph::detail {

/// Sees the ops of the forwards of one live step. It keeps what they overwrite, finds the trainable
/// tensors that come from outside the model, and writes the ops down for the checks of a split.
class StepWatch final : public LiveWatcher {
 public:
  /// A tensor that requires grad and that the function was neither given nor has made.
  struct Outside {
    at::Tensor tensor;
    /// The leaf that ops get in its place. It is `tensor` itself unless that has a history.
    at::Tensor leaf;
  };

  /// With a `device`, operands that forward has left on the CPU are copied there. If the batch
  /// `is_split`, the ops are placed and logged. If it is split or the loss `is_scaled`, backward
  /// stops at the results of earlier computations.
  StepWatch(const SyncedNorms& norms, std::optional<at::Device> device, bool is_split,
            bool is_scaled);

  /// Marks a tensor as not from outside. Returns false if it was marked already.
  bool know(const at::Tensor& tensor) { return known_.insert(tensor.unsafeGetTensorImpl()).second; }
  /// Is called before the forward of `batch`, whose `targets` and `written` this fills in.
  void begin(MicroBatch& batch, bool counts_targets);
  /// Is called after each forward. Returns that forward's ops if the batch is split.
  std::optional<GraphData> end(std::span<const at::Tensor> outputs);
  /// Returns a function that fills in the blocks and lines of `graph`, which `end` has just
  /// returned.
  std::function<void()> placer_of(GraphData& graph);

  /// Returns the tensors from outside that have been found since this was last called.
  std::vector<Outside> take_outside() { return std::exchange(outside_, {}); }
  bool has_written(const at::Tensor& tensor) const;
  /// Whether a guard has named a stage other than the first.
  bool has_seen_stages() const { return has_seen_stages_; }
  /// Puts back what the forwards have written. A write that only the first of several forwards made
  /// stays, since it belongs to a one-time setup whose C++ flag stays set. The storages in
  /// `statistics`, which are those of norms, are always put back.
  void roll_back(const std::unordered_set<const at::StorageImpl*>& statistics) const;

 private:
  struct Written {
    Backup backup;
    /// The last forward that wrote to it.
    int forward;
    const at::StorageImpl* storage;
  };

  void on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) override;
  void on_guard(const Scope& scope) override { has_seen_stages_ |= scope.config().stage_id() > 0; }

  /// Replaces the op's CPU operands with copies on the device. Returns each operand that the op
  /// writes to together with its copy, so that the result can be copied back.
  Gradients bring_operands(const c10::OperatorHandle& op, Stack& stack) const;
  void find_outside(Stack& stack);
  void before_write(const at::Tensor& tensor);

  const SyncedNorms& norms_;
  std::optional<at::Device> device_;
  /// Nodes with a lower number are those of an earlier computation, which backward must not reach.
  uint64_t first_history_ = 0;
  int graph_task_;

  /// The addresses of the tensors that are not from outside, and of the storages that the step's
  /// ops have made. An address may stay here after it is freed. That is harmless, since whatever
  /// reuses it is also newer than the step.
  ska::flat_hash_set<const void*> known_;
  std::vector<Outside> outside_;
  std::unordered_map<const at::TensorImpl*, Outside> with_history_;
  std::vector<Written> written_;
  /// The positions in `written_`, by storage, offset and number of elements.
  std::map<std::tuple<const void*, int64_t, int64_t>, size_t> written_at_;
  std::unordered_set<const void*> written_addresses_;
  bool has_seen_stages_ = false;

  /// How many forwards have ended.
  int forwards_ = 0;
  MicroBatch* batch_ = nullptr;
  bool counts_targets_ = false;
  /// How many custom ops are running, of which only the outermost is logged.
  int custom_ops_ = 0;
  std::optional<OpLog> log_;
  /// For each logged node, the number of its op.
  std::vector<int> numbers_;
};

}  // namespace blockgraph::detail
