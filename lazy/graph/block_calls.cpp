#include "blockgraph/lazy/graph/block_calls.h"

#include <algorithm>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>

namespace blockgraph::detail {
namespace {

using ScopeChain = std::vector<const Scope*>;

/// `chain_of` gives the scopes that count around a node's, the outermost first.
template <class ChainOf>
std::vector<BlockCall> find_calls(const GraphData& graph, std::span<const NodeId> nodes,
                                  ChainOf chain_of) {
  std::vector<BlockCall> calls;
  std::vector<int> open;
  for (size_t position = 0; position < nodes.size(); ++position) {
    const ScopePtr& scope = graph[nodes[position]].site.scope;
    if (position == 0 || scope != graph[nodes[position - 1]].site.scope) {
      const ScopeChain chain = chain_of(scope);
      size_t same = 0;
      while (same < std::min(open.size(), chain.size()) && calls[open[same]].scope == chain[same])
        ++same;
      open.resize(same);
      for (const Scope* entered : std::span(chain).subspan(same)) {
        calls.push_back({position, position, entered, open.empty() ? kNone : open.back()});
        open.push_back(static_cast<int>(calls.size()) - 1);
      }
    }
    for (const int call : open) calls[call].end = position + 1;
  }
  return calls;
}

}  // namespace

std::vector<NodeId> all_nodes(const GraphData& graph) {
  return ranges::views::iota(0U, static_cast<uint32_t>(graph.nodes.size())) |
         ranges::views::transform([](uint32_t n) { return NodeId{n}; }) | ranges::to_vector;
}

bool is_container(std::string_view class_name) {
  return class_name == "ModuleList" || class_name == "ModuleDict";
}

std::vector<BlockCall> block_calls(const GraphData& graph) {
  return find_calls(graph, all_nodes(graph), [&](const ScopePtr& innermost) {
    ScopeChain chain;
    for (const Scope* scope = innermost.get(); scope != graph.root->previous().get();
         scope = scope->previous().get())
      chain.push_back(scope);
    std::ranges::reverse(chain);
    return chain;
  });
}

std::vector<ScopePtr> regions_around(const ScopePtr& innermost, const ConfigSet& also) {
  std::vector<ScopePtr> regions;
  const ScopePtr* item = &innermost;
  for (const ScopePtr* next = item; *next != nullptr; next = &(*next)->previous()) {
    const Scope& scope = **next;
    if (!is_container(scope.class_name())) item = next;
    const std::optional<bool> flag =
        also.contains(&scope.config()) ? true : scope.config().activation_checkpointing();
    if (flag == false) break;
    if (flag && (regions.empty() || regions.back() != *item)) regions.push_back(*item);
  }
  std::ranges::reverse(regions);
  return regions;
}

std::vector<BlockCall> checkpoint_regions(const GraphData& graph, std::span<const NodeId> nodes,
                                          const ConfigSet& also) {
  return find_calls(graph, nodes, [&](const ScopePtr& scope) {
    ScopeChain chain;
    for (const ScopePtr& region : regions_around(scope, also)) chain.push_back(region.get());
    return chain;
  });
}

}  // namespace blockgraph::detail
