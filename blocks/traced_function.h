#pragma once

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/erased_call.h"
#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph::detail {

class Caller;
class Trace;
class TraceFamily;

using Rewrite = std::function<Graph(const Graph&)>;

/// A function of a model with its graph, which is all of a `Traced` but its C++ types. It never
/// changes, and several threads may use it at once.
class BLOCKGRAPH_API TracedFunction : public std::enable_shared_from_this<TracedFunction> {
 public:
  using Pointer = std::shared_ptr<const TracedFunction>;

  static Pointer trace(const Block& root, const Example& example);
  /// Returns this function with `rewrite` applied to each of its graphs.
  Pointer edited(Rewrite rewrite) const;
  /// Returns this function frozen and optimized for inference, on a snapshot of the weights.
  Pointer optimized() const;
  /// Traces again, with these values for the named dimensions. Throws, naming the `operation`, if
  /// there are none.
  Pointer at(const DimValues& values, std::string_view operation) const;
  /// Traces `call`, and returns this very function if that gives its graph or if it is frozen.
  Pointer again(const Invocation& call, std::string_view operation) const;
  /// Returns a function whose graph can run on the arguments of `call`. That is this one, unless it
  /// has named dimensions or forward replaces a tensor that its graph reads.
  Pointer runnable_for(const Invocation& call, std::string_view operation) const;

  Outcome call(const Invocation& call) const;
  /// Throws unless the graph and eager agree on `call`.
  void verify(const Invocation& call) const;

  const Block& root() const { return root_; }
  /// Returns the trace before any edits.
  const Trace& unedited() const;
  const Graph& graph() const { return graph_; }
  /// Returns `graph()`, with the expressions of its named dimensions if it has any.
  const Graph& described() const { return described_; }
  /// Returns the means to trace again, at any values of the named dimensions.
  const TraceFamily& family() const { return *family_; }
  bool has_named_dims() const;
  bool is_optimized() const { return optimized_; }

 private:
  TracedFunction(Block root, std::shared_ptr<const TraceFamily> family, Graph graph);
  /// Makes a function of the largest trace of `family`.
  static Pointer of(const Block& root, TraceFamily family);
  /// Checks the arguments of `call`. If they have other C++ types than the traced ones, this
  /// returns the traced call with their tensors.
  std::optional<Invocation> substitute_for(const Invocation& call,
                                           std::string_view operation) const;

  Block root_;
  std::shared_ptr<const TraceFamily> family_;
  Graph graph_, described_;
  std::shared_ptr<Caller> caller_;
  bool optimized_ = false;
};

}  // namespace blockgraph::detail
