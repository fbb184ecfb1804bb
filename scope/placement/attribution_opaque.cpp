#include <algorithm>
#include <utility>

#include "blockgraph/scope/placement/attributor.h"

namespace blockgraph::detail {

std::pair<int, int> Attributor::window(const Activation& act, const Group& group) const {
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

std::vector<int> Attributor::way(int from, int to) const {
  std::vector<int> blocks{from};
  while (!outline_.contains(blocks.back(), to)) blocks.push_back(at(blocks.back()).parent);
  const int top = blocks.back();
  const auto turn = std::ssize(blocks);
  for (int b = to; b != top; b = at(b).parent) blocks.insert(blocks.begin() + turn, b);
  return blocks;
}

Choice Attributor::choose_in_window(Activation& act, const Step& method, int from, int to) const {
  std::vector<int> blocks;  // The likeliest first.
  for (const int level : way(from, to)) {
    if (at(level).kind == Kind::kSequential) {
      if (const int next = next_in_order(act, level, method); next != kNone) blocks.push_back(next);
      continue;
    }
    for (const int block : candidates_.below(level, method, false)) blocks.push_back(block);
  }
  if (blocks.empty()) {
    RoundRobin round_robin = make_round_robin(act, method, false);
    return take_turn(act, round_robin);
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

int Attributor::inlined_owner(const Activation& act, const ObservedOp& op) const {
  for (const auto owners : op.owners) {
    for (const int owner : owners) {
      const bool inlinable = at(owner).kind == Kind::kUser || at(owner).kind == Kind::kHeaderLeaf;
      if (inlinable && owner != act.block && outline_.contains(act.block, owner)) return owner;
    }
  }
  return kNone;
}

void Attributor::place_by_dataflow(Activation& act, const Group& group) {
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

int Attributor::innermost_with_inputs(const Activation& act, size_t op) const {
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

}  // namespace blockgraph::detail
