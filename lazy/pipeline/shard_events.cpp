#include "blockgraph/lazy/pipeline/shard_events.h"

#include <algorithm>

#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {

std::vector<ParameterUse> parameter_uses(const GraphData& graph, std::span<const NodeId> nodes,
                                         c10::function_ref<bool(ValueId)> counts,
                                         const ConfigSet& checkpointed) {
  std::vector<ParameterUse> uses;
  std::unordered_map<uint32_t, std::vector<size_t>> by_storage;
  for (size_t n = 0; n < nodes.size(); ++n) {
    for (const ValueId input : graph[nodes[n]].inputs) {
      if (graph[input].role != Role::kParameter || graph[input].producer || !counts(input))
        continue;
      std::vector<size_t>& known = by_storage[graph[input].storage];
      if (std::ranges::any_of(known, [&](size_t use) { return uses[use].value == input; }))
        continue;
      known.push_back(uses.size());
      uses.push_back({input, n});
    }
    for (const ValueId input : graph[nodes[n]].inputs) {
      const auto known = by_storage.find(graph[input].storage);
      if (known == by_storage.end()) continue;
      for (const size_t use : known->second) uses[use].last = n;
    }
  }
  if (uses.empty()) return uses;
  std::vector<std::pair<size_t, size_t>> outermost(nodes.size());
  for (size_t n = 0; n < nodes.size(); ++n) outermost[n] = {n, n};
  for (const BlockCall& region : checkpoint_regions(graph, nodes, checkpointed)) {
    for (size_t n = region.begin; n < region.end && region.parent == kNone; ++n)
      outermost[n] = {region.begin, region.end - 1};
  }
  for (ParameterUse& use : uses) {
    use.backward_first = outermost[use.first].first;
    use.backward_last = outermost[use.last].second;
  }
  return uses;
}

std::deque<ShardEvent> shard_events(const GraphData& graph, std::span<const ParameterUse> uses,
                                    size_t nodes, ShardPass pass) {
  using enum ShardEvent::Kind;
  std::deque<ShardEvent> events;
  std::vector<ShardEvent> awaits;
  for (size_t i = 0; i < uses.size(); ++i) {
    const ParameterUse& use = uses[i];
    const bool is_forward = pass == ShardPass::kForward;
    events.push_back({is_forward ? use.last + 1 : nodes - use.backward_first, kRetire, i});
    if (pass != ShardPass::kWeightBackward)
      awaits.push_back({is_forward ? use.first : nodes - 1 - use.backward_last, kAwait, i});
  }
  std::ranges::sort(awaits);
  const auto bytes_at = [&](size_t turn) {
    return bytes_of(graph[uses[awaits[turn].item].value].type);
  };
  int64_t ahead = 0;
  for (size_t turn = 0, from = 0; turn < awaits.size(); ++turn) {
    if (turn > 0) ahead += bytes_at(turn);
    while (from + 1 < turn && ahead > kShardWindowBytes) ahead -= bytes_at(++from);
    events.push_back({turn == 0 ? 0 : awaits[from].time, kFetch, awaits[turn].item});
    events.push_back(awaits[turn]);
  }
  std::ranges::sort(events);
  return events;
}

}  // namespace blockgraph::detail
