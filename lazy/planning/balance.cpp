#include "blockgraph/lazy/planning/balance.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_map>

#include "blockgraph/lazy/graph/config_use.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// A node before which a stage may begin.
struct Border {
  size_t position = 0;
  double cost_before = 0;
  double traffic = 0;
};

/// The calls of the blocks that can be given a stage of their own.
std::vector<BlockCall> movable_calls(const GraphData& graph, const ConfigSet& eligible) {
  std::vector<BlockCall> calls = block_calls(graph);
  const ConfigSet unsure = blocks_with_unsure_borders(graph);
  std::unordered_map<const BlockConfig*, int> counts;
  for (const BlockCall& call : calls) ++counts[&call.scope->config()];
  std::erase_if(calls, [&](const BlockCall& call) {
    const BlockConfig* config = &call.scope->config();
    return counts[config] > 1 || !eligible.contains(config) || unsure.contains(config);
  });
  return calls;
}

/// For each node, the bytes that earlier nodes made and that it or a later one reads.
std::vector<double> bytes_crossing(const GraphData& graph) {
  std::vector<size_t> last_read(graph.values.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId input : graph.nodes[n].inputs) last_read[index(input)] = n;
  }
  std::vector<double> bytes(graph.nodes.size() + 1);
  for (size_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    if (!value.producer || last_read[v] <= index(*value.producer)) continue;
    bytes[index(*value.producer) + 1] += bytes_of(value.type);
    bytes[last_read[v] + 1] -= bytes_of(value.type);
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// For each node, how many of the model's written tensors are used both before it and from it on.
std::vector<int> state_crossing(const GraphData& graph) {
  std::vector<int> count(graph.nodes.size() + 1);
  std::unordered_map<uint32_t, size_t> last_use;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId input : graph.nodes[n].inputs) {
      if (!graph.is_written_state(input)) continue;
      size_t& last = last_use.try_emplace(graph[input].storage, n).first->second;
      ++count[std::exchange(last, n) + 1];
      --count[n + 1];
    }
  }
  std::partial_sum(count.begin(), count.end(), count.begin());
  return count;
}

/// The first and the last stand for the ends of the graph.
std::vector<Border> find_borders(const GraphData& graph, std::span<const BlockCall> calls,
                                 std::span<const double> costs) {
  std::vector<double> before(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  const std::vector<double> traffic = bytes_crossing(graph);
  std::vector<Border> borders(1);
  const std::vector<int> state = state_crossing(graph);
  for (const BlockCall& call : calls) {
    if (state[call.begin] > 0) continue;
    if (before[call.begin] > borders.back().cost_before && before[call.begin] < before.back())
      borders.push_back({call.begin, before[call.begin], traffic[call.begin]});
  }
  borders.push_back({costs.size(), before.back()});
  return borders;
}

double least_bottleneck(std::span<const Border> borders, int stages) {
  const auto fits = [&](double limit) {
    size_t reached = 0;
    for (int stage = 0; stage < stages; ++stage) {
      const double most = borders[reached].cost_before + limit;
      while (reached + 1 < borders.size() && borders[reached + 1].cost_before <= most) ++reached;
    }
    return reached + 1 == borders.size();
  };
  double low = 0;
  double high = borders.back().cost_before;
  while (high - low > high * 1e-6) {
    const double middle = std::midpoint(low, high);
    (fits(middle) ? high : low) = middle;
  }
  return high;
}

/// Where stages 1 and up begin, for the least traffic with no stage above `limit`.
std::vector<size_t> cheapest_cuts(std::span<const Border> borders, int stages, double limit) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  std::vector<double> best(borders.size(), kNever);
  best[0] = 0;
  std::vector<std::vector<uint32_t>> start(stages, std::vector<uint32_t>(borders.size()));
  const double total = borders.back().cost_before;
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(borders.size(), kNever);
    std::deque<size_t> window;  // The starts within the limit, by rising `best`.
    for (size_t end = 1; end < borders.size(); ++end) {
      while (!window.empty() && best[window.back()] >= best[end - 1]) window.pop_back();
      window.push_back(end - 1);
      while (!window.empty() && borders[end].cost_before - borders[window[0]].cost_before > limit)
        window.pop_front();
      if (window.empty()) continue;
      // Among equals, the cut nearest to an even share.
      const double off = std::abs(borders[end].cost_before / total - (stage + 1.0) / stages);
      next[end] = best[window[0]] + borders[end].traffic + off;
      start[stage][end] = window[0];
    }
    best = std::move(next);
  }
  std::vector<size_t> cuts(stages - 1);
  size_t end = borders.size() - 1;
  for (int stage = stages - 1; stage > 0; --stage) {
    end = start[stage][end];
    cuts[stage - 1] = borders[end].position;
  }
  return cuts;
}

}  // namespace

BackwardCosts backward_costs(const GraphData& graph, const MemoryModel& memory,
                             std::span<const double> forward) {
  std::vector<double> costs(graph.nodes.size());
  std::vector<double> recomputed = costs;
  const auto has_gradient = [&](ValueId id) { return graph[id].type.requires_grad; };
  for (size_t n = 0; n < costs.size(); ++n) {
    if (std::ranges::any_of(graph.nodes[n].outputs, has_gradient)) costs[n] = 2 * forward[n];
  }
  const std::vector<NodeId> nodes = all_nodes(graph);
  for (const BlockCall& region : checkpoint_regions(graph, nodes)) {
    const auto inside = std::span(nodes).subspan(region.begin, region.end - region.begin);
    for (const NodeId node : memory.recomputation(inside).nodes) {
      costs[index(node)] += forward[index(node)];
      recomputed[index(node)] += forward[index(node)];
    }
  }
  return {std::move(costs), std::move(recomputed)};
}

std::vector<std::pair<const Scope*, int>> choose_stages(const GraphData& graph,
                                                        const ConfigSet& eligible,
                                                        std::span<const double> costs, int stages) {
  constexpr double kSlack = 1.02;
  const std::vector<BlockCall> calls = movable_calls(graph, eligible);
  const std::vector<Border> borders = find_borders(graph, calls, costs);
  if (std::ssize(borders) <= stages) {
    fail(
        "balance_stages: the model can be cut into at most {} stages, not {}. A stage begins with "
        "a block that is called once and whose ops are not guesses, and not between two uses of a "
        "buffer that forward changes.",
        borders.size() - 1, stages);
  }
  const std::vector<size_t> cuts =
      cheapest_cuts(borders, stages, least_bottleneck(borders, stages) * kSlack);
  const auto stage_at = [&](size_t position) {
    return static_cast<int>(std::ranges::upper_bound(cuts, position) - cuts.begin());
  };
  std::vector<std::pair<const Scope*, int>> chosen;
  size_t covered = 0;
  for (const BlockCall& call : calls) {
    if (call.begin < covered || stage_at(call.begin) != stage_at(call.end - 1)) continue;
    chosen.emplace_back(call.scope, stage_at(call.begin));
    covered = call.end;
  }
  return chosen;
}

}  // namespace blockgraph::detail
