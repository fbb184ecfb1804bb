#pragma once

#include <map>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/scope/placement/attribution.h"
#include "blockgraph/scope/placement/candidates.h"
#include "blockgraph/scope/placement/loop_cuts.h"

namespace blockgraph::detail {

/// Consecutive ops that share their steps before `depth`.
struct Group {
  size_t begin, end, depth;
};

/// A choice among blocks that nothing but order tells apart.
struct RoundRobin {
  Doubt blocks;
  size_t next = 0;
  /// Whether the source line, or libtorch's known order, vouches for the list.
  bool vouched = false;
};

/// What is known about one running call of a block.
struct Activation {
  int block = 0;
  int call = 0;
  /// One past the last op of this call.
  size_t end = 0;
  /// The block's own methods that are on the stack.
  std::vector<uint64_t> methods;
  /// Calls with no frame of their own, such as a ModuleList's, each with its first op.
  std::vector<std::pair<int, size_t>> unseen;
  /// The calls of blocks that this one only reaches through, by the call around each and its block.
  /// Such a block has one call, however often it is come back to.
  std::map<std::pair<int, int>, int> reached;
  std::unordered_set<int> called;
  int last_called = kNone;
  std::map<std::tuple<int, bool, const char*>, RoundRobin> round_robins;
  std::map<std::pair<int, int>, Doubt> windows;
  /// The blocks whose name a calling line has spelled.
  std::unordered_set<int> spelled;
  /// The blocks without tensors that each call site could call.
  mutable std::map<std::pair<int, const char*>, std::vector<int>> tensorless;
  /// Calls that only their class placed.
  std::vector<std::pair<int, const Step*>> unvouched;
};

struct Choice {
  int block = kNone;
  Doubt doubt;
  bool vouched = true;
};

/// The state of one `attribute`.
class Attributor {
 public:
  Attributor(const Outline& outline, std::span<const ObservedOp> ops);
  Attribution run() &&;

 private:
  using Kind = Outline::Kind;

  const Outline::Block& at(int block) const { return outline_.blocks[block]; }
  const Step& step_of(const Group& group) const { return ops_[group.begin].steps[group.depth]; }
  static Group inside(const Group& group) { return {group.begin, group.end, group.depth + 1}; }

  // attribution.cpp: the walk down the steps.
  void activate(int call, const Group& group, const Step* method);
  void walk(Activation& act, const Group& all);
  void enter_region(Activation& act, const Group& group);
  void enter_guard(Activation& act, const Group& group);
  void enter_method(Activation& act, const Group& group);
  /// Hands ops that read no tensor to the next children of a Sequential; false in any other block.
  bool enter_sequence(Activation& act, const Group& group, std::span<const Run> runs);
  void place_op(Activation& act, const Group& group);
  int add_call(Attribution::Call call);
  /// The call of `block` that is implied between the caller and something seen inside `block`.
  int unseen_call(Activation& act, int block, size_t op);
  int call_block(Activation& act, const Choice& choice, size_t op);

  // attribution_choice.cpp: which block a method belongs to.
  /// Tells a block's helper or base class from a child of the same class.
  bool is_own_method(const Activation& act, const Group& group,
                     std::span<const std::vector<int>> anchors) const;
  ptrdiff_t count_frames_of(int block, std::span<const Step> steps) const;
  int count_matches_below(int block, const Step& method, const ObservedOp& op) const;
  /// Several blocks can hold one tensor: tied weights, or the paths of a shared module.
  Choice choose_holder(Activation& act, const Group& group, const Run& run) const;
  /// The blocks without tensors that the call site of `method` could call.
  std::vector<int> tensorless_callees(const Activation& act, const Step& method) const;
  /// The first of `blocks` after the one that was called last, as a loop would come to it.
  static Choice choose_next(const Activation& act, std::span<const int> blocks);
  Choice choose_by_class(Activation& act, const Group& group);
  /// A module that its caller holds without registering it, found by the tensors that it reads.
  int holder_elsewhere(const Activation& act, const Group& group) const;
  /// The next child of `parent` that matches, where the order of calls is known.
  int next_in_order(const Activation& act, int parent, const Step& method) const;
  /// A subclass of Sequential may call its children in any order, unless it leaves that to its
  /// base.
  Doubt doubt_order(const Activation& act, const Group& group) const;
  RoundRobin make_round_robin(const Activation& act, const Step& method, bool foreign) const;
  static Choice take_turn(const Activation& act, RoundRobin& round_robin);
  /// Marks the ops of an anchored run that the call before or after it could have made.
  void doubt_borders(const Group& group, std::span<const Run> runs, size_t r, int block);
  /// Revises doubts with what only the whole call shows: which children were seen to run.
  void settle_doubts(Activation& act);

  // attribution_opaque.cpp: the same where debug info is lacking.
  // Without debug info, control may be anywhere on the way from the block that was last seen to the
  // one that is seen next. The two ends of that way are a window.
  std::pair<int, int> window(const Activation& act, const Group& group) const;
  /// The blocks up from `from` and then down to `to`.
  std::vector<int> way(int from, int to) const;
  Choice choose_in_window(Activation& act, const Step& method, int from, int to) const;
  /// The block below the caller whose tensor `op` reads and whose forward may have been inlined.
  int inlined_owner(const Activation& act, const ObservedOp& op) const;
  void place_by_dataflow(Activation& act, const Group& group);
  /// A block can only use what it made or was given, which is how a residual add gets out of the
  /// branch that it closes.
  int innermost_with_inputs(const Activation& act, size_t op) const;

  const Outline& outline_;
  std::span<const ObservedOp> ops_;
  Candidates candidates_;
  /// For each op, the first op from it on that reads a block's tensor.
  std::vector<size_t> next_anchored_;
  std::unordered_map<int, size_t> last_reader_;
  Attribution result_;
};

}  // namespace blockgraph::detail
