#include "blockgraph/blocks/summary.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "blockgraph/blocks/traced.h"
#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/stages.h"
#include "blockgraph/lazy/planning/memory.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::GraphData;
using detail::NodeData;

/// A row for each path that ops ran in, with what the graph alone tells.
class Tally {
 public:
  explicit Tally(const GraphData& graph) : graph_(graph) {
    const std::vector<int> stages = detail::stages_of(graph);
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      add_node(graph.nodes[n], stages.empty() ? std::nullopt : std::optional(stages[n]));
    }
    for (const ValueId output : graph.outputs) add_crossings(output, {});
  }

  std::map<std::string, SummaryRow, std::less<>> rows;

 private:
  /// Returns the scopes from the root's down to the node's.
  std::vector<const Scope*> chain_of(const NodeData& node) const {
    std::vector<const Scope*> chain;
    for (const Scope* scope = node.site.scope.get(); scope != graph_.root->previous().get();
         scope = scope->previous().get()) {
      chain.push_back(scope);
    }
    std::ranges::reverse(chain);
    return chain;
  }

  void add_node(const NodeData& node, std::optional<int> stage) {
    const std::vector<const Scope*> chain = chain_of(node);
    const int64_t multiply_adds = detail::multiply_adds(graph_, node);
    const int64_t bytes = detail::activation_bytes(graph_, node);
    const bool checkpointed = node.site.scope->activation_checkpointing();
    for (const Scope* scope : chain) {
      SummaryRow& row = rows[scope->path()];
      row.class_name = scope->class_name();
      row.calls = std::max(row.calls, scope->call_number() + 1);
      row.multiply_adds += multiply_adds;
      row.activation_bytes += bytes;
      ++row.ops;
      row.guessed_ops += int64_t{node.site.placement == Placement::kGuessed};
      row.ops_without_line += int64_t{node.site.opaque};
      row.checkpointed_ops += int64_t{checkpointed};
      if (!stage) continue;
      const auto place = std::ranges::lower_bound(row.stages, *stage);
      if (place == row.stages.end() || *place != *stage) row.stages.insert(place, *stage);
    }
    for (const ValueId input : node.inputs) add_crossings(input, chain);
  }

  /// Notes the value at each border between where it was made and the scopes `to`.
  void add_crossings(ValueId id, const std::vector<const Scope*>& to) {
    const detail::ValueData& value = graph_[id];
    if (!value.producer && value.role != Role::kInput) return;
    const std::vector<const Scope*> from =
        value.producer ? chain_of(graph_[*value.producer]) : std::vector<const Scope*>();
    const auto [left, entered] = std::ranges::mismatch(from, to);
    const auto note = [&](const Scope* scope, auto list) {
      if (scope->call_number() == 0 && noted_[scope].insert(id).second)
        (rows[scope->path()].*list).push_back(value.type);
    };
    std::for_each(left, from.end(), [&](const Scope* scope) { note(scope, &SummaryRow::outputs); });
    std::for_each(entered, to.end(), [&](const Scope* scope) { note(scope, &SummaryRow::inputs); });
  }

  const GraphData& graph_;
  std::unordered_map<const Scope*, std::unordered_set<ValueId>> noted_;
};

}  // namespace

Summary TracedGraph::summary(std::optional<int> depth) const {
  if (depth && *depth < 0)
    detail::fail("summary: the depth is {}, and cannot be negative.", *depth);
  const Block& root = cache_->root();
  const detail::Tree& tree = detail::Tree::of(root);
  const GraphData& data = detail::GraphAccess::data(graph());
  std::unordered_set<const detail::Identity*> used;
  for (const NodeData& node : data.nodes) {
    for (const ValueId input : node.inputs) {
      if (data[input].role == Role::kParameter)
        used.insert(tree.blocks[tree.by_path.at(data[input].name)].identity.get());
    }
  }
  for (const ValueId output : data.outputs) {
    if (data[output].role == Role::kParameter)
      used.insert(tree.blocks[tree.by_path.at(data[output].name)].identity.get());
  }
  const auto is_used = [&](const Block& block) {
    return used.contains(tree.blocks[detail::Tree::index_of(block)].identity.get());
  };

  Tally tally(data);
  // A region's row goes under the nearest block in its path.
  std::multimap<int, SummaryRow> regions;
  for (auto& [path, row] : tally.rows) {
    if (tree.by_path.contains(path)) continue;
    std::string_view owner = path;
    for (; !tree.by_path.contains(owner); ++row.depth)
      owner = owner.substr(0, owner.rfind('.') == owner.npos ? 0 : owner.rfind('.'));
    row.path = path;
    row.depth += tree.blocks[tree.by_path.at(owner)].depth;
    regions.emplace(tree.by_path.at(owner), row);
  }

  Summary summary;
  for (int b = 0; b < std::ssize(tree.blocks); ++b) {
    const detail::BlockData& block = tree.blocks[b];
    if (block.type != BlockType::kModule || block.depth > depth.value_or(block.depth)) continue;
    SummaryRow& row = summary.rows.emplace_back(tally.rows[block.scope->path()]);
    row.path = block.scope->path();
    row.class_name = block.scope->class_name();
    row.depth = block.depth;
    for (const Block& parameter : detail::Tree::sibling(root, b).parameters()) {
      const at::Tensor tensor = parameter.origin().tensor;
      row.parameters += tensor.numel();
      (tensor.requires_grad() ? row.trainable : row.frozen) += tensor.numel();
      if (is_used(parameter)) continue;
      row.unused += tensor.numel();
      if (b == 0) summary.unused_parameters.push_back(parameter.path());
    }
    for (auto [region, end] = regions.equal_range(b); region != end; ++region) {
      if (region->second.depth <= depth.value_or(region->second.depth))
        summary.rows.push_back(region->second);
    }
  }
  static_cast<Totals&>(summary) = summary.rows.front();
  if (std::ranges::any_of(data.outputs, [&](ValueId id) { return data[id].type.requires_grad; })) {
    const std::vector<NodeId> nodes = detail::all_nodes(data);
    summary.peak_training_bytes =
        unread_bytes() +
        detail::MemoryModel(data).simulate(nodes, detail::checkpoint_regions(data, nodes)).peak;
  }
  return summary;
}

}  // namespace blockgraph
