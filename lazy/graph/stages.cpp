#include "blockgraph/lazy/graph/stages.h"

#include <algorithm>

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
    for (const ValueId input : node.inputs) {
      const ValueData& value = graph[input];
      if (value.producer) stages[n] = std::max(stages[n], stages[index(*value.producer)]);
      if (value.role == Role::kInput) stages[n] = std::max(stages[n], 0);
    }
  }
  if (!any) return {};

  // Backwards, so that the first use is the last to be noted.
  std::vector<int> first_use(graph.nodes.size(), kNone);
  int following = 0;
  for (size_t n = graph.nodes.size(); n-- > 0;) {
    // What nothing reads, such as BatchNorm's count, stays with the op after it.
    if (stages[n] == kNone) stages[n] = first_use[n] != kNone ? first_use[n] : following;
    following = stages[n];
    for (const ValueId input : graph.nodes[n].inputs) {
      if (const auto producer = graph[input].producer) first_use[index(*producer)] = stages[n];
    }
  }
  return stages;
}

}  // namespace blockgraph::detail
