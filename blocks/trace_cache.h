#pragma once

#include <functional>
#include <memory>
#include <typeindex>

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/leaves.h"
#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph::detail {

class Runner;
class Trace;

/// What a call gave: its tensors, and the C++ values into which they go.
struct Outcome {
  std::vector<at::Tensor> tensors;
  std::shared_ptr<const void> result;
  /// The names of the result's tensors. Only a trace fills them in.
  std::vector<std::string> names;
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

/// One trace of a function of a model, and the ways in which a call of it is served: by a replay
/// where that is known to equal eager, and otherwise by running forward. Safe to call from several
/// threads.
class BLOCKGRAPH_API TraceCache {
 public:
  /// Traces `call` now, and from then on refuses calls of another signature. A function other than
  /// forward may well call zero_grad, so its traces `watch_gradients`.
  TraceCache(const Block& root, const Invocation& call, bool watch_gradients);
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

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Stands for a tensor in a stored result, where a lazy one must not stay.
BLOCKGRAPH_API const at::Tensor& placeholder();
BLOCKGRAPH_API bool same_leaves(const Leaves& a, const Leaves& b);

}  // namespace blockgraph::detail
