#include <algorithm>
#include <limits>
#include <range/v3/action/sort.hpp>
#include <range/v3/action/unique.hpp>

#include "blockgraph/scope/placement/attributor.h"
#include "blockgraph/scope/placement/open_stretches.h"
#include "blockgraph/scope/placement/tensorless_calls.h"

namespace blockgraph::detail {
namespace {

std::vector<bool> named_classes(const Outline& outline, std::span<const ObservedOp> ops) {
  std::vector<bool> named(outline.classes.size());
  for (const ObservedOp& op : ops) {
    for (const Step& step : op.steps) {
      if (step.class_id >= 0) named[step.class_id] = true;
    }
  }
  return named;
}

/// A layer whose projections are called ahead of it, to fill a cache, has still been called once.
void mark_calls_that_count(const Outline& outline, std::span<Attribution::Call> calls) {
  std::vector<int> least(outline.blocks.size(), std::numeric_limits<int>::max());
  for (const Attribution::Call& call : calls)
    least[call.block] = std::min(least[call.block], call.reach);
  for (Attribution::Call& call : calls) call.counts = call.reach == least[call.block];
}

}  // namespace

Doubt doubt_of(std::vector<int> blocks) {
  return std::make_shared<std::vector<int>>(std::move(blocks) | ranges::actions::sort |
                                            ranges::actions::unique);
}

Attributor::Attributor(const Outline& outline, std::span<const ObservedOp> ops)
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

Attribution Attributor::run() && {
  activate(0, {0, ops_.size(), 0}, nullptr);
  doubt_open_stretches(outline_, candidates_, ops_, result_);
  mark_calls_that_count(outline_, result_.calls);
  return std::move(result_);
}

void Attributor::activate(int call, const Group& group, const Step* method) {
  Activation act{.block = result_.calls[call].block, .call = call, .end = group.end};
  if (method != nullptr) act.methods.push_back(method->function);
  walk(act, group);
  settle_doubts(act);
}

void Attributor::walk(Activation& act, const Group& all) {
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

void Attributor::enter_region(Activation& act, const Group& group) {
  const int outer = act.call;
  act.unseen.clear();
  act.call = add_call(
      {.parent = outer, .block = act.block, .region = step_of(group).region, .exact = true});
  walk(act, inside(group));
  act.unseen.clear();
  act.call = outer;
}

void Attributor::enter_guard(Activation& act, const Group& group) {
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

void Attributor::enter_method(Activation& act, const Group& group) {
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
  std::vector<Run> cuts = cut_into_calls(ops, group.depth, anchors);
  if (cuts.front().blocks.empty() && enter_sequence(act, group, cuts)) return;
  const auto [runs, rivals] = find_tensorless_calls(candidates_, ops, group.depth, anchors,
                                                    std::move(cuts), tensorless_callees(act, step));
  for (size_t r = 0; r < runs.size(); ++r) {
    const Group run{group.begin + runs[r].begin, group.begin + runs[r].end, group.depth};
    const Choice choice = !runs[r].blocks.empty()   ? choose_holder(act, run, runs[r])
                          : runs[r].fitting.empty() ? choose_by_class(act, run)
                                                    : choose_next(act, runs[r].fitting);
    if (choice.block == kNone) {  // A module outside the tree: its ops are the caller's.
      walk(act, inside(run));
      continue;
    }
    const bool anchored = !runs[r].blocks.empty();
    const int call = call_block(act, choice, run.begin);
    if (!choice.vouched) act.unvouched.emplace_back(call, &step);
    activate(call, inside(run), &step);
    if (anchored) doubt_borders(group, runs, r, choice.block);
  }
  for (const auto& [op, blocks] : rivals) result_.ops[group.begin + op].doubt = doubt_of(blocks);
}

bool Attributor::enter_sequence(Activation& act, const Group& group, std::span<const Run> runs) {
  const Step& step = step_of(group);
  if (at(act.block).kind != Kind::kSequential || (step.opaque && !act.unseen.empty())) return false;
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
  Doubt doubt = doubt_order(act, group);
  if (!doubt && !one_op_each && runs.size() != row.size()) doubt = doubt_of(row);
  cuts.push_back(group.end);
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    activate(call_block(act, {row[i], doubt}, cuts[i]), {cuts[i], cuts[i + 1], group.depth + 1},
             &step);
  }
  return true;
}

void Attributor::place_op(Activation& act, const Group& group) {
  const size_t op = group.begin;
  if (step_of(group).opaque) {
    place_by_dataflow(act, group);
  } else {
    act.unseen.clear();
    result_.ops[op].call = act.call;
  }
  for (const int feed : ops_[op].feeds) last_reader_[feed] = op;
}

int Attributor::add_call(Attribution::Call call) {
  result_.calls.push_back(std::move(call));
  return static_cast<int>(result_.calls.size()) - 1;
}

int Attributor::unseen_call(Activation& act, int block, size_t op) {
  std::vector<int> chain;
  for (int b = block; b != act.block; b = at(b).parent) chain.push_back(b);
  int call = act.call;
  for (size_t level = 0; level < chain.size(); ++level) {
    const int b = chain[chain.size() - 1 - level];
    if (level == act.unseen.size() || result_.calls[act.unseen[level].first].block != b) {
      act.unseen.resize(level);
      int made = static_cast<int>(result_.calls.size());
      // Without debug info, a method of the block may be running, inlined into its caller.
      const bool runs =
          at(b).kind != Kind::kContainer && std::ranges::any_of(ops_[op].steps, &Step::opaque);
      if (!runs) made = act.reached.try_emplace({call, b}, made).first->second;
      if (made == std::ssize(result_.calls))
        add_call({.parent = call, .block = b, .reach = runs ? 0 : result_.calls[call].reach + 1});
      act.unseen.emplace_back(made, op);
    }
    call = act.unseen[level].first;
  }
  act.unseen.resize(chain.size());
  return call;
}

int Attributor::call_block(Activation& act, const Choice& choice, size_t op) {
  const bool below = choice.block != act.block && outline_.contains(act.block, choice.block);
  const int parent = unseen_call(act, below ? at(choice.block).parent : act.block, op);
  act.called.insert(choice.block);
  if (below) act.last_called = choice.block;
  return add_call({.parent = parent, .block = choice.block, .doubt = choice.doubt});
}

Attribution attribute(const Outline& outline, std::span<const ObservedOp> ops) {
  return Attributor(outline, ops).run();
}

}  // namespace blockgraph::detail
