#include "blockgraph/lazy/draw/page_memory.h"

#include <algorithm>

#include "blockgraph/lazy/planning/memory.h"

namespace blockgraph::detail {
namespace {

nlohmann::json curve_of(const MemoryHistory& history) {
  constexpr size_t kMostPoints = 1200;
  constexpr size_t kMostHoldings = 12;
  std::vector<int64_t> points(std::min(history.bytes.size(), kMostPoints));
  for (size_t i = 0; i < history.bytes.size(); ++i) {
    int64_t& point = points[i * points.size() / history.bytes.size()];
    point = std::max(point, history.bytes[i]);
  }
  std::array<int64_t, 4> by_use{};
  nlohmann::json largest = nlohmann::json::array();
  for (const auto& [use, value, bytes] : history.at_peak) {
    by_use.at(static_cast<size_t>(use)) += bytes;
    if (largest.size() < kMostHoldings && bytes > 0 && value != kNoValue)
      largest.push_back({use, value, bytes});
  }
  return {{"points", points},
          {"peak", history.peak},
          {"byUse", by_use},
          {"largest", std::move(largest)}};
}

}  // namespace

nlohmann::json page_memory(const GraphData& graph) {
  nlohmann::json curves = nlohmann::json::array();
  if (graph.nodes.empty() ||
      std::ranges::none_of(graph.outputs, [&](ValueId id) { return graph[id].type.requires_grad; }))
    return curves;
  const MemoryModel model(graph);
  const std::vector<NodeId> nodes = all_nodes(graph);
  curves.push_back(curve_of(model.history(nodes, {})));
  if (const auto regions = checkpoint_regions(graph, nodes); !regions.empty())
    curves.push_back(curve_of(model.history(nodes, regions)));
  return curves;
}

}  // namespace blockgraph::detail
