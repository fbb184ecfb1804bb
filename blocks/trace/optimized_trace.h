#pragma once

#include "blockgraph/blocks/optimized.h"
#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/lazy/inference/inference.h"

namespace blockgraph::detail {

/// Serves the calls of one trace for inference: by its optimized graph or, where no one graph can
/// stand for them, by running forward on the same kernels.
class OptimizedTrace {
 public:
  /// `graph` is the trace's own, or an `edited` one. `trace` has to outlive this.
  OptimizedTrace(const Block& root, const Trace& trace, const Graph& graph, bool edited);

  const Graph& graph() const { return inference_ ? inference_->graph() : traced_; }
  /// `runner` is that of `graph()`.
  Outcome call(const Invocation& call, const Runner& runner) const;

 private:
  /// Those of the graph's state tensors that members of the model hold now.
  std::vector<const at::TensorImpl*> state_in_members() const;
  Outcome run_forward(const Invocation& call, std::string_view reason) const;

  Block root_;
  const Trace& trace_;
  Graph traced_;
  bool edited_;
  /// Why there is no `inference_`, if there is none.
  std::optional<std::string> obstacle_;
  std::optional<Inference> inference_;
  std::vector<const at::TensorImpl*> state_;
  mutable std::once_flag started_;
  mutable std::optional<Server> server_;
};

}  // namespace blockgraph::detail
