// Checkpointing a block lowers the memory at every later node, in forward and in backward, and at
// no earlier one. So one pass from the first node to the last can carry the best trade-offs between
// bytes saved and cost, and drop those that break the budget on the way.

#include "blockgraph/lazy/planning/budget.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {
namespace {

struct Option {
  BlockCall call;
  int64_t saving = 0;
  /// The most memory during the call's own forward or backward.
  int64_t peak = 0;
  double cost = 0;
};

struct Chosen {
  const Option* option = nullptr;
  size_t earlier = 0;
};

struct TradeOff {
  int64_t saving = 0;
  double cost = 0;
  /// The last of its options, in a list whose first entry is none.
  size_t chosen = 0;
};

/// Keeps those that no other beats in both, and at most `limit`, the largest saving among them.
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

class BudgetSearch {
 public:
  BudgetSearch(const GraphData& graph, const ConfigSet& eligible, double per_byte)
      : graph_(graph),
        per_byte_(per_byte),
        nodes_(all_nodes(graph)),
        model_(graph),
        plain_(model_.simulate(nodes_, checkpoint_regions(graph, nodes_))) {
    const ConfigSet unsure = blocks_with_unsure_borders(graph);
    const std::vector<BlockCall> calls = block_calls(graph);
    // A flag that is set already settles the matter inside its block, and for the blocks around.
    std::vector<bool> inside(calls.size());
    std::vector<bool> around(calls.size());
    for (size_t c = 0; c < calls.size(); ++c) {
      const bool set = calls[c].scope->config().activation_checkpointing().has_value();
      inside[c] = set || (calls[c].parent != kNone && inside[calls[c].parent]);
      for (int up = calls[c].parent; set && up != kNone; up = calls[up].parent) around[up] = true;
    }
    for (size_t c = 0; c < calls.size(); ++c) {
      const Scope& scope = *calls[c].scope;
      if (!inside[c] && !around[c] && eligible.contains(&scope.config()) &&
          !unsure.contains(&scope.config()) && !is_container(scope.class_name())) {
        add_option(calls[c]);
      }
    }
  }

  CheckpointChoice fit(int64_t budget) const {
    // The search adds savings up, which the simulation of its answer may not quite bear out.
    constexpr int kTries = 8;
    int64_t aim = budget;
    for (int tries = 0; tries < kTries; ++tries) {
      const auto found = search(aim, kTradeOffs);
      if (!found) break;
      CheckpointChoice choice = evaluate(*found);
      if (choice.peak_bytes <= budget) return choice;
      aim -= (choice.peak_bytes - budget) << tries;
    }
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
  using Options = std::vector<const Option*>;

  std::span<const NodeId> nodes_of(const BlockCall& call) const {
    return std::span(nodes_).subspan(call.begin, call.end - call.begin);
  }

  double cost_of(std::span<const NodeId> nodes) const {
    double cost = 0;
    for (const NodeId node : nodes) cost += estimated_cost(graph_, graph_[node], per_byte_);
    return cost;
  }

  void add_option(const BlockCall& call) {
    const Recomputation plan = model_.recomputation(nodes_of(call));
    int64_t added = 0;
    int64_t dropped = plan.inner_bytes;
    for (const ValueId value : plan.inputs) {
      if (!model_.is_kept_anyway(value)) added += model_.storage_bytes(value);
    }
    for (const ValueId value : plan.dropped) {
      if (!model_.is_used_after(value, nodes_[call.end - 1]))
        dropped += model_.storage_bytes(value);
    }
    if (dropped <= added) return;
    const int64_t peak =
        std::ranges::max(std::span(plain_.at_node).subspan(call.begin, call.end - call.begin));
    options_.emplace(call.begin, Option{call, dropped - added, peak + added, cost_of(plan.nodes)});
  }

  std::optional<Options> search(int64_t budget, size_t limit) const {
    std::vector<Chosen> chosen(1);
    std::map<size_t, std::vector<TradeOff>> arriving;
    std::vector<TradeOff> now(1);
    const int64_t enough = std::max<int64_t>(2 * (plain_.peak - budget), 0);
    for (size_t position = 0;; ++position) {
      if (auto entry = arriving.extract(position)) {
        now.insert(now.end(), entry.mapped().begin(), entry.mapped().end());
        prune(now, limit);
      }
      if (position == nodes_.size()) break;
      for (auto [entry, end] = options_.equal_range(position); entry != end; ++entry) {
        const Option& option = entry->second;
        for (const TradeOff& before : now) {
          if (option.peak - before.saving > budget || before.saving >= enough) continue;
          chosen.push_back({&option, before.chosen});
          arriving[option.call.end].push_back(
              {before.saving + option.saving, before.cost + option.cost, chosen.size() - 1});
        }
      }
      while (!now.empty() && plain_.at_node[position] - now.back().saving > budget) now.pop_back();
    }
    if (now.empty()) return std::nullopt;
    Options options;
    for (size_t c = now.back().chosen; c != 0; c = chosen[c].earlier)
      options.push_back(chosen[c].option);
    std::ranges::reverse(options);
    return options;
  }

  CheckpointChoice evaluate(const Options& options) const {
    CheckpointChoice choice;
    ConfigSet flagged;
    for (const Option* option : options) {
      if (flagged.insert(&option->call.scope->config()).second)
        choice.blocks.push_back(option->call.scope);
    }
    const std::vector<BlockCall> regions = checkpoint_regions(graph_, nodes_, flagged);
    choice.peak_bytes = model_.simulate(nodes_, regions).peak;
    for (const BlockCall& region : regions)
      choice.recomputed += cost_of(model_.recomputation(nodes_of(region)).nodes);
    choice.recomputed /= std::max(cost_of(nodes_), 1.0);
    return choice;
  }

  const GraphData& graph_;
  double per_byte_;
  std::vector<NodeId> nodes_;
  MemoryModel model_;
  MemoryUse plain_;
  /// The regions that could be checkpointed, by their first node.
  std::multimap<size_t, Option> options_;
};

}  // namespace

CheckpointChoice choose_checkpoints(const GraphData& graph, const ConfigSet& eligible,
                                    int64_t budget, int64_t other_bytes, double per_byte) {
  CheckpointChoice choice = BudgetSearch(graph, eligible, per_byte).fit(budget - other_bytes);
  choice.peak_bytes += other_bytes;
  return choice;
}

}  // namespace blockgraph::detail
