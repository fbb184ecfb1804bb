#include "blockgraph/blocks/summary.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "blockgraph/blocks/ties.h"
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
      row.precision = scope->precision();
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

/// An Identity leaves no op, but in a Sequential it runs, on what the child before it gave.
void add_identities(const detail::Tree& tree, Tally& tally) {
  const detail::ModuleIndex& modules = tree.modules;
  for (size_t b = 0; b < modules.labels.size(); ++b) {
    const auto sequence = tally.rows.find(modules.labels[b]->path);
    if (modules.labels[b]->class_name != "Sequential" || sequence == tally.rows.end()) continue;
    std::vector<TensorType> passed = sequence->second.inputs;
    for (const int child : modules.outline.blocks[b].children) {
      SummaryRow& row = tally.rows[modules.labels[child]->path];
      if (modules.labels[child]->class_name == "Identity") {
        row.calls = sequence->second.calls;
        row.inputs = row.outputs = passed;
      }
      passed = row.outputs;
    }
  }
}

}  // namespace

Summary TracedGraph::summary(std::optional<int> depth) const {
  if (depth && *depth < 0)
    detail::fail("summary: the depth is {}, and cannot be negative.", *depth);
  const Block& root = traced_->root();
  const detail::Tree& tree = detail::Tree::of(root);
  const GraphData& data = detail::GraphAccess::data(graph());
  const detail::Ties ties(tree);
  std::unordered_set<int> used;
  const auto note_use = [&](ValueId id) {
    if (data[id].role == Role::kParameter) used.insert(ties.first(tree.by_path.at(data[id].name)));
  };
  for (const NodeData& node : data.nodes) std::ranges::for_each(node.inputs, note_use);
  std::ranges::for_each(data.outputs, note_use);

  Tally tally(data);
  add_identities(tree, tally);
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
    std::unordered_set<int> counted;
    for (const Block& parameter : detail::Tree::sibling(root, b).parameters()) {
      const int index = detail::Tree::index_of(parameter);
      if (!counted.insert(ties.first(index)).second) continue;
      const at::Tensor tensor = tree.blocks[ties.live(index)].tensor();
      row.parameters += tensor.numel();
      (tensor.requires_grad() ? row.trainable : row.frozen) += tensor.numel();
      if (used.contains(ties.first(index))) continue;
      row.unused += tensor.numel();
      if (b == 0) summary.unused_parameters.push_back(parameter.path());
    }
    for (auto [region, end] = regions.equal_range(b); region != end; ++region) {
      if (region->second.depth <= depth.value_or(region->second.depth))
        summary.rows.push_back(region->second);
    }
  }
  static_cast<Totals&>(summary) = summary.rows.front();
  for (const NodeData& node : data.nodes) {
    if (detail::is_uncounted(node)) ++summary.uncounted_ops[node.name()];
  }
  const GraphData& fixed = detail::GraphAccess::data(traced_->graph());
  const std::vector<NodeId> nodes = detail::all_nodes(fixed);
  const bool trains =
      std::ranges::any_of(data.outputs, [&](ValueId id) { return data[id].type.requires_grad; });
  (trains ? summary.peak_training_bytes : summary.peak_inference_bytes) =
      unread_bytes() +
      detail::MemoryModel(fixed).simulate(nodes, detail::checkpoint_regions(fixed, nodes)).peak;
  summary.notes = data.notes;
  return summary;
}

}  // namespace blockgraph
