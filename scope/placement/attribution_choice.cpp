#include <algorithm>
#include <iterator>
#include <set>

#include "blockgraph/scope/placement/attributor.h"

namespace blockgraph::detail {

bool Attributor::is_own_method(const Activation& act, const Group& group,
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

ptrdiff_t Attributor::count_frames_of(int block, std::span<const Step> steps) const {
  return std::ranges::count_if(steps, [&](const Step& step) {
    return step.kind == Step::Kind::kGuard
               ? candidates_.matches(step.blocks.front(), {.class_id = at(block).classes.front()})
               : step.kind == Step::Kind::kMethod && candidates_.matches(block, step);
  });
}

int Attributor::count_matches_below(int block, const Step& method, const ObservedOp& op) const {
  int count = 0;
  for (auto next = candidates_.holding(block, method, op); !next.empty(); ++count) {
    next = candidates_.holding(next.front(), method, op);
  }
  return count;
}

Choice Attributor::choose_holder(Activation& act, const Group& group, const Run& run) const {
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

std::vector<int> Attributor::tensorless_callees(const Activation& act, const Step& method) const {
  const auto [entry, is_new] = act.tensorless.try_emplace({method.class_id, method.source.data()});
  std::vector<int>& blocks = entry->second;
  if (!is_new) return blocks;
  blocks = candidates_.spelled_out(act.block, method);
  if (blocks.empty()) blocks = candidates_.below(act.block, method, false);
  std::erase_if(blocks, [&](int b) { return at(b).has_tensors; });
  return blocks;
}

Choice Attributor::choose_next(const Activation& act, std::span<const int> blocks) {
  const auto next = std::ranges::upper_bound(blocks, act.last_called);
  return {next != blocks.end() ? *next : blocks.front()};
}

Choice Attributor::choose_by_class(Activation& act, const Group& group) {
  const Step& step = step_of(group);
  if (const int sibling = holder_elsewhere(act, group); sibling != kNone) return {sibling};
  const auto ops = ops_.subspan(group.begin, group.end - group.begin);
  const bool foreign = std::ranges::any_of(ops, &ObservedOp::reads_foreign);
  const auto [from, to] = step.opaque ? window(act, group) : std::pair(act.block, act.block);
  if (from == act.block && to == act.block) {
    if (const int child = next_in_order(act, act.block, step); child != kNone)
      return {child, doubt_order(act, group)};
  }
  if (step.opaque && (from != act.block || to != act.block)) {
    return choose_in_window(act, step, from, to);
  }
  RoundRobin& round_robin = act.round_robins[{step.class_id, foreign, step.source.data()}];
  if (!round_robin.blocks) round_robin = make_round_robin(act, step, foreign);
  if (round_robin.vouched)
    act.spelled.insert(round_robin.blocks->begin(), round_robin.blocks->end());
  return take_turn(act, round_robin);
}

int Attributor::holder_elsewhere(const Activation& act, const Group& group) const {
  const size_t op = next_anchored_[group.begin];
  if (op >= group.end || !candidates_.below(act.block, step_of(group), false).empty()) return kNone;
  for (int parent = at(act.block).parent; parent != kNone; parent = at(parent).parent) {
    for (const int block : candidates_.holding(parent, step_of(group), ops_[op])) {
      if (!outline_.contains(block, act.block)) return block;
    }
  }
  return kNone;
}

int Attributor::next_in_order(const Activation& act, int parent, const Step& method) const {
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

Doubt Attributor::doubt_order(const Activation& act, const Group& group) const {
  const auto is_base = [&](int id) {
    return id >= 0 && outline_.classes[id] == "torch::nn::SequentialImpl";
  };
  const Step& step = step_of(group);
  if (at(act.block).kind != Kind::kSequential || is_base(at(act.block).classes.front()) ||
      step.opaque ||
      (group.depth > 0 && is_base(ops_[group.begin].steps[group.depth - 1].class_id))) {
    return nullptr;
  }
  std::vector<int> rivals = candidates_.below(act.block, step, false);
  std::erase_if(rivals, [&](int b) { return at(b).has_tensors; });
  return doubt_of(std::move(rivals));
}

RoundRobin Attributor::make_round_robin(const Activation& act, const Step& method,
                                        bool foreign) const {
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

Choice Attributor::take_turn(const Activation& act, RoundRobin& round_robin) {
  std::span<const int> blocks = *round_robin.blocks;
  if (!blocks.empty() && blocks.front() == act.block) blocks = blocks.subspan(1);
  if (blocks.empty()) return {};
  while (round_robin.next < blocks.size() && act.called.contains(blocks[round_robin.next]))
    ++round_robin.next;
  return {blocks[round_robin.next++ % blocks.size()], round_robin.blocks, round_robin.vouched};
}

void Attributor::doubt_borders(const Group& group, std::span<const Run> runs, size_t r, int block) {
  const Run& run = runs[r];
  const auto mark = [&](size_t begin, size_t end, int other) {
    for (size_t i = begin; i < end; ++i)
      result_.ops[group.begin + i].doubt = doubt_of({block, other});
  };
  if (run.begin < run.sure_begin) mark(run.begin, run.sure_begin, runs[r - 1].blocks.front());
  if (run.sure_end < run.end) mark(run.sure_end, run.end, runs[r + 1].blocks.front());
}

void Attributor::settle_doubts(Activation& act) {
  for (auto& [ends, doubt] : act.windows) {
    std::erase_if(*doubt, [&](int b) { return act.called.contains(b); });
  }
  // A child that never ran may be there for its parts, which the caller runs itself.
  std::map<std::pair<int, const std::vector<int>*>, Doubt> widened;
  std::map<int, std::set<uint64_t>> sites;
  for (const auto& [call, method] : act.unvouched) sites[method->class_id].insert(method->site);
  for (const auto& [call, method] : act.unvouched) {
    Doubt& doubt = result_.calls[call].doubt;
    Doubt& wider = widened[{method->class_id, doubt.get()}];
    if (!wider) {
      std::vector<int> blocks = *doubt;
      // A child that other lines call by its name is less likely than a module outside the tree.
      // And of several lines that cannot be read, one may make a module of its own.
      if (std::ranges::all_of(blocks, [&](int b) { return act.spelled.contains(b); }) ||
          (method->source.empty() && sites[method->class_id].size() > blocks.size()))
        blocks.push_back(act.block);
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

}  // namespace blockgraph::detail
