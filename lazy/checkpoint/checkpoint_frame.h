#pragma once

#include <mutex>

#include "blockgraph/lazy/checkpoint/kept_input.h"
#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/graph/kernel_settings.h"
#include "blockgraph/lazy/tensor/history.h"

// What a checkpointed forward leaves behind for its backward. Autograd's nodes own the claims, a
// claim owns the op that made its tensor, and an op owns all that it read. So whatever backward no
// longer needs is freed without any bookkeeping.
namespace blockgraph::detail {

struct TapedOp;
class Claim;
using ClaimPtr = std::shared_ptr<Claim>;

/// Names the bytes of one storage as a certain op left them.
struct Contents {
  std::shared_ptr<const TapedOp> op;
  /// A position among the op's inputs, followed by its outputs, followed by the tensors that it
  /// saved besides those, such as a dropout's mask.
  size_t position = 0;
};

/// One run of an op, with all that it takes to run it again.
struct TapedOp {
  struct Operand {
    at::Tensor layout;
    GradFlags flags;
    bool written = false;
    /// The position of the op's first input that is the same tensor as this one.
    size_t first = 0;
    /// Only one of these two is set: `made` if an earlier op of the outermost region made the
    /// memory, and otherwise `kept`.
    Contents made;
    std::shared_ptr<KeptInput> kept;
    /// Is set if the op in `made` lies before the innermost region, so that an enclosing region
    /// recomputes it.
    ClaimPtr claim;
  };

  TapedOp() = default;
  TapedOp(const TapedOp&) = delete;
  TapedOp& operator=(const TapedOp&) = delete;
  ~TapedOp();

  std::shared_ptr<const NodeData> node;
  /// The op's position among all ops on the tape.
  size_t number = 0;
  bool has_fast_kernels = false;
  std::vector<Operand> operands;
  /// The layout of each output that has new memory; undefined for the others.
  std::vector<at::Tensor> results;
  /// How many tensors autograd saved that are neither inputs nor outputs.
  size_t inner_tensors = 0;
  /// For a random op, a copy of its generator from before it drew.
  at::Generator draws;
};

/// One run of one checkpointed region. When backward first needs a tensor that the region dropped,
/// the frame recomputes all that are still claimed.
class CheckpointFrame : public std::enable_shared_from_this<CheckpointFrame> {
 public:
  /// Is given each recomputation and must run it. A caller can wrap it, for example to time it.
  using Recompute = std::function<void(c10::function_ref<void()>)>;

  /// `begin` is the number of the region's first op.
  CheckpointFrame(ScopePtr scope, size_t begin, Recompute runner)
      : scope_(std::move(scope)), begin_(begin), runner_(std::move(runner)) {}

  size_t begin() const { return begin_; }
  const KernelSettings& settings() const { return settings_; }

  /// Returns a claim that stands in for the tensor `saved`, whose memory is `contents`, in one of
  /// autograd's nodes.
  ClaimPtr claim_saved(Contents contents, const at::Tensor& saved);
  /// Returns a claim by which an inner region gets one of its inputs from this one.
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
  /// Returns the saved tensor, and recomputes it if need be. The claim must be from `claim_saved`.
  at::Tensor take();
  /// Keeps the saved tensor's own memory and gives up recomputing it. This is for memory that is
  /// about to change or may have changed, since eager's backward would see that change.
  void pin();

 private:
  friend class CheckpointFrame;
  at::Storage take_memory();

  std::shared_ptr<CheckpointFrame> frame_;
  Contents contents_;
  /// The saved tensor's layout. It is undefined in a claim from `claim_input`.
  at::Tensor layout_;
  /// For as long as something else holds the saved tensor's memory, it needs no recomputing.
  c10::weak_intrusive_ptr<at::StorageImpl> original_{c10::intrusive_ptr<at::StorageImpl>()};
  at::Storage memory_;
  /// Whether `memory_` stays once it has been taken.
  bool lasts_ = false;
};

}  // namespace blockgraph::detail
