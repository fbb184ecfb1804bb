#include "blockgraph/lazy/planning/balance.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/planning/places.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Border = Balancer::Border;

/// Returns for each place the bytes that are made before it and read there or later, which a cut at
/// that place would have to send.
std::vector<double> bytes_crossing(const GraphData& graph, std::span<const size_t> places) {
  std::vector<size_t> last_read(graph.values.size());
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId input : graph.nodes[n].inputs)
      last_read[index(input)] = std::max(last_read[index(input)], places[n]);
  }
  std::vector<double> bytes(graph.nodes.size() + 1);
  for (size_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    if (!value.producer || last_read[v] <= places[index(*value.producer)]) continue;
    bytes[places[index(*value.producer)] + 1] += bytes_of(value.type);
    bytes[last_read[v] + 1] -= bytes_of(value.type);
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// Returns the places at which a stage may begin, by rising cost. The first entry and the last
/// stand for the two ends of the graph.
std::vector<Border> find_borders(const GraphData& graph, const Places& places,
                                 std::span<const double> costs) {
  std::vector<double> before(costs.size() + 1);
  for (size_t n = 0; n < costs.size(); ++n) before[places.of_nodes[n] + 1] += costs[n];
  std::partial_sum(before.begin(), before.end(), before.begin());
  const std::vector<double> traffic = bytes_crossing(graph, places.of_nodes);
  const std::vector<bool> barred = barred_places(graph, places.of_nodes);
  std::vector<Border> borders(1);
  for (const BlockCall& block : places.of_blocks) {
    if (barred[block.begin]) continue;
    if (before[block.begin] > borders.back().cost_before && before[block.begin] < before.back())
      borders.push_back({block.begin, before[block.begin], traffic[block.begin]});
  }
  borders.push_back({costs.size(), before.back()});
  return borders;
}

/// Returns the lowest cost that the costliest of `stages` stages can have, found by bisection.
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

/// Returns the places at which stages 1 and up begin, such that the fewest bytes cross and no stage
/// costs more than `limit`. In this dynamic program, `best` has for each border the least traffic
/// with which the stages so far can end there.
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
      // Adding less than a byte breaks ties in favour of the cut nearest to an even share.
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
  std::vector<double> weights = costs;
  const auto has_gradient = [&](ValueId id) { return graph[id].type.requires_grad; };
  const auto is_trained = [&](ValueId id) {
    return has_gradient(id) && graph.base_of(id).role == Role::kParameter;
  };
  for (size_t n = 0; n < costs.size(); ++n) {
    if (std::ranges::none_of(graph.nodes[n].outputs, has_gradient)) continue;
    costs[n] = 2 * forward[n];
    if (std::ranges::any_of(graph.nodes[n].inputs, is_trained) &&
        multiply_adds(graph, graph.nodes[n]) > 0)
      weights[n] = forward[n];
  }
  const std::vector<NodeId> nodes = all_nodes(graph);
  for (const BlockCall& region : checkpoint_regions(graph, nodes)) {
    const auto inside = std::span(nodes).subspan(region.begin, region.end - region.begin);
    for (const NodeId node : memory.recomputation(inside).nodes) {
      costs[index(node)] += forward[index(node)];
      recomputed[index(node)] += forward[index(node)];
    }
  }
  return {std::move(costs), std::move(recomputed), std::move(weights)};
}

Balancer::Balancer(const GraphData& graph, const ConfigSet& eligible,
                   std::span<const double> costs) {
  for (Places& places : ways_to_place(graph, eligible)) {
    std::vector<Border> borders = find_borders(graph, places, costs);
    most_stages_ = std::max(most_stages_, static_cast<int>(borders.size()) - 1);
    ways_.push_back({std::move(places.of_blocks), std::move(borders)});
  }
}

std::vector<std::pair<const Scope*, int>> Balancer::choose(int stages) const {
  constexpr double kSlack = 1.02;
  if (stages > most_stages_) {
    fail(
        "balance_stages: the model can be cut into at most {} stages, not {}. A stage begins with "
        "a block whose ops are not guesses and whose calls do not feed each other, and not between "
        "two uses of a generator or of a buffer that forward changes, nor where two views of a "
        "tensor are still to be written to.",
        most_stages_, stages);
  }
  const Way* best = nullptr;
  double least = 0;
  for (const Way& way : ways_) {
    if (std::ssize(way.borders) <= stages) continue;
    const double bottleneck = least_bottleneck(way.borders, stages);
    if (best == nullptr || bottleneck * kSlack < least)
      std::tie(best, least) = std::pair(&way, bottleneck);
  }
  const std::vector<size_t> cuts = cheapest_cuts(best->borders, stages, least * kSlack);
  const auto stage_at = [&](size_t position) {
    return static_cast<int>(std::ranges::upper_bound(cuts, position) - cuts.begin());
  };
  std::vector<std::pair<const Scope*, int>> chosen;
  ConfigSet settled;
  for (const BlockCall& block : best->blocks) {
    const Scope* around = block.scope;
    while (around != nullptr && !settled.contains(&around->config()))
      around = around->previous().get();
    if (around != nullptr || stage_at(block.begin) != stage_at(block.end - 1)) continue;
    chosen.emplace_back(block.scope, stage_at(block.begin));
    settled.insert(&block.scope->config());
  }
  return chosen;
}

}  // namespace blockgraph::detail
