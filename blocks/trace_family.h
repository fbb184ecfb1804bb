#pragma once

#include "blockgraph/blocks/trace.h"
#include "blockgraph/lazy/dims/fit.h"

namespace blockgraph::detail {

using Rewrite = std::function<Graph(const Graph&)>;

/// Returns `graph` after each of the rewrites in turn.
Graph rewritten(Graph graph, std::span<const Rewrite> rewrites);

/// The graphs of one traced function at all points of its named dimensions. Each is traced when it
/// is asked for, in the modes of the first trace.
class TraceFamily {
 public:
  /// `largest` is the trace at the largest point, and `rewrites` are applied to every graph.
  TraceFamily(Block root, std::shared_ptr<const NamedDims> named,
              std::shared_ptr<const Trace> largest, std::vector<Rewrite> rewrites,
              bool watch_gradients);

  /// Returns the family of a trace. Throws, naming the `operation`, if it has no named dimensions.
  static const TraceFamily& of(const TraceCache& cache, std::string_view operation);

  const NamedDims& named() const { return *named_; }
  const std::shared_ptr<const NamedDims>& shared_dims() const { return named_; }

  /// Returns a tracer that refers to this family. Each of its graphs takes the model to itself.
  Tracer tracer() const;
  /// Returns a copy of the rewritten graph at the largest point that shows its expressions.
  Graph describe(const Graph& largest) const;

 private:
  Graph graph_at(const Point& point, bool placed) const;

  Block root_;
  std::shared_ptr<const NamedDims> named_;
  std::shared_ptr<const Trace> largest_;
  std::vector<Rewrite> rewrites_;
  bool watch_gradients_;
  /// Says at which point forward changed C++ state, if it did. It is then not run again. The
  /// model's gate guards this.
  mutable std::optional<std::string> stop_;
};

}  // namespace blockgraph::detail
