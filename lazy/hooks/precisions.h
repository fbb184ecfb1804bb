#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/hooks/hook_table.h"

namespace blockgraph::detail {

/// Applies the blocks' precisions to one forward, live or lazy. The root's is plain autocast around
/// the call, and needs no placement. Where another block has a precision, each op is run through
/// `around`.
class Precisions {
 public:
  /// `table` may be null. Throws if a block computes in int8 and grad mode is on.
  Precisions(const ModuleIndex& index, const HookTable* table);
  Precisions(const Precisions&) = delete;
  Precisions& operator=(const Precisions&) = delete;
  ~Precisions();

  /// Has `run` run an op in this `precision`, or in that of the model's caller if it is unset.
  void around(const c10::OperatorHandle& op, Stack& stack, std::optional<at::ScalarType> precision,
              c10::function_ref<void()> run);
  /// Returns the precision of the op that this thread is running.
  static at::ScalarType current();

  /// While one lives, bfloat16 on the CPU is left to the serving engine, whose tensors stay
  /// float32.
  class Serving {
   public:
    Serving();
    Serving(const Serving&) = delete;
    Serving& operator=(const Serving&) = delete;
    ~Serving();

   private:
    bool was_serving_;
  };

 private:
  using Autocast = decltype(Modes::autocast);
  Autocast autocast_for(std::optional<at::ScalarType> precision) const;
  /// Autocast's cache of cast weights knows nothing of dtypes, so this empties it when those
  /// change.
  void prepare_cache(const Autocast& autocast);

  Precisions* outer_ = nullptr;
  at::ScalarType current_ = at::kFloat;
  /// Autocast as the caller has it, as forward finds it, and as it was when weights were last cast.
  Autocast of_caller_{}, between_ops_{}, cached_{};
  /// Autocast for the block of the op that is running.
  Autocast of_op_{};
  /// Whether blocks differ in their precision, and whether one of them has 16 bits.
  bool is_mixed_ = false, narrows_ = false;
  /// Whether the caller is a block of another model, which tells its precision only at each op.
  bool follows_outer_ = false;
  /// This is empty if no block has a precision.
  std::optional<ModesGuard> modes_;
};

}  // namespace blockgraph::detail
