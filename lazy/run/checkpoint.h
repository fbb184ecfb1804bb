#pragma once

#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Some nodes of a graph and their checkpoint regions, under the config as it was.
///
/// Forward builds autograd's graph as usual, and then takes the saved tensors out of its nodes. The
/// first that backward asks for recomputes those of its region. Backward is thus the very one of a
/// plain replay, and sums in the same order.
class Checkpointing {
 public:
  Checkpointing(std::shared_ptr<const GraphData> graph, std::vector<NodeId> nodes);

  /// Is handed each recomputation, to run it.
  using Recompute = std::function<void(c10::function_ref<void()>)>;

  /// For one run of a plan of those nodes. Empty if none is checkpointed.
  Around start(Recompute recompute = [](auto work) { work(); }) const;

  struct Layout;

 private:
  std::shared_ptr<const Layout> layout_;
};

}  // namespace blockgraph::detail
