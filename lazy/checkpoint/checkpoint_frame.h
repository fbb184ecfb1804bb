#pragma once

#include <mutex>

#include "blockgraph/lazy/checkpoint/kept_input.h"
#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/graph/kernel_settings.h"
#include "blockgraph/lazy/tensor/history.h"

// What a checkpointed forward leaves behind for its backward. Autograd's nodes own the claims, a
// claim owns the op that made its tensor, and an op owns all that it read. So whatever backward has
// no more use for is freed by itself.
namespace blockgraph::detail {

struct TapedOp;
class Claim;
using ClaimPtr = std::shared_ptr<Claim>;

/// The bytes of one storage as an op left them.
struct Contents {
  std::shared_ptr<const TapedOp> op;
  /// Among the op's inputs and then its outputs. Past those come the tensors that only the op's
  /// insides know, such as a dropout's mask.
  size_t position = 0;
};

/// One run of an op, with all that it takes to run it again.
struct TapedOp {
  struct Operand {
    at::Tensor layout;
    GradFlags flags;
    bool written = false;
    /// The first of the op's inputs that is this very tensor.
    size_t first = 0;
    /// Either an earlier op of the outermost region made the memory, or it is kept.
    Contents made;
    std::shared_ptr<KeptInput> kept;
    /// Set if that op lies before the innermost region, so that one further out recomputes it.
    ClaimPtr claim;
  };

  TapedOp() = default;
  TapedOp(const TapedOp&) = delete;
  TapedOp& operator=(const TapedOp&) = delete;
  ~TapedOp();

  std::shared_ptr<const NodeData> node;
  /// Counts the ops of one forward.
  size_t number = 0;
  std::vector<Operand> operands;
  /// The layout of each output that has new memory; undefined for the others.
  std::vector<at::Tensor> results;
  size_t inner_tensors = 0;
  /// For a random op, the generator as it began.
  at::Generator draws;
};

/// One run of one checkpointed region.
class CheckpointFrame : public std::enable_shared_from_this<CheckpointFrame> {
 public:
  /// Is handed each recomputation, to run it.
  using Recompute = std::function<void(c10::function_ref<void()>)>;

  /// `begin` is the number of the region's first op.
  CheckpointFrame(ScopePtr scope, size_t begin, Recompute runner)
      : scope_(std::move(scope)), begin_(begin), runner_(std::move(runner)) {}

  size_t begin() const { return begin_; }
  const KernelSettings& settings() const { return settings_; }

  /// A claim for autograd on `saved`, which lies in `contents`.
  ClaimPtr claim_saved(Contents contents, const at::Tensor& saved);
  /// A claim for an inner region on one of its inputs.
  ClaimPtr claim_input(Contents contents);

 private:
  friend class Claim;
  class Recomputation;

  /// Gives every claim that is still wanted its memory.
  void recompute();

  ScopePtr scope_;
  size_t begin_;
  Recompute runner_;
  KernelSettings settings_;
  std::vector<std::weak_ptr<Claim>> claims_;
  std::mutex mutex_;
};

/// Memory that has been let go, and that its frame recomputes when it is taken.
class Claim {
 public:
  /// The saved tensor, for a claim of autograd's.
  at::Tensor take();
  /// Holds on to the tensor's own memory after all. That is about to change, or may have, and
  /// eager's backward would see the change.
  void pin();

 private:
  friend class CheckpointFrame;
  at::Storage take_memory();

  std::shared_ptr<CheckpointFrame> frame_;
  Contents contents_;
  /// Undefined for an inner region's input.
  at::Tensor layout_;
  /// For as long as something else holds the saved tensor's memory, it needs no recomputing.
  c10::weak_intrusive_ptr<at::StorageImpl> original_{c10::intrusive_ptr<at::StorageImpl>()};
  at::Storage memory_;
  /// Whether `memory_` stays once it has been taken.
  bool lasts_ = false;
};

}  // namespace blockgraph::detail
