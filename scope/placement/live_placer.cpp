#include "blockgraph/scope/placement/live_placer.h"

#include <c10/util/hash.h>

#include <algorithm>
#include <bit>
#include <numeric>

namespace blockgraph::detail {
namespace {

uint64_t path_below(const ObservedOp& op, size_t depth) {
  uint64_t path = 0;
  for (const Step& step : op.steps.subspan(depth + 1)) path = c10::hash_combine(path, step.site);
  return path;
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
  size_t depth = 0;
  Sequel last_sequel = Sequel::kSameCall;
  while (depth + 1 < std::min(levels_.size(), op.steps.size()) &&
         (last_sequel = sequel(op, depth)) == Sequel::kSameCall)
    ++depth;
  // A Sequential that has no child left for this op has ended, and a loop has begun another.
  while (depth + 1 < op.steps.size() && levels_[depth].is_sequence && !op.steps[depth].opaque &&
         op.steps[depth].kind == Step::Kind::kMethod &&
         next_child(depth, op.steps[depth]) == kNone &&
         levels_[levels_[depth].home].last_called != kNone)
    depth = levels_[depth].home - 1;
  const size_t first_new = depth + 1;
  const int ended = first_new < levels_.size() ? levels_[first_new].block : kNone;
  levels_.resize(first_new);
  for (; depth + 1 < op.steps.size(); ++depth) levels_.push_back(enter(op, depth));
  if (last_sequel == Sequel::kCallBeganEarlier ||
      (last_sequel == Sequel::kPerhapsNewCall &&
       index_.outline.blocks[ended].module ==
           index_.outline.blocks[levels_[first_new].block].module)) {
    doubts_.push_back({ended, false});
    doubts_.push_back({levels_[first_new].block, false});
  }

  calls_.clear();
  for (size_t d = 1; d < levels_.size(); ++d) {
    Level& level = levels_[d];
    level.line = op.steps[d].line;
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

LivePlacer::Sequel LivePlacer::sequel(const ObservedOp& op, size_t depth) {
  const Level& level = levels_[depth + 1];
  const Step& step = op.steps[depth];
  if (level.call != step.call) return Sequel::kNewCall;
  if (step.kind != Step::Kind::kMethod || level.home != depth + 1) return Sequel::kSameCall;
  const auto is_inside = [&](std::span<const int> owners) {
    return owners.size() == 1 && index_.outline.contains(level.block, owners.front());
  };
  if (level.block != 0 && !std::ranges::all_of(op.owners, is_inside)) {
    const std::vector<int> holders = candidates_.holding(levels_[depth].block, step, op);
    if (!holders.empty() && !std::ranges::binary_search(holders, level.block)) {
      // The other block's call starts here only if control has just gone back up.
      const uint32_t line = op.steps[depth + 1].line;
      const bool starts_here = level.is_anchored || line < level.line || line == 0 ||
                               path_below(op, depth) == level.first_path;
      const bool was_mistaken =
          !level.was_anchored && index_.outline.blocks[level.block].has_tensors;
      return starts_here && !was_mistaken ? Sequel::kNewCall : Sequel::kCallBeganEarlier;
    }
  }
  if (first_owner_of(op) != level.first_owner || path_below(op, depth) != level.first_path)
    return Sequel::kSameCall;
  return sequel_of_first_op(op, depth);
}

LivePlacer::Sequel LivePlacer::sequel_of_first_op(const ObservedOp& op, size_t depth) const {
  for (size_t inner = depth + 1; inner < std::min(levels_.size(), op.steps.size() - 1); ++inner) {
    if (levels_[inner].is_sequence && next_child(inner, op.steps[inner]) != kNone &&
        op.owners.empty())
      return Sequel::kSameCall;
  }
  const bool loops_inside = std::ranges::any_of(op.steps.subspan(depth + 1), &Step::in_loop);
  const bool loops_around = levels_[depth].is_sequence ? next_child(depth, op.steps[depth]) != kNone
                                                       : op.steps[depth].in_loop;
  if (loops_inside) return loops_around ? Sequel::kPerhapsNewCall : Sequel::kSameCall;
  const Outline::Kind kind = index_.outline.blocks[levels_[depth + 1].block].kind;
  const bool is_leaf = kind == Outline::Kind::kCompiled || kind == Outline::Kind::kHeaderLeaf;
  return loops_around || is_leaf ? Sequel::kNewCall : Sequel::kPerhapsNewCall;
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
             !(step.kind == Step::Kind::kGuard || candidates_.matches(0, step))) {
    return level;
  }
  // The function that was called may do more than call the root, so that has a call of its own too.
  level.home = depth + 1;
  level.serial = ++serials_;
  level.first_path = path_below(op, depth);
  level.first_owner = first_owner_of(op);
  return level;
}

int LivePlacer::find_on_stack(std::span<const int> blocks, int expected, int previous) const {
  std::map<int, int> votes;
  for (const uintptr_t word : stack_words(placer_.entry())) {
    const auto found = index_.paths.find(std::bit_cast<const void*>(word));
    if (found == index_.paths.end()) continue;
    for (const int path : found->second) {
      const auto after = std::ranges::upper_bound(blocks, path);
      if (after != blocks.begin() && index_.outline.contains(*(after - 1), path))
        ++votes[*(after - 1)];
    }
  }
  // The block that has just returned leaves its address behind.
  if (votes.size() > 1) votes.erase(previous);
  if (votes.size() != 1) return kNone;
  const int block = votes.begin()->first;
  return block == expected || (block != previous && index_.outline.blocks[block].has_tensors)
             ? block
             : kNone;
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
  if (const int running = find_on_stack(blocks, expected, previous); running != kNone)
    return {running, false};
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
  const auto [entry, is_new] = rivals_.try_emplace({caller, method.class_id, method.source.data()});
  std::vector<int>& rivals = entry->second;
  if (is_new) {
    rivals = candidates_.spelled_out(caller, method);
    if (rivals.empty() && !candidates_.is_temporary(method))
      rivals = candidates_.below(caller, method, /*deep=*/method.opaque);
  }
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
