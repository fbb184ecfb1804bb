#pragma once

#include "blockgraph/blocks/trace/trace_family.h"

// The three ways in which a call of a trace is served, once its arguments have been checked.
namespace blockgraph::detail {

/// Several threads may call one at once.
class Caller {
 public:
  virtual ~Caller() = default;
  virtual Outcome call(const Invocation& call) = 0;
};

/// Runs forward for real, as the Net does.
std::shared_ptr<Caller> call_live(const Block& root);

/// Runs forward lazily, and then its graph after the family's rewrites. `edited` is what those made
/// of the largest trace. Calls take turns, since members hold lazy tensors until the graph has run.
std::shared_ptr<Caller> call_edited(const Block& root, const TraceFamily& family,
                                    const Graph& edited);

/// Freezes `graph`, which is that of `trace` or an edit of it, and optimizes it for inference.
/// Returns its caller, which never runs forward, and the optimized graph. `trace` has to outlive
/// them.
std::pair<std::shared_ptr<Caller>, Graph> call_optimized(const Block& root, const Trace& trace,
                                                         const Graph& graph);

}  // namespace blockgraph::detail
