#pragma once

#include <unordered_map>

#include "blockgraph/lazy/checkpoint/checkpoint_frame.h"
#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Activation checkpointing for one forward, whether that runs live or from a graph.
///
/// Forward builds autograd's graph as usual. After each op of a region, the tape takes the saved
/// tensors out of the op's nodes. When backward first asks for one, all those of its region are
/// recomputed. Backward is thus the same as eager's, and sums in the same order.
///
/// The tape needs no knowledge of the ops to come. It follows memory and not tensors, so views need
/// no recomputing. An op that it cannot repeat keeps what it saved, as in eager.
class Tape {
 public:
  /// What is known of a tensor that no op on the tape made.
  struct Origin {
    /// The name is used in messages, and may be empty.
    std::string_view name;
    /// Whether the tensor's version shows every change that matters, so that it needs neither a
    /// copy nor a checksum.
    bool steady = false;
    /// Whether the tensor is an argument of forward, and so is not copied merely for being small.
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
  /// Calls `run` for one op, and takes the notes needed to repeat it. The tape must see every op
  /// from the first region on, including those outside any region. A random op must run through
  /// `draw`, and `generator` is the one that it usually draws from.
  void run(const std::shared_ptr<const NodeData>& node, std::span<const at::Tensor> inputs,
           const at::Generator& generator, Origins origins, RunNode run);

 private:
  /// What is known of one storage.
  struct Memory {
    /// This weak reference keeps the storage's address, the key in `memories_`, from being reused.
    c10::weak_intrusive_ptr<at::StorageImpl> storage;
    /// The op that can recompute what the storage holds now. It is empty if no open region can.
    Contents contents;
    std::vector<std::weak_ptr<Claim>> claims;
    std::vector<std::weak_ptr<KeptInput>> keepers;
    /// Whether an op of this forward made the storage.
    bool fresh = false;
    /// Whether the storage is older than this forward and an op has written to it. The next forward
    /// may write to it again before this one's backward, so a region that reads it takes a copy.
    bool state = false;
    /// Whether `watch_pointers` has marked the storage, and no pointer to it has been noticed
    /// since.
    bool watched = false;
  };

  Memory& memory_of(const at::Storage& storage);
  /// Returns null for a tensor without a storage, and for a storage that no op here has touched.
  Memory* find(const at::Tensor& tensor);
  /// Gives up on recomputing `memory` if a pointer to it has been handed out.
  static void notice_pointers(Memory& memory, const at::Storage& storage);
  static void pin_claims(Memory& memory);
  /// Lets go of storages in `held_` that nothing else holds, after a last check for pointers.
  void release_unheld();

  bool can_repeat(const NodeData& node, std::span<const at::Tensor> inputs) const;
  void describe_operand(TapedOp& op, size_t position, const at::Tensor& tensor, Origins origins);
  std::shared_ptr<KeptInput> keep(Memory& memory, const at::Tensor& tensor, const Origin& origin);
  void note_results(const std::shared_ptr<TapedOp>& op, std::span<const at::Tensor> outputs);
  CheckpointFrame& innermost_frame_with(const TapedOp& op) const;
  /// Replaces with a claim each tensor in `saved` that an open region can recompute.
  void drop_saved(const std::shared_ptr<const NodeData>& node, const std::shared_ptr<TapedOp>& op,
                  std::span<const SavedTensor> saved);
  void drop_saved_of_functions();

  Pointers pointers_;
  CheckpointFrame::Recompute recompute_;
  /// The open regions, the outermost first.
  std::vector<std::pair<const Scope*, std::shared_ptr<CheckpointFrame>>> frames_;
  std::unordered_map<const at::StorageImpl*, Memory> memories_;
  /// The memories that have been given `contents` since the outermost region began.
  std::vector<Memory*> recomputable_;
  /// The watched storages with claims on them, held until nothing else can write to them.
  std::vector<at::Storage> held_;
  /// The results made without grad, to which a custom Function may be about to attach its backward.
  std::vector<std::pair<WeakTensor, std::shared_ptr<const NodeData>>> without_history_;
  size_t ops_ = 0;
};

}  // namespace blockgraph::detail
