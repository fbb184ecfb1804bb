#include "blockgraph/lazy/graph/stages.h"

#include <algorithm>

#include "blockgraph/lazy/graph/cost.h"

namespace blockgraph::detail {

std::vector<int> stages_of(const GraphData& graph) {
  std::vector<int> stages(graph.nodes.size(), kNone);
  bool any = false;
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (const auto set = node.site.scope->stage_id()) {
      stages[n] = *set;
      any = true;
      continue;
    }
    // Every stage has the inputs, so a view of one, as of the targets, need not travel.
    for (const ValueId input : node.inputs) {
      const ValueData& value = graph[input];
      if (value.producer) stages[n] = std::max(stages[n], stages[index(*value.producer)]);
      if (graph.base_of(input).role == Role::kInput && !only_makes_views(graph, node))
        stages[n] = std::max(stages[n], 0);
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
      const std::vector<NodeId>& writers = graph.writers[graph[input].storage];
      const auto later = std::ranges::lower_bound(writers, NodeId(n));
      if (later != writers.begin()) note_use(later[-1]);
    }
  }
  return stages;
}

}  // namespace blockgraph::detail
