#include "blockgraph/lazy/graph/stages.h"

#include <algorithm>

#include "blockgraph/lazy/graph/cost.h"

namespace blockgraph::detail {

namespace {

std::optional<NodeId> last_write_before(const GraphData& graph, ValueId value, size_t node) {
  const std::vector<NodeId>& writers = graph.writers[graph[value].storage];
  const auto later = std::ranges::lower_bound(writers, NodeId(node));
  return later != writers.begin() ? std::optional(later[-1]) : std::nullopt;
}

}  // namespace

std::vector<int> stages_of(const GraphData& graph) {
  std::vector<int> stages(graph.nodes.size(), kNone);
  bool any = !graph.stage_floors.empty();
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (const auto set = node.site.scope->stage_id()) {
      stages[n] = *set;
      any = true;
      continue;
    }
    for (const ValueId input : node.inputs) {
      const ValueData& value = graph[input];
      if (value.producer) stages[n] = std::max(stages[n], stages[index(*value.producer)]);
      // Every stage has the inputs, so a view of one, as of the targets, need not travel.
      if (only_makes_views(graph, node)) continue;
      if (graph.base_of(input).role == Role::kInput) stages[n] = std::max(stages[n], 0);
      if (const auto writer = last_write_before(graph, input, n))
        stages[n] = std::max(stages[n], stages[index(*writer)]);
    }
    for (const auto& [first, stage] : graph.stage_floors) {
      if (n >= first && stages[n] != kNone) stages[n] = std::max(stages[n], stage);
    }
  }
  if (!any) return {};

  std::vector<int> first_use(graph.nodes.size(), kNone);
  int following = 0;
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    // What nothing reads, such as BatchNorm's count, stays with the op after it.
    if (stages[n] == kNone) stages[n] = first_use[n] != kNone ? first_use[n] : following;
    following = stages[n];
    const auto note_use = [&](NodeId earlier) {
      int& use = first_use[index(earlier)];
      use = use == kNone ? stages[n] : std::min(use, stages[n]);
    };
    for (const ValueId input : graph.nodes[n].inputs) {
      if (const auto producer = graph[input].producer) note_use(*producer);
      if (const auto writer = last_write_before(graph, input, n)) note_use(*writer);
    }
  }
  return stages;
}

}  // namespace blockgraph::detail
