#pragma once

#include <algorithm>
#include <sstream>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph.h"
#include "blockgraph/scope/error.h"

namespace blockgraph {

/// Returns `roots` and all that they depend on, each after its dependencies, and otherwise in the
/// order in which `roots` and `dependencies(item)` list them. Throws for a cycle, and names its
/// items by `name(item)`. `Item` needs std::hash.
template <class Item, class Dependencies, class Name>
std::vector<Item> toposort(const std::vector<Item>& roots, Dependencies dependencies, Name name) {
  struct Visit {
    Item item;
    std::vector<Item> needs;
    size_t next = 0;
  };
  std::vector<Item> order;
  std::unordered_map<Item, bool> done;
  std::vector<Visit> path;
  const auto enter = [&](const Item& item) {
    const auto [known, is_new] = done.try_emplace(item, false);
    if (is_new) {
      auto&& needs = dependencies(item);
      path.push_back({item, {std::begin(needs), std::end(needs)}});
    } else if (!known->second) {
      constexpr ptrdiff_t kShown = 20;
      const auto first = std::ranges::find(path, item, &Visit::item);
      std::ostringstream text;
      text << "toposort: there is a cycle: ";
      for (auto visit = first; visit != path.end() && visit - first < kShown; ++visit)
        text << name(visit->item) << ", which needs ";
      text << (path.end() - first > kShown ? "more, and in the end " : "") << name(item) << '.';
      throw Error(text.str());
    }
  };
  for (const Item& root : roots) {
    enter(root);
    while (!path.empty()) {
      Visit& top = path.back();
      if (top.next < top.needs.size()) {
        enter(Item(top.needs[top.next++]));
        continue;
      }
      done[top.item] = true;
      order.push_back(std::move(top.item));
      path.pop_back();
    }
  }
  return order;
}

/// Sorts `roots` and their dependencies topologically, for items that can name themselves by being
/// written to a stream.
template <class Item, class Dependencies>
std::vector<Item> toposort(const std::vector<Item>& roots, Dependencies dependencies) {
  return toposort(roots, std::move(dependencies), std::identity());
}

/// A demand that one node runs before another.
struct Ordering {
  NodeId before, after;
};

/// Returns the nodes that compute `outputs` from `inputs`, each after all that it reads, with
/// writes and random draws in their order. Stops at `inputs`, even where they have producers. Ties
/// keep program order. An `extra` ordering counts if both its nodes are needed.
BLOCKGRAPH_API std::vector<NodeId> toposort(const Graph& graph, const std::vector<ValueId>& inputs,
                                            const std::vector<ValueId>& outputs,
                                            const std::vector<Ordering>& extra = {});

/// Whether node `b` has to run before node `a` can, which includes a write by `b` to memory that
/// `a` reads.
BLOCKGRAPH_API bool depends_on(const Graph& graph, const Node& a, const Node& b);
/// Whether value `a` is computed from value `b`, directly or through a write in place.
BLOCKGRAPH_API bool depends_on(const Graph& graph, const Value& a, const Value& b);

}  // namespace blockgraph
