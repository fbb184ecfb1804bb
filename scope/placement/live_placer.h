#pragma once

#include "blockgraph/scope/placement/candidates.h"
#include "blockgraph/scope/placement/placer.h"

namespace blockgraph::detail {

/// Places each op as it comes, where `Placer::place` also looks at the ops after it. So a call that
/// begins with ops that read no parameter is taken for that of the next block of its class, and put
/// right at its first parameter. That is good enough to cut checkpointed regions by, since a wrong
/// cut costs only memory. Where a block `matters`, it looks for more evidence and reports doubts.
class LivePlacer {
 public:
  /// A run of a block's method. A block that is only reached through has none.
  struct Call {
    int block = 0;
    /// No other call of this forward has this number.
    int serial = 0;
  };
  /// A block that may be running in place of the one that was chosen, or may not be running at all.
  struct Doubted {
    int block = 0;
    bool includes_parts = true;
  };

  /// `placer` observes the ops, and `root` is the scope of the call.
  LivePlacer(const ModuleIndex& index, Placer& placer, ScopePtr root);

  /// The site of the op that `placer` has observed last. Catches up on those before it.
  Site place_last();
  /// The calls around that op, the outermost first, and what is in doubt about them.
  std::span<const Call> calls() const { return calls_; }
  std::span<const Doubted> doubts() const { return doubts_; }

  /// For an op with none observed before it: prefers the blocks whose modules have their address
  /// among the sorted `words`.
  void prefer_modules_among(std::span<const uintptr_t> words);

  /// If it is set, it tells the blocks for which a wrong choice would change a result. Each op then
  /// has to be placed while its stack is still there.
  std::function<bool(int block)> matters;

 private:
  /// One step of the stack that led to the previous op.
  struct Level {
    uint64_t call = 0, function = 0;
    int block = 0;
    ScopePtr scope;
    /// The level at which `block` was entered, which holds what follows here.
    size_t home = 0;
    /// Whether the block was chosen among several by their order alone.
    bool guessed = false;
    /// Whether this is the forward of libtorch's Sequential, which calls its children in order.
    bool is_sequence = false;

    int serial = 0;
    int last_called = kNone;
    /// The calls between this block and the one it called last, such as a ModuleList's.
    std::vector<std::pair<int, ScopePtr>> unseen;
    /// How the call's first op was reached and whose tensor it read. A loop's next call has the
    /// same stack, and shows by doing that again.
    uint64_t first_path = 0;
    /// The same by instructions, which differ for two ops on one line and in an unrolled loop.
    uint64_t first_instructions = 0;
    const int* first_owner = nullptr;
    /// Whether an op of the call has read a tensor of the block, and whether the last one has.
    bool was_anchored = false, is_anchored = false;
    /// The line and the statement in the block's method that led to the last op.
    uint32_t line = 0, statement = 0;
    /// The first and the last call that the method has made.
    uint64_t first_call = 0, last_call = 0;
  };

  Site place(int number);
  /// Whether `op` continues the call that its step at `depth` has led to so far.
  bool goes_on(const ObservedOp& op, size_t depth);
  /// Does the same for an op whose tensors do not rule that call out. A loop around the call gives
  /// the next one the same stack.
  bool goes_on_in_loop(const ObservedOp& op, size_t depth);
  /// The blocks that the level at `depth` could call by `method`, whatever they read.
  const std::vector<int>& rivals_for(size_t depth, const Step& method);
  /// The child that the Sequential of the level at `depth` would call next by `method`, or kNone.
  int next_child(size_t depth, const Step& method) const;
  Level enter(const ObservedOp& op, size_t depth);
  /// The block that a method of the last level calls, or kNone; and whether that is a guess.
  std::pair<int, bool> choose(const ObservedOp& op, const Step& method);
  std::pair<int, bool> pick(std::span<const int> blocks);
  /// Returns the one of `blocks` whose module has its address on the stack, or kNone.
  int find_on_stack(std::span<const int> blocks, int previous);
  /// The scope of `block`, with calls of its ancestors up to the last level's block. Those may be
  /// running unseen if the step is `opaque`.
  ScopePtr unseen_scope(int block, bool opaque);

  const ModuleIndex& index_;
  Placer& placer_;
  Candidates candidates_;
  /// The root's, and then one for each step.
  std::vector<Level> levels_;
  std::vector<Call> calls_;
  std::vector<Doubted> doubts_;
  std::map<std::tuple<int, int, const char*>, std::vector<int>> rivals_;
  /// For each block, how many of those before it are preferred.
  std::vector<int> preferred_before_;
  /// The blocks whose addresses are on the present op's stack, once those have been asked for.
  std::optional<std::vector<int>> on_stack_;
  int placed_ = 0, serials_ = 0;
};

}  // namespace blockgraph::detail
