#pragma once

#include <functional>
#include <memory>
#include <typeindex>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/leaves.h"
#include "blockgraph/lazy/graph/dim.h"
#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph::detail {

class Runner;
class Trace;
class TraceFamily;

/// What a call gave: its tensors, and the C++ values into which they go.
struct Outcome {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<const void> result;
  /// The names of `tensors`. Only a trace fills them in.
  std::vector<std::string> names;
  /// The names of the arguments' constants to which the call gave another value.
  std::vector<std::string> changed_constants;
  /// The arguments after the call, or null if it did not change them. Their tensors follow the
  /// result's.
  std::shared_ptr<const void> arguments;
  /// The outputs that a rewrite added.
  std::vector<at::Tensor> extras;
};

/// A call with its C++ types erased.
struct Invocation {
  Leaves arguments;
  std::type_index types;
  /// Calls the function with these tensors in the arguments. Empty if the types do not fit it.
  std::function<Outcome(std::vector<at::Tensor>)> run;
};

/// An integer argument for which a named dimension stands.
struct NamedInteger {
  Dim dim;
  /// The name of the argument, as `Leaves` has it.
  std::string name;
  /// Where the example holds it.
  int64_t* value = nullptr;
};

/// A call that owns its function and arguments, and so can be traced again later.
struct Example {
  std::function<Invocation()> invoke;
  std::vector<NamedInteger> integers;
  /// Replaces the tensors among its arguments, in order.
  std::function<void(std::span<at::Tensor>)> set_tensors;
};

/// One trace of a function of a model, and the ways in which a call of it is served: by a replay
/// where that is known to equal eager, and otherwise by running forward. Safe to call from several
/// threads.
class BLOCKGRAPH_API TraceCache {
 public:
  /// Traces `example` now, and from then on refuses calls of another signature. A function other
  /// than forward may well call zero_grad, so its traces `watch_gradients`.
  TraceCache(const Block& root, const Example& example, bool watch_gradients);
  /// Makes a cache of the trace that `other` was given, in which `rewrite` is applied to every
  /// graph.
  TraceCache(const TraceCache& other, std::function<Graph(const Graph&)> rewrite);
  /// Selects the constructor that optimizes `other`'s trace for inference, on a snapshot of the
  /// weights.
  struct ForInference {};
  TraceCache(const TraceCache& other, ForInference tag);
  TraceCache(const TraceCache&) = delete;
  TraceCache& operator=(const TraceCache&) = delete;
  ~TraceCache();

  Outcome call(const Invocation& call);
  /// Throws unless the graph and eager agree on `call`.
  void verify(const Invocation& call) const;

  const Block& root() const;
  /// Returns the trace of the call that the constructor was given. `runner` and `graph` belong to
  /// it.
  const Trace& requested() const;
  const Runner& runner() const;
  const Graph& graph() const;
  bool is_optimized() const;

  /// Returns the traces at the other points of its named dimensions, or null if it has none.
  const TraceFamily* family() const;
  /// Returns the means to trace the function again, which has one point if no dimension is named.
  const TraceFamily& retracer() const;
  /// Returns `graph()`, with the expressions of its named dimensions if it has any.
  const Graph& described() const;
  /// Returns a cache without named dimensions, with the same rewrites, for the point with these
  /// values. Throws, naming the `operation`, if this one has none.
  std::shared_ptr<TraceCache> at(const DimValues& values, std::string_view operation) const;
  /// Returns such a cache for the point of `call`, or null if this one has no named dimensions.
  std::shared_ptr<TraceCache> at(const Invocation& call) const;

 private:
  struct State;
  explicit TraceCache(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

/// Stands for a tensor in a stored result, where a lazy one must not stay.
BLOCKGRAPH_API const at::Tensor& placeholder();
/// Returns whether a call changed its arguments, and if so adds their names to `outcome`.
BLOCKGRAPH_API bool note_changes(const Leaves& before, const Leaves& after, Outcome& outcome);

}  // namespace blockgraph::detail
