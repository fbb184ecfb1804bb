#include "blockgraph/scope/placement/live_placer.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <bit>
#include <numeric>

namespace blockgraph::detail {
namespace {

uint64_t path_below(const ObservedOp& op, size_t depth, uint64_t Step::* link = &Step::site) {
  uint64_t path = 0;
  for (const Step& step : op.steps.subspan(depth + 1)) path = c10::hash_combine(path, step.*link);
  return path;
}

/// Whether the block is one of libtorch's layers, as opposed to a container or a user's class.
bool is_layer(const Outline::Block& block) {
  return block.kind == Outline::Kind::kCompiled || block.kind == Outline::Kind::kHeaderLeaf;
}

const int* first_owner_of(const ObservedOp& op) {
  return op.owners.empty() ? nullptr : op.owners.front().data();
}

}  // namespace

LivePlacer::LivePlacer(const ModuleIndex& index, Placer& placer, ScopePtr root)
    : index_(index),
      placer_(placer),
      candidates_(index.outline, std::vector<bool>(index.outline.classes.size())),
      levels_{{.scope = std::move(root)}} {}

void LivePlacer::prefer_modules_among(std::span<const uintptr_t> words) {
  preferred_before_.assign(index_.labels.size() + 1, 0);
  // A running module is in several frames, and one that has returned may have left a stale word. So
  // among siblings, only the most frequent count.
  const auto& blocks = index_.outline.blocks;
  std::vector<size_t> counts(blocks.size());
  std::unordered_map<int, size_t> most_by_parent;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the results are maxima.
  for (const auto& [module, paths] : index_.paths) {
    for (const int block : paths) {
      counts[block] = std::ranges::equal_range(words, std::bit_cast<uintptr_t>(module)).size();
      size_t& most = most_by_parent[blocks[block].parent];
      most = std::max(most, counts[block]);
    }
  }
  for (size_t block = 0; block < blocks.size(); ++block)
    preferred_before_[block + 1] =
        int{counts[block] > 0 && counts[block] == most_by_parent[blocks[block].parent]};
  std::partial_sum(preferred_before_.begin(), preferred_before_.end(), preferred_before_.begin());
}

Site LivePlacer::place_last() {
  while (placed_ + 1 < placer_.op_count()) place(placed_++);
  return place(placed_++);
}

Site LivePlacer::place(int number) {
  Site site = placer_.resolve(number);
  const ObservedOp& op = placer_.op(number);
  doubts_.clear();
  on_stack_.reset();
  size_t depth = 0;
  while (depth + 1 < std::min(levels_.size(), op.steps.size()) && goes_on(op, depth)) ++depth;
  // A Sequential that has no child left for this op has ended, and a loop has begun another.
  while (depth + 1 < op.steps.size() && levels_[depth].is_sequence && !op.steps[depth].opaque &&
         op.steps[depth].kind == Step::Kind::kMethod &&
         next_child(depth, op.steps[depth]) == kNone &&
         levels_[levels_[depth].home].last_called != kNone) {
    const int ended = levels_[depth].block;
    depth = levels_[depth].home - 1;
    if (!op.steps[depth].in_loop && !levels_[depth].is_sequence) doubts_.push_back({ended});
  }
  levels_.resize(depth + 1);
  for (; depth + 1 < op.steps.size(); ++depth) levels_.push_back(enter(op, depth));

  calls_.clear();
  for (size_t d = 1; d < levels_.size(); ++d) {
    Level& level = levels_[d];
    level.line = op.steps[d].line;
    level.statement = op.steps[d].statement;
    level.last_call = op.steps[d].call;
    if (level.first_call == 0) level.first_call = level.last_call;
    level.is_anchored = !op.owners.empty();
    level.was_anchored |= level.is_anchored;
    if (level.home == d) calls_.push_back({level.block, level.serial});
  }
  if (op.steps.front().opaque && (calls_.empty() || calls_.front().block != 0))
    doubts_.push_back({0, false});

  const Level& last = levels_.back();
  Level& home = levels_[last.home];
  site.scope = last.scope;
  if (last.guessed) site.placement = Placement::kGuessed;
  if (!op.steps.back().opaque) {
    home.unseen.clear();
    return site;
  }
  // Without debug info, the forward of a block below may have been inlined here.
  for (const auto owners : op.owners) {
    const auto owner = std::ranges::upper_bound(owners, last.block);
    if (owner != owners.end() && index_.outline.contains(last.block, *owner))
      unseen_scope(*owner, /*opaque=*/true);
  }
  if (!home.unseen.empty()) site.scope = home.unseen.back().second;
  return site;
}

bool LivePlacer::goes_on(const ObservedOp& op, size_t depth) {
  const Level& level = levels_[depth + 1];
  const Step& step = op.steps[depth];
  if (level.call != step.call) return false;
  if (step.kind != Step::Kind::kMethod || level.home != depth + 1) return true;
  const auto is_inside = [&](std::span<const int> owners) {
    return owners.size() == 1 && index_.outline.contains(level.block, owners.front());
  };
  if (level.block == 0 || std::ranges::all_of(op.owners, is_inside))
    return goes_on_in_loop(op, depth);
  const std::vector<int> holders = candidates_.holding(levels_[depth].block, step, op);
  if (holders.empty() || std::ranges::binary_search(holders, level.block))
    return goes_on_in_loop(op, depth);
  // Unless control has just gone back up, the other block's call began some ops ago.
  const uint32_t line = op.steps[depth + 1].line;
  const bool starts_here = level.is_anchored || line < level.line || line == 0 ||
                           path_below(op, depth) == level.first_path;
  if (!starts_here || (!level.was_anchored && index_.outline.blocks[level.block].has_tensors))
    doubts_.insert(doubts_.end(), {{level.block}, {holders.front()}});
  return false;
}

bool LivePlacer::goes_on_in_loop(const ObservedOp& op, size_t depth) {
  const Level& level = levels_[depth + 1];
  const Step& step = op.steps[depth];
  const Step& inner = op.steps[depth + 1];
  const auto& blocks = index_.outline.blocks;
  const bool is_first_again =
      first_owner_of(op) == level.first_owner && path_below(op, depth) == level.first_path;
  const bool went_back =
      inner.statement != 0 && (inner.statement < level.statement ||
                               (inner.call == level.first_call && inner.call != level.last_call));
  // A line that has the first op twice looks like a loop inside the call.
  const bool is_copy = is_first_again && !went_back &&
                       path_below(op, depth, &Step::call) != level.first_instructions;
  const bool loops_inside =
      is_copy || std::ranges::any_of(op.steps.subspan(depth + 1), &Step::in_loop);
  if (!is_first_again && !went_back && !loops_inside && !level.is_sequence) return true;
  for (size_t d = depth + 1; d + 1 < std::min(levels_.size(), op.steps.size()); ++d) {
    // A guard that is still in force shows that no call around it has ended.
    if (op.steps[d].kind != Step::Kind::kMethod && op.steps[d].call == levels_[d + 1].call)
      return true;
  }
  if (is_copy && inner.statement == 0 && !level.is_sequence) doubts_.push_back({level.block});
  const int next = levels_[depth].is_sequence ? next_child(depth, step) : kNone;
  const bool loops_around = next != kNone || step.in_loop;
  if (went_back && !inner.in_loop && loops_around) return false;
  for (size_t d = depth + 1; is_first_again && d < std::min(levels_.size(), op.steps.size() - 1);
       ++d) {
    if (levels_[d].is_sequence && next_child(d, op.steps[d]) != kNone && op.owners.empty())
      return true;
  }
  if (is_first_again && !loops_inside) {
    // Without the source, a loop could be on either side.
    if (!loops_around && !is_layer(blocks[level.block]) &&
        (!op.owners.empty() || rivals_for(depth, step).size() < 2))
      doubts_.push_back({level.block});
    return false;
  }
  if (!loops_around) return true;
  if (!matters) return !is_first_again;

  // Only the address of the module that is running tells the two loops apart.
  const std::array pair{level.block, next};
  const std::span<const int> rivals =
      next != kNone ? std::span<const int>(pair) : rivals_for(depth, step);
  const auto is_same = [&](int block) {
    return blocks[block].module == blocks[level.block].module;
  };
  const bool may_repeat = next == kNone || is_same(next);
  if (op.owners.empty() && !std::ranges::all_of(rivals, is_same) &&
      std::ranges::any_of(rivals, matters)) {
    const int running = find_on_stack(rivals, /*previous=*/kNone);
    if (running != kNone && !is_same(running)) return false;
    for (size_t i = 0; running == kNone && is_first_again && i < rivals.size(); ++i)
      doubts_.push_back({rivals[i]});
  }
  if (is_first_again && may_repeat) doubts_.push_back({level.block, next != kNone});
  return true;
}

const std::vector<int>& LivePlacer::rivals_for(size_t depth, const Step& method) {
  const int caller = levels_[depth].block;
  const auto [entry, is_new] = rivals_.try_emplace({caller, method.class_id, method.source.data()});
  std::vector<int>& rivals = entry->second;
  if (!is_new) return rivals;
  rivals = candidates_.spelled_out(caller, method);
  if (rivals.empty() && !candidates_.is_temporary(method))
    rivals = candidates_.below(caller, method, /*deep=*/method.opaque);
  return rivals;
}

int LivePlacer::next_child(size_t depth, const Step& method) const {
  const Level& home = levels_[levels_[depth].home];
  const std::vector<int>& children = index_.outline.blocks[home.block].children;
  const auto next = std::find_if(
      std::ranges::upper_bound(children, home.last_called), children.end(), [&](int child) {
        return index_.outline.blocks[child].has_tensors || candidates_.matches(child, method);
      });
  return next != children.end() && candidates_.matches(*next, method) ? *next : kNone;
}

LivePlacer::Level LivePlacer::enter(const ObservedOp& op, size_t depth) {
  const Step& step = op.steps[depth];
  const Level& caller = levels_.back();
  const bool is_sequence =
      step.class_id >= 0 && index_.outline.classes[step.class_id] == "torch::nn::SequentialImpl";
  Level level{step.call,   step.function,  caller.block, caller.scope,
              caller.home, caller.guessed, is_sequence};
  if (step.kind == Step::Kind::kRegion) {
    level.scope =
        std::make_shared<Scope>(caller.scope, placer_.label_of_region(step.region, *caller.scope));
    levels_[caller.home].unseen.clear();
    return level;
  }
  const auto [block, guessed] = choose(op, step);
  if (block != kNone) {
    const bool below = block != caller.block && index_.outline.contains(caller.block, block);
    level.scope = std::make_shared<Scope>(
        unseen_scope(below ? index_.outline.blocks[block].parent : caller.block, step.opaque),
        index_.labels[block]);
    levels_[caller.home].last_called = level.block = block;
    level.guessed = step.kind != Step::Kind::kGuard && (guessed || caller.guessed);
  } else if (caller.home != 0 ||
             (step.kind != Step::Kind::kGuard && !candidates_.matches(0, step))) {
    return level;
  }
  // Without debug info, only the tensors of one of libtorch's layers show where its call lies.
  const auto lacks_lines = [](const Step& each) { return each.opaque && each.line == 0; };
  const Outline::Block& entered = index_.outline.blocks[level.block];
  if (step.kind == Step::Kind::kMethod && !(is_layer(entered) && entered.has_tensors) &&
      (lacks_lines(step) || lacks_lines(op.steps[depth + 1])))
    doubts_.push_back({level.block, false});
  // The function that was called may do more than call the root, so that has a call of its own too.
  level.home = depth + 1;
  level.serial = ++serials_;
  level.first_path = path_below(op, depth);
  level.first_instructions = path_below(op, depth, &Step::call);
  level.first_owner = first_owner_of(op);
  return level;
}

int LivePlacer::find_on_stack(std::span<const int> blocks, int previous) {
  if (!on_stack_) {
    const CallStack& stack = placer_.stack_of(placer_.op_count() - 1);
    const auto dispatcher = std::ranges::find_if(
        stack, [](uintptr_t call) { return enters_dispatcher(frames_at(call).front()); });
    on_stack_.emplace();
    for (const uintptr_t word :
         stack_words(placer_.entry(), dispatcher != stack.begin() ? *(dispatcher - 1) : 0)) {
      const auto found = index_.paths.find(std::bit_cast<const void*>(word));
      if (found != index_.paths.end())
        on_stack_->insert(on_stack_->end(), found->second.begin(), found->second.end());
    }
  }
  const auto& all = index_.outline.blocks;
  std::map<int, int> by_module;
  for (const int block : *on_stack_) {
    if (std::ranges::binary_search(blocks, block)) by_module.try_emplace(all[block].module, block);
  }
  // The block that has just returned may have left its address behind.
  if (by_module.size() > 1 && previous != kNone) by_module.erase(all[previous].module);
  return by_module.size() == 1 ? by_module.begin()->second : kNone;
}

std::pair<int, bool> LivePlacer::pick(std::span<const int> blocks) {
  if (blocks.empty()) return {kNone, false};
  const int previous = levels_[levels_.back().home].last_called;
  const auto votes = [&](int block) {
    return preferred_before_[index_.outline.blocks[block].end] - preferred_before_[block];
  };
  const auto next = preferred_before_.empty() ? std::ranges::upper_bound(blocks, previous)
                                              : std::ranges::max_element(blocks, {}, votes);
  const int expected = next != blocks.end() ? *next : blocks.front();
  const auto is_other = [&](int block) {
    return index_.outline.blocks[block].module != index_.outline.blocks[expected].module;
  };
  if (!matters || std::ranges::none_of(blocks, is_other) || std::ranges::none_of(blocks, matters))
    return {expected, blocks.size() > 1};
  // A method that reads no member need not keep its own address, and then only a stale one shows.
  const int running = find_on_stack(blocks, previous);
  if (running != kNone &&
      (!is_other(running) || (running != previous && index_.outline.blocks[running].has_tensors)))
    return {is_other(running) ? running : expected, false};
  for (const int block : blocks) doubts_.push_back({block});
  return {expected, true};
}

std::pair<int, bool> LivePlacer::choose(const ObservedOp& op, const Step& method) {
  const int caller = levels_.back().block;
  if (method.kind == Step::Kind::kGuard) {
    if (std::ranges::count(method.blocks, caller) > 0) return {kNone, false};
    return pick(method.blocks);
  }
  // A method of the caller's class is its own helper, unless that is running already.
  const auto running = std::span(levels_).subspan(levels_.back().home);
  if (!levels_.back().is_sequence && candidates_.matches(caller, method) &&
      std::ranges::count(running, method.function, &Level::function) == 0)
    return {kNone, false};
  const std::vector<int> holders = candidates_.holding(caller, method, op);
  if (levels_.back().is_sequence && preferred_before_.empty()) {
    const int next = next_child(levels_.size() - 1, method);
    if (next != kNone &&
        (holders.empty() ? !method.opaque : std::ranges::binary_search(holders, next)))
      return {next, false};
  }
  if (holders.size() == 1) return {holders.front(), false};
  const std::vector<int>& rivals = rivals_for(levels_.size() - 1, method);
  if (holders.empty()) return pick(rivals);
  std::vector<int> both;
  std::ranges::set_intersection(holders, rivals, std::back_inserter(both));
  return pick(both.empty() ? holders : both);
}

ScopePtr LivePlacer::unseen_scope(int block, bool opaque) {
  const Level& caller = levels_.back();
  auto& unseen = levels_[caller.home].unseen;
  std::vector<int> chain;
  for (int b = block; b != caller.block; b = index_.outline.blocks[b].parent) chain.push_back(b);
  std::ranges::reverse(chain);
  for (size_t i = 0; opaque && i < chain.size(); ++i) doubts_.push_back({chain[i], false});
  const auto differs = std::ranges::mismatch(unseen, chain, {}, &std::pair<int, ScopePtr>::first);
  unseen.erase(differs.in1, unseen.end());
  ScopePtr scope = unseen.empty() ? caller.scope : unseen.back().second;
  for (auto b = differs.in2; b != chain.end(); ++b) {
    scope = std::make_shared<Scope>(scope, index_.labels[*b]);
    unseen.emplace_back(*b, scope);
  }
  return scope;
}

}  // namespace blockgraph::detail
