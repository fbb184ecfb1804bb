#pragma once

#include "blockgraph/blocks/trace/warmup.h"
#include "blockgraph/blocks/traced_function.h"
#include "blockgraph/lazy/dims/fit.h"

namespace blockgraph::detail {

/// Returns `graph` after each of the rewrites in turn.
Graph rewritten(Graph graph, std::span<const Rewrite> rewrites);

/// The graphs of one traced function at all points of its named dimensions. Each is traced when it
/// is asked for, in the modes of the first trace.
class TraceFamily {
 public:
  /// `largest` is the trace at the largest point, and `rewrites` are applied to every graph.
  TraceFamily(Block root, std::shared_ptr<const NamedDims> named,
              std::shared_ptr<const Trace> largest, std::vector<Rewrite> rewrites);

  /// Returns the family of a trace. Throws, naming the `operation`, if it has no named dimensions.
  static const TraceFamily& of(const TracedFunction& traced, std::string_view operation);

  const NamedDims& named() const { return *named_; }
  const std::shared_ptr<const NamedDims>& shared_dims() const { return named_; }
  const std::shared_ptr<const Trace>& shared_largest() const { return largest_; }
  const std::vector<Rewrite>& rewrites() const { return rewrites_; }
  /// Returns this family with one more rewrite.
  TraceFamily with(Rewrite rewrite) const;

  /// Runs forward lazily as the next call would, and as the one after it. Throws unless both give
  /// the graph of `largest` and the second changes nothing but Tensor members.
  void require_steady(const Freezing& freezing) const;
  /// Runs forward lazily as it ran for `largest`, and returns where the two graphs first differ.
  std::optional<std::string> find_drift() const;

  /// Traces the function anew on lazy tensors alone, and returns the family of the model as it
  /// would be after its first call. The model stays as it is.
  TraceFamily after_first_call() const;

  bool is_warmed_up() const { return !warmups_.empty(); }
  /// Returns the graph at `point` after a first call at that point, and after those of this family.
  std::pair<Graph, Graph> after_either_first_call(const Point& point) const;

  const Trace& largest() const { return *largest_; }
  /// Returns the rewritten graph of that trace.
  Graph largest_graph() const { return finish(largest_->graph(), warmups_); }
  /// Returns the trace of a call that follows one of the same sizes. A change that forward makes
  /// even then is to its state. One that only `largest` shows is to a cache.
  const Trace& steady() const { return steady_ ? *steady_ : *largest_; }

  /// Returns a tracer that refers to this family. Each of its graphs takes the model to itself.
  Tracer tracer() const;
  /// Returns a copy of the rewritten graph at the largest point that shows its expressions.
  Graph describe(const Graph& largest) const;

 private:
  Graph graph_at(Point& point, bool placed) const;
  /// Runs forward after these warm-ups. The caller must have the model to itself.
  Recording record_at(const Point& point, bool placed, std::span<const Warmup> warmups) const;
  std::shared_ptr<const Trace> trace_at(const Point& point, std::span<const Warmup> warmups,
                                        bool keeps_changes) const;
  Graph finish(Graph graph, std::span<const Warmup> warmups) const;

  Block root_;
  std::shared_ptr<const NamedDims> named_;
  std::shared_ptr<const Trace> largest_;
  std::vector<Rewrite> rewrites_;
  /// These three are set by `after_first_call`.
  bool all_lazy_ = false;
  std::vector<Warmup> warmups_;
  std::shared_ptr<const Trace> steady_;
  /// Says at which point forward made a change that cannot be undone, if it did. It is then not run
  /// again. The model's gate guards this.
  mutable std::optional<std::string> stop_;
};

}  // namespace blockgraph::detail
