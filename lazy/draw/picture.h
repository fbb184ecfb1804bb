#pragma once

#include <set>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// A graph's nodes gathered into the calls that they ran in.
struct Picture {
  struct Call {
    const Scope* scope = nullptr;
    int parent = kNone;
    int depth = 0;
    std::vector<int> calls;
    /// Its own nodes, without those of the calls inside it.
    std::vector<NodeId> nodes;
    /// These count what is inside, too.
    size_t ops = 0;
    size_t guessed = 0;
    std::set<int> stages;
    std::optional<NodeId> last;

    /// Whether one box can name all its ops, as for most of torch::nn's layers.
    bool is_small() const { return calls.empty() && ops > 0 && ops <= 3; }
  };

  explicit Picture(const GraphData& graph);

  /// Whether the call is one box: it is at the depth limit, or small.
  bool is_closed(int call, int depth) const;
  /// The deepest limit that gives at most `boxes` boxes, and at least 1.
  int fitting_depth(size_t boxes) const;

  /// The root's comes first, and each comes after its parent.
  std::vector<Call> calls;
  std::vector<int> call_of_node;
  /// Empty if no stage is set.
  std::vector<int> stages;
};

}  // namespace blockgraph::detail
