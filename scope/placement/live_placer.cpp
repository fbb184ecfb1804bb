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
  size_t depth = 0;
  while (depth + 1 < std::min(levels_.size(), op.steps.size()) &&
         goes_on(levels_[depth + 1], op, depth))
    ++depth;
  levels_.resize(depth + 1);
  for (; depth + 1 < op.steps.size(); ++depth) levels_.push_back(enter(op, depth));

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
    if (owner != owners.end() && index_.outline.contains(last.block, *owner)) unseen_scope(*owner);
  }
  if (!home.unseen.empty()) site.scope = home.unseen.back().second;
  return site;
}

bool LivePlacer::goes_on(const Level& level, const ObservedOp& op, size_t depth) const {
  const Step& step = op.steps[depth];
  if (level.call != step.call) return false;
  if (step.kind != Step::Kind::kMethod || level.home != depth + 1) return true;
  const std::vector<int> holders = candidates_.holding(levels_[depth].block, step, op);
  if (!holders.empty() && !std::ranges::binary_search(holders, level.block)) return false;
  return path_below(op, depth) != level.first_path || first_owner_of(op) != level.first_owner;
}

LivePlacer::Level LivePlacer::enter(const ObservedOp& op, size_t depth) {
  const Step& step = op.steps[depth];
  const Level& caller = levels_.back();
  Level level{step.call, step.function, caller.block, caller.scope, caller.home, caller.guessed};
  if (step.kind == Step::Kind::kRegion) {
    level.scope =
        std::make_shared<Scope>(caller.scope, placer_.label_of_region(step.region, *caller.scope));
    levels_[caller.home].unseen.clear();
    return level;
  }
  const auto [block, guessed] = choose(op, step);
  if (block == kNone) return level;
  const bool below = block != caller.block && index_.outline.contains(caller.block, block);
  const ScopePtr outer = unseen_scope(below ? index_.outline.blocks[block].parent : caller.block);
  levels_[caller.home].last_called = block;
  return {.call = step.call,
          .function = step.function,
          .block = block,
          .scope = std::make_shared<Scope>(outer, index_.labels[block]),
          .home = depth + 1,
          .guessed = step.kind != Step::Kind::kGuard && (guessed || caller.guessed),
          .first_path = path_below(op, depth),
          .first_owner = first_owner_of(op)};
}

std::pair<int, bool> LivePlacer::choose(const ObservedOp& op, const Step& method) {
  const int caller = levels_.back().block;
  const Level& home = levels_[levels_.back().home];
  const auto pick = [&](std::span<const int> blocks) -> std::pair<int, bool> {
    if (blocks.empty()) return {kNone, false};
    const auto votes = [&](int block) {
      return preferred_before_[index_.outline.blocks[block].end] - preferred_before_[block];
    };
    const auto next = preferred_before_.empty() ? std::ranges::upper_bound(blocks, home.last_called)
                                                : std::ranges::max_element(blocks, {}, votes);
    return {next != blocks.end() ? *next : blocks.front(), blocks.size() > 1};
  };
  if (method.kind == Step::Kind::kGuard) {
    if (std::ranges::count(method.blocks, caller) > 0) return {kNone, false};
    return pick(method.blocks);
  }
  // A method of the caller's class is its own helper, unless that is running already.
  const auto running = std::span(levels_).subspan(levels_.back().home);
  if (candidates_.matches(caller, method) &&
      std::ranges::count(running, method.function, &Level::function) == 0)
    return {kNone, false};
  if (const auto holders = candidates_.holding(caller, method, op); !holders.empty())
    return pick(holders);
  const auto [entry, is_new] = rivals_.try_emplace({caller, method.class_id, method.source.data()});
  std::vector<int>& rivals = entry->second;
  if (is_new) {
    rivals = candidates_.spelled_out(caller, method);
    if (rivals.empty()) rivals = candidates_.below(caller, method, /*deep=*/method.opaque);
  }
  return pick(rivals);
}

ScopePtr LivePlacer::unseen_scope(int block) {
  const Level& caller = levels_.back();
  auto& unseen = levels_[caller.home].unseen;
  std::vector<int> chain;
  for (int b = block; b != caller.block; b = index_.outline.blocks[b].parent) chain.push_back(b);
  std::ranges::reverse(chain);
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
