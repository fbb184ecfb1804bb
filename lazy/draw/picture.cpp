#include "blockgraph/lazy/draw/picture.h"

#include <unordered_map>

#include "blockgraph/lazy/graph/stages.h"

namespace blockgraph::detail {

Picture::Picture(const GraphData& graph)
    : calls{{.scope = graph.root.get()}}, stages(stages_of(graph)) {
  std::unordered_map<const Scope*, int> known;
  for (uint32_t n = 0; n < graph.nodes.size(); ++n) {
    const Site& site = graph.nodes[n].site;
    std::vector<const Scope*> missing;
    const Scope* scope = site.scope.get();
    for (; !known.contains(scope) && scope->previous() != graph.root->previous();
         scope = scope->previous().get()) {
      missing.push_back(scope);
    }
    int call = known[scope];
    for (; !missing.empty(); missing.pop_back()) {
      const int added = static_cast<int>(calls.size());
      calls[call].calls.push_back(added);
      calls.push_back({.scope = missing.back(), .parent = call, .depth = calls[call].depth + 1});
      call = known[missing.back()] = added;
    }
    call_of_node.push_back(call);
    calls[call].nodes.push_back(NodeId{n});
    for (; call != kNone; call = calls[call].parent) {
      ++calls[call].ops;
      calls[call].last = NodeId{n};
      calls[call].guessed += size_t{site.placement == Placement::kGuessed};
      if (!stages.empty()) calls[call].stages.insert(stages[n]);
    }
  }
}

bool Picture::is_closed(int call, int depth) const {
  const Call& c = calls[call];
  return c.depth >= depth || (call != 0 && c.is_small());
}

int Picture::fitting_depth(size_t boxes) const {
  // By depth: the calls there, and the nodes that those have of their own.
  std::vector<std::pair<size_t, size_t>> levels;
  for (const Call& call : calls) {
    if (std::ssize(levels) <= call.depth) levels.resize(call.depth + 1);
    ++levels[call.depth].first;
    levels[call.depth].second += call.is_small() ? 1 : call.nodes.size();
  }
  levels.emplace_back();
  size_t open = levels[0].second;
  int depth = 1;
  for (; depth + 1 < std::ssize(levels); ++depth) {
    open += levels[depth].second;
    if (open + levels[depth + 1].first > boxes) break;
  }
  return depth;
}

}  // namespace blockgraph::detail
