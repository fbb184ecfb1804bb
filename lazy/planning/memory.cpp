#include "blockgraph/lazy/planning/memory.h"

#include <algorithm>
#include <range/v3/action/sort.hpp>
#include <range/v3/action/unique.hpp>

#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/graph/type_checks.h"

namespace blockgraph::detail {

MemoryModel::MemoryModel(const GraphData& graph)
    : graph_(graph),
      footprints_(footprints_of(graph)),
      bytes_(graph.writers.size()),
      saved_(graph.writers.size()),
      last_use_(graph.writers.size()) {
  for (uint32_t v = 0; v < graph.values.size(); ++v) {
    const ValueData& value = graph.values[v];
    int64_t bytes =
        extent_of(value.type) + value.storage_offset * c10::elementSize(value.type.dtype);
    // An input may be a slice of a whole data set, of which only the slice should count.
    if (graph.base_of(ValueId{v}).role == Role::kInput)
      bytes = std::min(extent_of(value.type), bytes_of(value.type));
    bytes_[value.storage] = std::max(bytes_[value.storage], bytes);
  }
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    for (const ValueId value : footprints_[n].saved) saved_[graph[value].storage] = true;
    for (const ValueId value : graph.nodes[n].inputs) last_use_[graph[value].storage] = n;
    for (const ValueId value : graph.nodes[n].outputs) last_use_[graph[value].storage] = n;
  }
  for (const ValueId value : graph.outputs) last_use_[graph[value].storage] = graph.nodes.size();
}

bool MemoryModel::is_kept_anyway(ValueId value) const {
  return saved_[graph_[value].storage] || !graph_.base_of(value).producer ||
         last_use_[graph_[value].storage] == graph_.nodes.size();
}

bool MemoryModel::is_used_after(ValueId value, NodeId node) const {
  return last_use_[graph_[value].storage] > index(node);
}

bool MemoryModel::can_drop(ValueId value, std::span<const NodeId> region) const {
  const auto maker = graph_.base_of(value).producer;
  const std::vector<NodeId>& writers = graph_.writers[graph_[value].storage];
  return maker && std::ranges::binary_search(region, *maker) &&
         (writers.empty() || writers.back() <= region.back());
}

void MemoryModel::find_work(Recomputation& plan, std::span<const NodeId> region,
                            std::span<const NodeId> with_inner) const {
  const auto within = [&](NodeId node) { return std::ranges::binary_search(region, node); };
  plan.nodes = slice(graph_, plan.dropped, with_inner, {.within = within});
  for (const NodeId node : plan.nodes) {
    for (const ValueId input : graph_[node].inputs) {
      const auto producer = graph_[input].producer;
      if (!producer || !within(*producer)) plan.inputs.push_back(input);
    }
  }
  const auto storage = [&](ValueId id) { return graph_[id].storage; };
  for (std::vector<ValueId>* values : {&plan.dropped, &plan.inputs})
    *values |= ranges::actions::sort(std::less(), storage) |
               ranges::actions::unique(std::equal_to(), storage);
}

Recomputation MemoryModel::recomputation(std::span<const NodeId> region) const {
  Recomputation plan;
  std::vector<NodeId> with_inner;
  for (const NodeId node : region) {
    const Footprint& footprint = footprints_[index(node)];
    for (const ValueId value : footprint.saved) {
      if (can_drop(value, region)) plan.dropped.push_back(value);
    }
    plan.inner_bytes += footprint.inner_bytes;
    if (footprint.inner_bytes > 0) with_inner.push_back(node);
  }
  find_work(plan, region, with_inner);
  return plan;
}

}  // namespace blockgraph::detail
