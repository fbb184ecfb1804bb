#include "blockgraph/lazy/graph/config_use.h"

#include <algorithm>
#include <unordered_map>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Calls `visit` with the first node of each list of candidates.
void for_each_guess(const GraphData& graph, c10::function_ref<void(const NodeData&)> visit) {
  std::unordered_set<const void*> seen;
  for (const NodeData& node : graph.nodes) {
    if (node.site.candidates && seen.insert(node.site.candidates.get()).second) visit(node);
  }
}

std::string remedy_for_guess(const Site& site) {
  constexpr std::string_view kGuard =
      "that block's method with `blockgraph::ScopeGuard guard(*this);`";
  if (site.opaque) return fmt::format("Compile the model with -g1, or start {}.", kGuard);
  if (site.location.line == 0 || !source_line(site.location).empty())
    return fmt::format("Start {}.", kGuard);
  return fmt::format(
      "The name on the calling line may settle this where the program was built, but {} cannot be "
      "read here. Put it there, or start {}.",
      site.location.file, kGuard);
}

template <class Setting>
void require_agreement(const NodeData& node, std::string_view operation, std::string_view what,
                       Setting setting) {
  const std::vector<LabelPtr>& labels = *node.site.candidates;
  const auto first = std::ranges::adjacent_find(labels, std::not_equal_to(), setting);
  if (first == labels.end()) return;
  fail("{}: {} in {} may have run in {} or in {}, which differ in {}. {}", operation, node.name(),
       where(node.site), display_path(first[0]->path, first[0]->class_name),
       display_path(first[1]->path, first[1]->class_name), what, remedy_for_guess(node.site));
}

bool is_within(std::string_view path, std::string_view block) {
  return block.empty() ||
         (path.starts_with(block) && (path.size() == block.size() || path[block.size()] == '.'));
}

}  // namespace

ConfigWatch::ConfigWatch(const GraphData& graph) {
  std::unordered_set<const void*> seen;
  for (const NodeData& node : graph.nodes) {
    for (const Scope* scope = node.site.scope.get(); scope != nullptr && seen.insert(scope).second;
         scope = scope->previous().get()) {
      if (seen.insert(&scope->config()).second)
        configs_.emplace_back(&scope->config(), scope->config());
    }
  }
  for_each_guess(graph, [&](const NodeData& node) {
    for (const LabelPtr& candidate : *node.site.candidates) {
      for (const BlockLabel* label = candidate.get(); label != nullptr && seen.insert(label).second;
           label = label->parent.get()) {
        configs_.emplace_back(label->config.get(), *label->config);
      }
    }
  });
}

bool ConfigWatch::has_changed() const {
  return std::ranges::any_of(configs_, [](const auto& pair) { return *pair.first != pair.second; });
}

void check_guessed_checkpoints(const GraphData& graph) {
  const auto region_of = [](const LabelPtr& candidate) -> const BlockLabel* {
    const BlockLabel* item = candidate.get();
    for (const BlockLabel* label = item; label != nullptr; label = label->parent.get()) {
      if (!is_container(label->class_name)) item = label;
      if (const auto on = label->config->activation_checkpointing()) return *on ? item : nullptr;
    }
    return nullptr;
  };
  for_each_guess(graph, [&](const NodeData& node) {
    require_agreement(node, "graph", "checkpointing", region_of);
  });
}

void check_guessed_stages(const GraphData& graph, std::span<const int> stages) {
  for (size_t n = 0; n < graph.nodes.size(); ++n) {
    const NodeData& node = graph.nodes[n];
    if (!node.site.candidates) continue;
    int by_dataflow = kNone;
    for (const ValueId input : node.inputs) {
      if (const auto producer = graph[input].producer)
        by_dataflow = std::max(by_dataflow, stages[index(*producer)]);
    }
    require_agreement(node, "pipeline", "stage", [&](const LabelPtr& candidate) {
      for (const BlockLabel* label = candidate.get(); label; label = label->parent.get()) {
        if (const auto id = label->config->stage_id()) return *id;
      }
      return by_dataflow != kNone ? by_dataflow : stages[n];
    });
  }
}

void check_guessed_border(const GraphData& graph, std::string_view block,
                          std::string_view operation) {
  for (const NodeData& node : graph.nodes) {
    if (!node.site.candidates) continue;
    const std::string& own = node.site.scope->path();
    // An op below the block that was guessed would be as far below another.
    const bool is_below = std::ranges::none_of(
        *node.site.candidates, [&](const LabelPtr& label) { return label->path == own; });
    require_agreement(node, operation, fmt::format("whether they are in {}", block),
                      [&](const LabelPtr& label) {
                        return is_within(label->path, block)               ? 1
                               : is_below && is_within(block, label->path) ? 2
                                                                           : 0;
                      });
  }
}

ConfigSet blocks_with_unsure_borders(const GraphData& graph) {
  ConfigSet unsure;
  for_each_guess(graph, [&](const NodeData& node) {
    std::unordered_map<const BlockLabel*, size_t> inside;
    for (const LabelPtr& candidate : *node.site.candidates) {
      for (const BlockLabel* label = candidate.get(); label; label = label->parent.get())
        ++inside[label];
    }
    // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the result is a set.
    for (const auto& [label, count] : inside) {
      if (count < node.site.candidates->size()) unsure.insert(label->config.get());
    }
  });
  return unsure;
}

}  // namespace blockgraph::detail
