#pragma once

#include <unordered_map>

#include "blockgraph/lazy/checkpoint/checkpoint_frame.h"
#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Activation checkpointing for one forward, be that replayed or run for real.
///
/// Forward builds autograd's graph as usual. After each op of a region, the tape takes the saved
/// tensors out of the op's nodes, and the first that backward asks for recomputes those of its
/// region. Backward is thus the very one of eager, and sums in the same order.
///
/// The tape needs no knowledge of the ops to come. It follows memory and not tensors, so views need
/// no recomputing. An op that it cannot repeat keeps what it saved, as in eager.
class Tape {
 public:
  /// What is known of a tensor that no op on the tape made.
  struct Origin {
    /// The name is used in messages, and may be empty.
    std::string_view name;
    /// Whether its version shows every change that matters.
    bool steady = false;
    /// Whether it is the caller's, and so is not copied merely for being small.
    bool argument = false;
  };
  /// Gives the origin of the op's input at a position.
  using Origins = c10::function_ref<Origin(size_t)>;

  /// Whether C++ code runs between the ops, and may write to tensors through pointers.
  enum class Pointers : uint8_t { kNone, kWatched };

  explicit Tape(
      Pointers pointers, CheckpointFrame::Recompute recompute = [](auto work) { work(); });
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  /// Says which regions the next ops are in, the outermost first. A region goes on for as long as
  /// the same Scope object stands for it.
  void enter(std::span<const ScopePtr> regions);
  /// Has to see every op from the first region on, also those outside any. A random one must run
  /// through `draw`, and `generator` is the one that it usually draws from.
  void run(const std::shared_ptr<const NodeData>& node, std::span<const at::Tensor> inputs,
           const at::Generator& generator, Origins origins, RunNode run);

 private:
  /// What is known of one storage.
  struct Memory {
    /// Keeps the address, which is the key, from being reused.
    c10::weak_intrusive_ptr<at::StorageImpl> storage;
    /// Empty unless the open regions can recompute what it holds now.
    Contents contents;
    std::vector<std::weak_ptr<Claim>> claims;
    std::vector<std::weak_ptr<KeptInput>> keepers;
    /// Whether an op of this forward made it.
    bool fresh = false;
    /// Whether it is older than that and an op has written to it, which the next forward may do
    /// again before this one's backward.
    bool state = false;
    /// Whether no pointer to it has been handed out.
    bool watched = false;
  };

  Memory& memory_of(const at::Storage& storage);
  /// Null for a tensor without a storage, and for a storage that no op here has touched.
  Memory* find(const at::Tensor& tensor);
  /// Gives up on recomputing `memory` if a pointer to it has been handed out.
  static void notice_pointers(Memory& memory, const at::Storage& storage);
  static void pin_claims(Memory& memory);
  void release_unheld();

  bool can_repeat(const NodeData& node, std::span<const at::Tensor> inputs) const;
  void describe_operand(TapedOp& op, size_t position, const at::Tensor& tensor, Origins origins);
  std::shared_ptr<KeptInput> keep(Memory& memory, const at::Tensor& tensor, const Origin& origin);
  void note_results(const std::shared_ptr<TapedOp>& op, std::span<const at::Tensor> outputs);
  CheckpointFrame& innermost_frame_with(const TapedOp& op) const;
  void drop_saved(const std::shared_ptr<const NodeData>& node, const std::shared_ptr<TapedOp>& op,
                  std::span<const SavedTensor> saved);
  void drop_saved_of_functions();

  Pointers pointers_;
  CheckpointFrame::Recompute recompute_;
  /// The open regions, the outermost first.
  std::vector<std::pair<const Scope*, std::shared_ptr<CheckpointFrame>>> frames_;
  std::unordered_map<const at::StorageImpl*, Memory> memories_;
  /// The memories that have had contents since the outermost region began.
  std::vector<Memory*> recomputable_;
  /// The watched storages with claims on them, held until nothing else can write to them.
  std::vector<at::Storage> held_;
  /// The results made without grad, which a custom Function may be about to give its backward.
  std::vector<std::pair<WeakTensor, std::shared_ptr<const NodeData>>> without_history_;
  size_t ops_ = 0;
};

}  // namespace blockgraph::detail
