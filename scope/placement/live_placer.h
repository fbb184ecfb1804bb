#pragma once

#include "blockgraph/scope/placement/candidates.h"
#include "blockgraph/scope/placement/placer.h"

namespace blockgraph::detail {

/// Places each op as it comes, where `Placer::place` also looks at the ops after it. So a call that
/// begins with ops that read no parameter is taken for that of the next block of its class, and put
/// right at its first parameter. That is good enough to cut checkpointed regions by, since a wrong
/// cut costs only memory.
class LivePlacer {
 public:
  /// `placer` observes the ops, and `root` is the scope of the call.
  LivePlacer(const ModuleIndex& index, Placer& placer, ScopePtr root);

  /// The site of the op that `placer` has observed last. Catches up on those before it.
  Site place_last();

  /// For an op with none observed before it: prefers the blocks whose modules have their address
  /// among the sorted `words`.
  void prefer_modules_among(std::span<const uintptr_t> words);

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

    int last_called = kNone;
    /// The calls between this block and the one it called last, such as a ModuleList's.
    std::vector<std::pair<int, ScopePtr>> unseen;
    /// How the call's first op was reached and whose tensor it read. A loop's next call has the
    /// same stack, and shows by doing that again.
    uint64_t first_path = 0;
    const int* first_owner = nullptr;
  };

  Site place(int number);
  bool goes_on(const Level& level, const ObservedOp& op, size_t depth) const;
  Level enter(const ObservedOp& op, size_t depth);
  /// The block that a method of the last level calls, or kNone; and whether that is a guess.
  std::pair<int, bool> choose(const ObservedOp& op, const Step& method);
  /// The scope of `block`, with calls of its ancestors up to the last level's block.
  ScopePtr unseen_scope(int block);

  const ModuleIndex& index_;
  Placer& placer_;
  Candidates candidates_;
  /// The root's, and then one for each step.
  std::vector<Level> levels_;
  std::map<std::tuple<int, int, const char*>, std::vector<int>> rivals_;
  /// For each block, how many of those before it are preferred.
  std::vector<int> preferred_before_;
  int placed_ = 0;
};

}  // namespace blockgraph::detail
