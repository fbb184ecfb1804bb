#include "blockgraph/lazy/graph/slice.h"

#include <algorithm>
#include <queue>
#include <unordered_map>

#include "blockgraph/lazy/graph/prefetch.h"

namespace blockgraph::detail {

std::vector<NodeId> slice(const GraphData& graph, std::span<const ValueId> values,
                          std::span<const NodeId> nodes, const SliceLimits& limits) {
  // A node needs only earlier ones, so with the latest first, those taken twice come up together.
  std::priority_queue<NodeId> pending;
  std::unordered_map<uint32_t, size_t> writers_taken;
  const auto take = [&](NodeId node) {
    if (!limits.within || limits.within(node)) pending.push(node);
  };
  const auto read = [&](ValueId id, size_t time) {
    const ValueData& value = graph[id];
    if (value.producer && !(limits.given && limits.given(id))) take(*value.producer);
    const std::vector<NodeId>& writers = graph.writers[value.storage];
    if (writers.empty()) return;
    const auto [entry, is_new] = writers_taken.try_emplace(value.storage);
    size_t& taken = entry->second;
    if (is_new && limits.first_writer)
      taken = std::ranges::lower_bound(writers, NodeId(limits.first_writer(value.storage))) -
              writers.begin();
    while (taken < writers.size() && index(writers[taken]) < time) take(writers[taken++]);
  };

  for (const NodeId node : nodes) take(node);
  for (const ValueId value : values) read(value, graph.nodes.size());
  std::vector<NodeId> found;
  if (!pending.empty() && !limits.within) found.reserve(index(pending.top()) + 1);
  while (!pending.empty()) {
    const NodeId node = found.emplace_back(pending.top());
    while (!pending.empty() && pending.top() == node) pending.pop();
    if (constexpr size_t kAhead = 8; index(node) >= 2 * kAhead) {
      prefetch(std::span(&graph.nodes[index(node) - 2 * kAhead].inputs, 1));
      for (const ValueId input : graph.nodes[index(node) - kAhead].inputs)
        prefetch(std::span(&graph[input].storage, 1));
    }
    for (const ValueId input : graph[node].inputs) read(input, index(node));
  }
  std::ranges::reverse(found);
  return found;
}

}  // namespace blockgraph::detail
