#include "blockgraph/blocks/train/pipeline_plans.h"

#include <algorithm>
#include <map>
#include <set>

#include "blockgraph/lazy/graph/same_graph.h"
#include "blockgraph/lazy/graph/stages.h"

namespace blockgraph::detail {
namespace {

/// Where the module `skipped` would have run: at the first op of a later sibling that follows those
/// of the earlier siblings. Failing that, the same for its parent. `blocks` has each node's block.
size_t place_of_skipped(const Outline& outline, std::span<const int> blocks, int skipped) {
  size_t from = 0;
  for (int b = skipped; outline.blocks[b].parent != kNone; b = outline.blocks[b].parent) {
    const int parent = outline.blocks[b].parent;
    for (size_t n = from; n < blocks.size(); ++n) {
      if (parent < blocks[n] && blocks[n] < b) from = n + 1;
    }
    for (size_t n = from; n < blocks.size(); ++n) {
      if (blocks[n] >= outline.blocks[b].end && outline.contains(parent, blocks[n])) return n;
    }
    if (from > 0) return from;
  }
  return from;
}

}  // namespace

Graph PipelinePlans::with_skipped_stages(const Graph& graph) const {
  const GraphData& data = GraphAccess::data(graph);
  // For each stage that no op is given, the first module that sets it.
  std::map<int, int> skipped;
  for (int b = 0; const LabelPtr& label : tree_.modules.labels) {
    if (const auto stage = label->config->stage_id()) skipped.try_emplace(*stage, b);
    ++b;
  }
  for (const NodeData& node : data.nodes) {
    if (const auto stage = node.site.scope->stage_id()) skipped.erase(*stage);
  }
  const std::vector<int> stages = stages_of(data);
  const bool has_first_stage = stages.empty() || std::ranges::count(stages, 0) > 0;
  if (skipped.empty() && has_first_stage) return graph;

  std::vector<int> blocks;
  for (const NodeData& node : data.nodes) {
    const Scope* scope = node.site.scope.get();
    while (!tree_.by_path.contains(scope->path())) scope = scope->previous().get();
    blocks.push_back(tree_.blocks[tree_.by_path.at(scope->path())].outline);
  }
  GraphData floored = data;
  for (const auto& [stage, module] : skipped)
    floored.stage_floors.emplace_back(place_of_skipped(tree_.modules.outline, blocks, module),
                                      stage);
  // The first stage needs no block to set it. It is skipped if the model's first tensors are.
  const auto is_read = [&](const BlockData& tensor) {
    return std::ranges::any_of(
        data.values, [&](const ValueData& value) { return value.name == tensor.scope->path(); });
  };
  const auto first = std::ranges::find(tree_.blocks, BlockType::kParameter, &BlockData::type);
  if (std::ranges::count(stages_of(floored), 0) == 0 && first != tree_.blocks.end() &&
      !is_read(*first))
    floored.stage_floors.emplace_back(0, 0);
  return GraphAccess::make(std::move(floored));
}

void PipelinePlans::sync(const SyncedNorms& norms) {
  if (std::exchange(norms_, norms) != norms) entries_.clear();
}

std::shared_ptr<const StagedGraph> PipelinePlans::plan(const Graph& traced) {
  const Graph graph = with_skipped_stages(traced);
  const GraphData& data = GraphAccess::data(graph);
  if (data.refusal) throw Error(*data.refusal);
  entries_.erase_if([](const Entry& entry) { return entry.config.has_changed(); });
  const auto is_same = [&](const Entry& entry) {
    return is_same_graph(GraphAccess::data(entry.graph), data);
  };
  const auto cut = [&] {
    return Entry{graph, ConfigWatch(data),
                 std::make_shared<StagedGraph>(norms_.applied_to(graph), devices_)};
  };
  return entries_.find_or_add(is_same, cut).staged;
}

std::shared_ptr<const StagedGraph> PipelinePlans::with_deliveries(
    const StagedGraph& staged, std::span<const Delivery> deliveries) const {
  return std::make_shared<StagedGraph>(staged.traced(), devices_, deliveries);
}

}  // namespace blockgraph::detail
