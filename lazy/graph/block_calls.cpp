#include "blockgraph/lazy/graph/block_calls.h"

#include <algorithm>
#include <range/v3/range/conversion.hpp>
#include <range/v3/view/iota.hpp>
#include <range/v3/view/transform.hpp>

namespace blockgraph::detail {
namespace {

using ScopeChain = std::vector<const Scope*>;

/// `chain_of` gives the scopes that count around a node's, the innermost first.
template <class ChainOf>
std::vector<BlockCall> find_calls(const GraphData& graph, std::span<const NodeId> nodes,
                                  ChainOf chain_of) {
  std::vector<BlockCall> calls;
  std::vector<int> open;
  for (size_t position = 0; position < nodes.size(); ++position) {
    const Scope* scope = graph[nodes[position]].site.scope.get();
    if (position == 0 || scope != graph[nodes[position - 1]].site.scope.get()) {
      ScopeChain chain = chain_of(scope);
      std::ranges::reverse(chain);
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
  return find_calls(graph, all_nodes(graph), [&](const Scope* scope) {
    ScopeChain chain;
    for (; scope != graph.root->previous().get(); scope = scope->previous().get())
      chain.push_back(scope);
    return chain;
  });
}

std::vector<BlockCall> checkpoint_regions(const GraphData& graph, std::span<const NodeId> nodes,
                                          const ConfigSet& also) {
  return find_calls(graph, nodes, [&](const Scope* scope) {
    ScopeChain chain;
    for (const Scope* item = scope; scope != nullptr; scope = scope->previous().get()) {
      if (!is_container(scope->class_name())) item = scope;
      const std::optional<bool> flag =
          also.contains(&scope->config()) ? true : scope->config().activation_checkpointing();
      if (flag == false) break;
      if (flag && (chain.empty() || chain.back() != item)) chain.push_back(item);
    }
    return chain;
  });
}

}  // namespace blockgraph::detail
