// Checkpointing a block lowers the memory at every later node, in forward and in backward, and at
// no earlier one. So one pass from the first node to the last can carry the best trade-offs between
// bytes saved and cost, and drop those that break the budget on the way.

#include "blockgraph/lazy/planning/budget.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>

#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/cost.h"

namespace blockgraph::detail {
namespace {

/// A link in a list of options. `earlier` is the position of the link before it, so that choices
/// with a common beginning share their links. Position 0 is the empty list.
struct Chosen {
  const CheckpointOption* option = nullptr;
  size_t earlier = 0;
};

/// A set of options, with the bytes that it saves and the cost of what it recomputes.
struct TradeOff {
  int64_t saving = 0;
  double cost = 0;
  /// The position of its last option among the `Chosen` links.
  size_t chosen = 0;
};

/// Sorts by falling saving, and drops each trade-off for which another saves as much at no more
/// cost. The rest are thinned out evenly to `limit`, always keeping the one that saves most.
void prune(std::vector<TradeOff>& all, size_t limit) {
  std::ranges::sort(all, {}, [](const TradeOff& t) { return std::pair(-t.saving, t.cost); });
  double cheapest = std::numeric_limits<double>::infinity();
  std::erase_if(all, [&](const TradeOff& t) {
    return t.cost >= std::exchange(cheapest, std::min(cheapest, t.cost));
  });
  if (all.size() <= limit) return;
  for (size_t i = 1; i < limit; ++i) all[i] = all[i * (all.size() - 1) / (limit - 1)];
  all.resize(limit);
}

std::span<const NodeId> nodes_of(const BlockCall& call, std::span<const NodeId> nodes) {
  return nodes.subspan(call.begin, call.end - call.begin);
}

double cost_of(const GraphData& graph, std::span<const NodeId> nodes, double per_byte) {
  double cost = 0;
  for (const NodeId node : nodes) cost += estimated_cost(graph, graph[node], per_byte);
  return cost;
}

using Options = std::vector<const CheckpointOption*>;

/// Returns at most `limit` choices that keep `memory`, which has an entry for each node, within
/// `budget`. They are ordered from the cheapest to the one that saves most. A choice that has saved
/// `enough` is not extended.
std::vector<Options> trade_offs(std::span<const CheckpointOption> options,
                                std::span<const int64_t> memory, int64_t budget, int64_t enough,
                                size_t limit) {
  std::vector<Chosen> chosen(1);
  std::map<size_t, std::vector<TradeOff>> arriving;
  std::vector<TradeOff> now(1);
  auto option = options.begin();
  for (size_t position = 0;; ++position) {
    if (auto entry = arriving.extract(position)) {
      now.insert(now.end(), entry.mapped().begin(), entry.mapped().end());
      prune(now, limit);
    }
    if (position == memory.size()) break;
    for (; option != options.end() && option->call.begin == position; ++option) {
      const int64_t peak =
          std::ranges::max(memory.subspan(position, option->call.end - position)) + option->added;
      for (const TradeOff& before : now) {
        if (peak - before.saving > budget || before.saving >= enough) continue;
        chosen.push_back({&*option, before.chosen});
        arriving[option->call.end].push_back(
            {before.saving + option->saving, before.cost + option->cost, chosen.size() - 1});
      }
    }
    while (!now.empty() && memory[position] - now.back().saving > budget) now.pop_back();
  }
  std::vector<Options> choices;
  for (const TradeOff& each : now | std::views::reverse) {
    Options& choice = choices.emplace_back();
    for (size_t c = each.chosen; c != 0; c = chosen[c].earlier) choice.push_back(chosen[c].option);
    std::ranges::reverse(choice);
  }
  return choices;
}

/// Returns the blocks of a choice, each once, and adds them to `flagged`.
std::vector<const Scope*> blocks_of(const Options& options, ConfigSet& flagged) {
  std::vector<const Scope*> blocks;
  for (const CheckpointOption* option : options) {
    if (flagged.insert(&option->call.scope->config()).second) blocks.push_back(option->call.scope);
  }
  return blocks;
}

/// Finds the blocks to checkpoint for one graph. It searches on the estimated savings of single
/// blocks, and checks each answer by simulating the whole step.
class BudgetSearch {
 public:
  BudgetSearch(const GraphData& graph, const ConfigSet& eligible, double per_byte)
      : graph_(graph),
        per_byte_(per_byte),
        nodes_(all_nodes(graph)),
        model_(graph),
        plain_(model_.simulate(nodes_, checkpoint_regions(graph, nodes_))),
        options_(checkpoint_options(graph, model_, eligible, per_byte)) {}

  CheckpointChoice fit(int64_t budget) const {
    // The search adds up the savings of single blocks, and together they may save a little less. If
    // the simulation shows that, the search is repeated for a lower budget.
    constexpr int kTries = 8;
    int64_t aim = budget;
    for (int tries = 0; tries < kTries; ++tries) {
      const auto found = search(aim, kTradeOffs);
      if (!found) break;
      CheckpointChoice choice = evaluate(*found);
      if (choice.peak_bytes <= budget) return choice;
      aim -= (choice.peak_bytes - budget) << tries;
    }
    // No choice was found to fit, so look for the lowest budget that the search can meet.
    int64_t infeasible = 0;
    int64_t feasible = plain_.peak;
    while (feasible - infeasible > 1) {
      const int64_t middle = std::midpoint(infeasible, feasible);
      (search(middle, 1) ? feasible : infeasible) = middle;
    }
    return evaluate(*search(feasible, kTradeOffs));
  }

 private:
  static constexpr size_t kTradeOffs = 512;

  std::optional<Options> search(int64_t budget, size_t limit) const {
    std::vector<Options> choices = trade_offs(
        options_, plain_.at_node, budget, std::max<int64_t>(2 * (plain_.peak - budget), 0), limit);
    return choices.empty() ? std::nullopt : std::optional(std::move(choices.front()));
  }

  CheckpointChoice evaluate(const Options& options) const {
    ConfigSet flagged;
    CheckpointChoice choice{blocks_of(options, flagged)};
    const std::vector<BlockCall> regions = checkpoint_regions(graph_, nodes_, flagged);
    choice.peak_bytes = model_.simulate(nodes_, regions).peak;
    for (const BlockCall& region : regions)
      choice.recomputed +=
          cost_of(graph_, model_.recomputation(nodes_of(region, nodes_)).nodes, per_byte_);
    choice.recomputed /= std::max(cost_of(graph_, nodes_, per_byte_), 1.0);
    return choice;
  }

  const GraphData& graph_;
  double per_byte_;
  std::vector<NodeId> nodes_;
  MemoryModel model_;
  MemoryUse plain_;
  std::vector<CheckpointOption> options_;
};

}  // namespace

std::vector<CheckpointOption> checkpoint_options(const GraphData& graph, const MemoryModel& model,
                                                 const ConfigSet& eligible, double per_byte) {
  const ConfigSet unsure = blocks_with_unsure_borders(graph);
  const std::vector<BlockCall> calls = block_calls(graph);
  const std::vector<NodeId> nodes = all_nodes(graph);
  // Where the user has set a block's flag, neither the blocks inside it nor those around it may be
  // chosen.
  std::vector<bool> inside(calls.size());
  std::vector<bool> around(calls.size());
  for (size_t c = 0; c < calls.size(); ++c) {
    const bool set = calls[c].scope->config().activation_checkpointing().has_value();
    inside[c] = set || (calls[c].parent != kNone && inside[calls[c].parent]);
    for (int up = calls[c].parent; set && up != kNone; up = calls[up].parent) around[up] = true;
  }
  std::vector<CheckpointOption> options;
  for (size_t c = 0; c < calls.size(); ++c) {
    const Scope& scope = *calls[c].scope;
    if (inside[c] || around[c] || !eligible.contains(&scope.config()) ||
        unsure.contains(&scope.config()) || is_container(scope.class_name()))
      continue;
    const Recomputation plan = model.recomputation(nodes_of(calls[c], nodes));
    int64_t added = 0;
    int64_t dropped = plan.inner_bytes;
    for (const ValueId value : plan.inputs) {
      if (!model.is_kept_anyway(value)) added += model.storage_bytes(value);
    }
    for (const ValueId value : plan.dropped) {
      if (!model.is_used_after(value, nodes[calls[c].end - 1]))
        dropped += model.storage_bytes(value);
    }
    if (dropped > added)
      options.push_back({calls[c], dropped - added, added, cost_of(graph, plan.nodes, per_byte)});
  }
  return options;
}

std::optional<std::vector<const Scope*>> checkpoint_stage(const StageMemory& stage,
                                                          std::span<const CheckpointOption> options,
                                                          int64_t budget) {
  const StageMemory::Prediction plain = stage.predict({});
  if (plain.peak <= budget) return std::vector<const Scope*>();
  const std::span<const NodeId> nodes = stage.nodes();
  std::vector<CheckpointOption> within;
  for (CheckpointOption option : options) {
    const size_t length = option.call.end - option.call.begin;
    const size_t begin = std::ranges::lower_bound(nodes, NodeId(option.call.begin)) - nodes.begin();
    if (begin + length > nodes.size() || index(nodes[begin]) != option.call.begin ||
        index(nodes[begin + length - 1]) + 1 != option.call.end)
      continue;
    option.call.begin = begin;
    option.call.end = begin + length;
    within.push_back(option);
  }
  // The search only makes one micro-batch fit. The others that are under way hold less as the
  // saving grows, so bisection finds the cheapest choice with which the whole stage fits.
  constexpr size_t kChoices = 64;
  const std::vector<Options> choices =
      trade_offs(within, plain.at_node, budget, 2 * (plain.peak - budget), kChoices);
  const auto is_too_large = [&](const Options& choice) {
    ConfigSet flagged;
    blocks_of(choice, flagged);
    return stage.predict(flagged).peak > budget;
  };
  const auto found = std::ranges::partition_point(choices, is_too_large);
  if (found == choices.end()) return std::nullopt;
  ConfigSet flagged;
  return blocks_of(*found, flagged);
}

CheckpointChoice choose_checkpoints(const GraphData& graph, const ConfigSet& eligible,
                                    int64_t budget, int64_t other_bytes, double per_byte) {
  CheckpointChoice choice = BudgetSearch(graph, eligible, per_byte).fit(budget - other_bytes);
  choice.peak_bytes += other_bytes;
  return choice;
}

}  // namespace blockgraph::detail
