#include "blockgraph/scope/attribution.h"

#include <algorithm>
#include <map>
#include <range/v3/action/sort.hpp>
#include <range/v3/action/unique.hpp>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/scope/candidates.h"
#include "blockgraph/scope/loop_cuts.h"

namespace blockgraph::detail {
namespace {

using Kind = Outline::Kind;

/// Consecutive ops that share their steps before `depth`.
struct Group {
  size_t begin, end, depth;
};

/// A choice among blocks that nothing but order tells apart.
struct Rota {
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
  /// Its own methods that are on the stack.
  std::vector<uint64_t> methods;
  /// Calls with no frame of their own, such as a ModuleList's, each with its first op.
  std::vector<std::pair<int, size_t>> unseen;
  std::unordered_set<int> called;
  int last_called = kNone;
  std::map<std::tuple<int, bool, const char*>, Rota> rotas;
  std::map<std::pair<int, int>, Doubt> windows;
  /// Calls that only their class placed.
  std::vector<std::pair<int, const Step*>> unvouched;
};

struct Choice {
  int block = kNone;
  Doubt doubt;
  bool vouched = true;
};

Doubt doubt_of(std::vector<int> blocks) {
  return std::make_shared<std::vector<int>>(std::move(blocks) | ranges::actions::sort |
                                            ranges::actions::unique);
}

std::vector<bool> named_classes(const Outline& outline, std::span<const ObservedOp> ops) {
  std::vector<bool> named(outline.classes.size());
  for (const ObservedOp& op : ops) {
    for (const Step& step : op.steps) {
      if (step.class_id >= 0) named[step.class_id] = true;
    }
  }
  return named;
}

class Attributor {
 public:
  Attributor(const Outline& outline, std::span<const ObservedOp> ops)
      : outline_(outline),
        ops_(ops),
        candidates_(outline, named_classes(outline, ops)),
        next_anchored_(ops.size() + 1, ops.size()) {
    for (size_t i = ops.size(); i-- > 0;) {
      next_anchored_[i] = ops[i].owners.empty() ? next_anchored_[i + 1] : i;
    }
    result_.ops.resize(ops.size());
    result_.calls.emplace_back();
  }

  Attribution run() && {
    activate(0, {0, ops_.size(), 0}, nullptr);
    return std::move(result_);
  }

 private:
  const Outline::Block& at(int block) const { return outline_.blocks[block]; }
  const Step& step_of(const Group& group) const { return ops_[group.begin].steps[group.depth]; }
  static Group inside(const Group& group) { return {group.begin, group.end, group.depth + 1}; }

  void activate(int call, const Group& group, const Step* method) {
    Activation act{.block = result_.calls[call].block, .call = call, .end = group.end};
    if (method != nullptr) act.methods.push_back(method->function);
    walk(act, group);
    settle_doubts(act);
  }

  void walk(Activation& act, const Group& all) {
    for (Group group = all; group.begin < all.end; group.begin = group.end) {
      const Step& step = step_of(group);
      group.end = group.begin + 1;
      if (step.kind == Step::Kind::kOp) {
        place_op(act, group);
        continue;
      }
      while (group.end < all.end && ops_[group.end].steps[all.depth].call == step.call) ++group.end;
      if (step.kind == Step::Kind::kRegion) {
        enter_region(act, group);
      } else if (step.kind == Step::Kind::kGuard) {
        enter_guard(act, group);
      } else {
        enter_method(act, group);
      }
    }
  }

  void enter_region(Activation& act, const Group& group) {
    const int outer = act.call;
    act.unseen.clear();
    act.call = add_call(
        {.parent = outer, .block = act.block, .region = step_of(group).region, .exact = true});
    walk(act, inside(group));
    act.unseen.clear();
    act.call = outer;
  }

  void enter_guard(Activation& act, const Group& group) {
    const Step& step = step_of(group);
    const bool in_method = step.function != 0;
    if (std::ranges::count(step.blocks, act.block) > 0) {
      result_.calls[act.call].exact = true;
      if (in_method) act.methods.push_back(step.function);
      walk(act, inside(group));
      if (in_method) act.methods.pop_back();
      return;
    }
    // Of a shared module's paths, take one in the caller that has not been called yet.
    const int block = std::ranges::min(step.blocks, {}, [&](int b) {
      return std::pair(!outline_.contains(act.block, b), act.called.contains(b));
    });
    const int call = call_block(act, {.block = block}, group.begin);
    result_.calls[call].exact = true;
    activate(call, inside(group), in_method ? &step : nullptr);
  }

  void enter_method(Activation& act, const Group& group) {
    const Step& step = step_of(group);
    const auto ops = ops_.subspan(group.begin, group.end - group.begin);
    std::vector<std::vector<int>> anchors;
    for (const ObservedOp& op : ops) anchors.push_back(candidates_.holding(act.block, step, op));
    if (is_own_method(act, group, anchors)) {
      act.methods.push_back(step.function);
      walk(act, inside(group));
      act.methods.pop_back();
      return;
    }
    const std::vector<Run> runs = cut_into_calls(ops, group.depth, anchors);
    if (runs.front().blocks.empty() && enter_sequence(act, group, runs)) return;
    for (size_t r = 0; r < runs.size(); ++r) {
      const Group run{group.begin + runs[r].begin, group.begin + runs[r].end, group.depth};
      const Choice choice =
          runs[r].blocks.empty() ? choose_by_class(act, run) : choose_holder(act, run, runs[r]);
      if (choice.block == kNone) {  // A module outside the tree: its ops are the caller's.
        walk(act, inside(run));
        continue;
      }
      const bool anchored = !runs[r].blocks.empty();
      const int call = call_block(act, choice, run.begin);
      if (!choice.vouched) act.unvouched.emplace_back(call, &step);
      activate(call, inside(run), &step);
      if (anchored) doubt_borders(group, runs, r, choice.block, anchors);
    }
  }

  /// Tells a block's helper or base class from a child of the same class.
  bool is_own_method(const Activation& act, const Group& group,
                     std::span<const std::vector<int>> anchors) const {
    const Step& step = step_of(group);
    if (!candidates_.matches(act.block, step)) return false;
    if (std::ranges::count(act.methods, step.function) > 0) return false;
    if (at(act.block).kind == Kind::kSequential && step.class_id != Step::kAnyClass) return true;
    // It is a child's if a child holds all that it reads and no deeper frame accounts for that.
    bool anchored = false;
    for (size_t i = group.begin; i < group.end; ++i) {
      const auto& holders = anchors[i - group.begin];
      if (holders.empty() && !ops_[i].owners.empty()) return true;
      if (holders.empty()) continue;
      anchored = true;
      if (count_frames_of(holders.front(), ops_[i].steps.subspan(group.depth + 1)) >
          count_matches_below(holders.front(), step, ops_[i])) {
        return true;
      }
    }
    return !anchored && (act.methods.empty() || candidates_.spelled_out(act.block, step).empty());
  }

  ptrdiff_t count_frames_of(int block, std::span<const Step> steps) const {
    return std::ranges::count_if(steps, [&](const Step& step) {
      return step.kind == Step::Kind::kGuard
                 ? candidates_.matches(step.blocks.front(), {.class_id = at(block).classes.front()})
                 : step.kind == Step::Kind::kMethod && candidates_.matches(block, step);
    });
  }

  int count_matches_below(int block, const Step& method, const ObservedOp& op) const {
    int count = 0;
    for (auto next = candidates_.holding(block, method, op); !next.empty(); ++count) {
      next = candidates_.holding(next.front(), method, op);
    }
    return count;
  }

  /// Hands ops that read no tensor to the next children of a Sequential; false in any other block.
  bool enter_sequence(Activation& act, const Group& group, std::span<const Run> runs) {
    const Step& step = step_of(group);
    if (at(act.block).kind != Kind::kSequential || (step.opaque && !act.unseen.empty()))
      return false;
    const int first = next_in_order(act, act.block, step);
    if (first == kNone) return false;
    // The first child is called from another line than the rest, which the next group then holds.
    const bool goes_on = group.end < act.end && ops_[group.end].steps.size() > group.depth &&
                         ops_[group.end].steps[group.depth].class_id == step.class_id;
    std::vector<int> row = candidates_.row_from(first);
    if (goes_on) row.resize(std::min(row.size(), runs.size()));

    std::vector<size_t> cuts;
    const bool one_op_each = row.size() == group.end - group.begin;
    // Past the end of the row, a repeat is a loop inside the last child.
    for (size_t i = 0; i < (one_op_each ? row.size() : std::min(row.size(), runs.size())); ++i) {
      cuts.push_back(group.begin + (one_op_each ? i : runs[i].begin));
    }
    const Doubt doubt = one_op_each || runs.size() == row.size() ? nullptr : doubt_of(row);
    cuts.push_back(group.end);
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      activate(call_block(act, {row[i], doubt}, cuts[i]), {cuts[i], cuts[i + 1], group.depth + 1},
               &step);
    }
    return true;
  }

  /// Several blocks can hold one tensor: tied weights, or the paths of a shared module.
  Choice choose_holder(Activation& act, const Group& group, const Run& run) const {
    if (run.blocks.size() == 1) return {.block = run.blocks.front()};
    std::vector<int> blocks;
    std::ranges::set_intersection(run.blocks, candidates_.spelled_out(act.block, step_of(group)),
                                  std::back_inserter(blocks));
    if (blocks.empty()) blocks = run.blocks;
    const int block = std::ranges::min(blocks, {}, [&](int b) {
      return std::tuple(act.called.contains(b), at(b).parent != act.block, b < act.last_called);
    });
    const bool in_order = at(act.block).kind == Kind::kSequential;
    return {block, in_order ? nullptr : doubt_of(std::move(blocks))};
  }

  Choice choose_by_class(Activation& act, const Group& group) {
    const Step& step = step_of(group);
    if (const int sibling = holder_elsewhere(act, group); sibling != kNone) return {sibling};
    const auto ops = ops_.subspan(group.begin, group.end - group.begin);
    const bool foreign = std::ranges::any_of(ops, &ObservedOp::reads_foreign);
    const auto [from, to] = step.opaque ? window(act, group) : std::pair(act.block, act.block);
    if (from == act.block && to == act.block) {
      if (const int child = next_in_order(act, act.block, step); child != kNone) return {child};
    }
    if (step.opaque && (from != act.block || to != act.block)) {
      return choose_in_window(act, step, from, to);
    }
    Rota& rota = act.rotas[{step.class_id, foreign, step.source.data()}];
    if (!rota.blocks) rota = make_rota(act, step, foreign);
    return take_turn(act, rota);
  }

  /// A module that its caller holds without registering it, found by the tensors that it reads.
  int holder_elsewhere(const Activation& act, const Group& group) const {
    const size_t op = next_anchored_[group.begin];
    if (op >= group.end || !candidates_.below(act.block, step_of(group), false).empty())
      return kNone;
    for (int parent = at(act.block).parent; parent != kNone; parent = at(parent).parent) {
      for (const int block : candidates_.holding(parent, step_of(group), ops_[op])) {
        if (!outline_.contains(block, act.block)) return block;
      }
    }
    return kNone;
  }

  /// The next child of `parent` that matches, where the order of calls is known.
  int next_in_order(const Activation& act, int parent, const Step& method) const {
    const Outline::Block& block = at(parent);
    for (const int child : block.call_order) {
      if (!act.called.contains(child) && candidates_.matches(child, method)) return child;
    }
    if (block.kind != Kind::kSequential) return kNone;
    const int after = outline_.contains(parent, act.last_called) ? act.last_called : parent;
    const auto next = std::find_if(
        std::ranges::upper_bound(block.children, after), block.children.end(),
        [&](int child) { return at(child).has_tensors || candidates_.matches(child, method); });
    return next != block.children.end() && candidates_.matches(*next, method) ? *next : kNone;
  }

  Rota make_rota(const Activation& act, const Step& method, bool foreign) const {
    std::vector<int> blocks = candidates_.spelled_out(act.block, method);
    const bool spelled = !blocks.empty();
    if (!spelled && (foreign || candidates_.is_temporary(method))) return {doubt_of({})};
    if (!spelled) blocks = candidates_.below(act.block, method, false);
    const bool near = !blocks.empty();
    if (!near) blocks = candidates_.below(act.block, method, true);
    // The call read no block's tensors, so a block that has none is the better fit.
    if (!std::ranges::all_of(blocks, [&](int b) { return at(b).has_tensors; })) {
      std::erase_if(blocks, [&](int b) { return at(b).has_tensors; });
    }
    // Nothing says that a far block, and not an unregistered module, made this call.
    if (!near && !blocks.empty()) blocks.push_back(act.block);
    if (spelled && candidates_.is_temporary(method)) blocks.push_back(act.block);
    return {.blocks = doubt_of(std::move(blocks)), .vouched = spelled};
  }

  static Choice take_turn(const Activation& act, Rota& rota) {
    std::span<const int> blocks = *rota.blocks;
    if (!blocks.empty() && blocks.front() == act.block) blocks = blocks.subspan(1);
    if (blocks.empty()) return {};
    while (rota.next < blocks.size() && act.called.contains(blocks[rota.next])) ++rota.next;
    return {blocks[rota.next++ % blocks.size()], rota.blocks, rota.vouched};
  }

  // Without debug info, control may be anywhere on the way from the block that was last seen to the
  // one that is seen next. The two ends of that way are a window.
  std::pair<int, int> window(const Activation& act, const Group& group) const {
    const int from = act.unseen.empty() ? act.block : result_.calls[act.unseen.back().first].block;
    const size_t next = next_anchored_[group.end];
    if (next >= act.end || ops_[next].steps.size() <= group.depth) return {from, act.block};
    const Step& step = ops_[next].steps[group.depth];
    if (step.kind == Step::Kind::kOp) {
      const int owner = inlined_owner(act, ops_[next]);
      if (owner == kNone) return {from, act.block};
      return {from, at(owner).kind == Kind::kUser ? owner : at(owner).parent};
    }
    if (step.kind != Step::Kind::kMethod) return {from, act.block};
    const auto holders = candidates_.holding(act.block, step, ops_[next]);
    return {from, holders.empty() ? act.block : at(holders.front()).parent};
  }

  /// The blocks up from `from` and then down to `to`.
  std::vector<int> way(int from, int to) const {
    std::vector<int> blocks{from};
    while (!outline_.contains(blocks.back(), to)) blocks.push_back(at(blocks.back()).parent);
    const int top = blocks.back();
    const auto turn = std::ssize(blocks);
    for (int b = to; b != top; b = at(b).parent) blocks.insert(blocks.begin() + turn, b);
    return blocks;
  }

  Choice choose_in_window(Activation& act, const Step& method, int from, int to) const {
    std::vector<int> blocks;  // The likeliest first.
    for (const int level : way(from, to)) {
      if (at(level).kind == Kind::kSequential) {
        if (const int next = next_in_order(act, level, method); next != kNone)
          blocks.push_back(next);
        continue;
      }
      for (const int block : candidates_.below(level, method, false)) blocks.push_back(block);
    }
    if (blocks.empty()) {
      Rota rota = make_rota(act, method, false);
      return take_turn(act, rota);
    }
    const int nearest = at(blocks.front()).parent;
    const int block = std::ranges::min(blocks, {}, [&](int b) {
      return std::pair(at(b).parent != nearest, act.called.contains(b));
    });
    std::vector<int> invisible;
    for (const int level : way(from, to)) candidates_.add_invisible(level, invisible);
    for (const int level : invisible) {
      for (const int other : candidates_.below(level, method, false)) blocks.push_back(other);
    }
    return {block, doubt_of(std::move(blocks))};
  }

  /// The block below the caller whose tensor `op` reads and whose forward may have been inlined.
  int inlined_owner(const Activation& act, const ObservedOp& op) const {
    for (const auto owners : op.owners) {
      for (const int owner : owners) {
        const bool inlinable = at(owner).kind == Kind::kUser || at(owner).kind == Kind::kHeaderLeaf;
        if (inlinable && owner != act.block && outline_.contains(act.block, owner)) return owner;
      }
    }
    return kNone;
  }

  void place_op(Activation& act, const Group& group) {
    const size_t op = group.begin;
    if (step_of(group).opaque) {
      place_by_dataflow(act, group);
    } else {
      act.unseen.clear();
      result_.ops[op].call = act.call;
    }
    for (const int feed : ops_[op].feeds) last_reader_[feed] = op;
  }

  void place_by_dataflow(Activation& act, const Group& group) {
    const size_t op = group.begin;
    auto ends = window(act, group);
    int block = inlined_owner(act, ops_[op]);
    if (block != kNone && at(block).kind == Kind::kHeaderLeaf) {
      result_.ops[op].call = unseen_call(act, block, op);
      act.last_called = block;
      return;
    }
    if (block != kNone) {
      ends = {block, act.block};
    } else {
      block = innermost_with_inputs(act, op);
    }
    result_.ops[op].call = unseen_call(act, block, op);
    Doubt& doubt = act.windows[ends];
    if (!doubt) {
      std::vector<int> blocks;
      for (const int level : way(ends.first, ends.second)) {
        if (at(level).kind == Kind::kUser) blocks.push_back(level);
        candidates_.add_invisible(level, blocks);
      }
      doubt = doubt_of(std::move(blocks));
    }
    result_.ops[op].doubt = doubt;
    if (std::ranges::binary_search(*doubt, block)) return;
    std::vector<int> wider = *doubt;
    wider.push_back(block);
    result_.ops[op].doubt = doubt_of(std::move(wider));
  }

  /// A block can only use what it made or was given, which is how a residual add gets out of the
  /// branch that it closes.
  int innermost_with_inputs(const Activation& act, size_t op) const {
    for (auto unseen = act.unseen.rbegin(); unseen != act.unseen.rend(); ++unseen) {
      const auto [call, first_op] = *unseen;
      const auto known_there = [&](int feed) {
        const auto reader = last_reader_.find(feed);
        return std::cmp_greater_equal(feed, first_op) ||
               (reader != last_reader_.end() && reader->second >= first_op);
      };
      const int block = result_.calls[call].block;
      if (at(block).kind == Kind::kUser && std::ranges::all_of(ops_[op].feeds, known_there)) {
        return block;
      }
    }
    return act.block;
  }

  int add_call(Attribution::Call call) {
    result_.calls.push_back(std::move(call));
    return static_cast<int>(result_.calls.size()) - 1;
  }

  /// The call of `block` that is implied between the caller and something seen inside `block`.
  int unseen_call(Activation& act, int block, size_t op) {
    std::vector<int> chain;
    for (int b = block; b != act.block; b = at(b).parent) chain.push_back(b);
    int call = act.call;
    for (size_t level = 0; level < chain.size(); ++level) {
      const int b = chain[chain.size() - 1 - level];
      if (level == act.unseen.size() || result_.calls[act.unseen[level].first].block != b) {
        act.unseen.resize(level);
        act.unseen.emplace_back(add_call({.parent = call, .block = b}), op);
      }
      call = act.unseen[level].first;
    }
    act.unseen.resize(chain.size());
    return call;
  }

  int call_block(Activation& act, const Choice& choice, size_t op) {
    const bool below = choice.block != act.block && outline_.contains(act.block, choice.block);
    const int parent = unseen_call(act, below ? at(choice.block).parent : act.block, op);
    act.called.insert(choice.block);
    if (below) act.last_called = choice.block;
    return add_call({.parent = parent, .block = choice.block, .doubt = choice.doubt});
  }

  /// Marks the ops of an anchored run that the call before or after it could have made.
  void doubt_borders(const Group& group, std::span<const Run> runs, size_t r, int block,
                     std::span<const std::vector<int>> anchors) {
    const Run& run = runs[r];
    const auto mark = [&](size_t begin, size_t end, int other) {
      for (size_t i = begin; i < end; ++i)
        result_.ops[group.begin + i].doubt = doubt_of({block, other});
    };
    if (r > 0) mark(run.begin, run.sure_begin, runs[r - 1].blocks.front());
    if (run.sure_end < run.end) mark(run.sure_end, run.end, runs[r + 1].blocks.front());

    // A neighbour in the same list with no tensors leaves no anchor by which to cut.
    const Outline::Block& list = at(at(block).parent);
    if (list.kind != Kind::kSequential && list.kind != Kind::kContainer) return;
    const auto is_twin = [&](int b) {
      return !at(b).has_tensors && at(b).classes == at(block).classes;
    };
    const auto self = std::ranges::lower_bound(list.children, block);
    size_t first = run.begin;
    size_t last = run.end;
    while (anchors[first].empty()) ++first;
    while (anchors[last - 1].empty()) --last;
    if (self != list.children.begin() && is_twin(*(self - 1))) mark(run.begin, first, *(self - 1));
    if (self + 1 != list.children.end() && is_twin(*(self + 1))) mark(last, run.end, *(self + 1));
  }

  /// Revises doubts with what only the whole call shows: which children were seen to run.
  void settle_doubts(Activation& act) {
    for (auto& [ends, doubt] : act.windows) {
      std::erase_if(*doubt, [&](int b) { return act.called.contains(b); });
    }
    // A child that never ran may be there for its parts, which the caller runs itself.
    std::map<std::pair<int, const std::vector<int>*>, Doubt> widened;
    for (const auto& [call, method] : act.unvouched) {
      Doubt& doubt = result_.calls[call].doubt;
      Doubt& wider = widened[{method->class_id, doubt.get()}];
      if (!wider) {
        std::vector<int> blocks = *doubt;
        for (const int child : at(act.block).children) {
          if (act.called.contains(child) || at(child).kind == Kind::kContainer) continue;
          if (method->opaque && at(child).has_tensors) continue;
          for (const int part : candidates_.below(child, *method, false)) blocks.push_back(part);
        }
        wider = doubt_of(std::move(blocks));
      }
      doubt = wider;
    }
  }

  const Outline& outline_;
  std::span<const ObservedOp> ops_;
  Candidates candidates_;
  /// For each op, the first op from it on that reads a block's tensor.
  std::vector<size_t> next_anchored_;
  std::unordered_map<int, size_t> last_reader_;
  Attribution result_;
};

}  // namespace

Attribution attribute(const Outline& outline, std::span<const ObservedOp> ops) {
  return Attributor(outline, ops).run();
}

}  // namespace blockgraph::detail
