#pragma once

#include <functional>
#include <unordered_map>
#include <variant>

#include "blockgraph/lazy/graph/order.h"

namespace blockgraph {

namespace detail {
class Draft;
}

class GraphEditor;

/// Is told of each edit once it is made, and of each that a revert takes back, as its opposite. To
/// veto an edit it throws; the edit is then reverted, and the exception goes on to the caller.
class BLOCKGRAPH_API GraphObserver {
 public:
  virtual ~GraphObserver() = default;
  virtual void on_attach(const GraphEditor& /*editor*/) {}
  virtual void on_detach(const GraphEditor& /*editor*/) {}
  virtual void on_import(const Node& /*node*/) {}
  virtual void on_prune(const Node& /*node*/) {}
  /// `reader` is nullopt for the graph's outputs.
  virtual void on_change(const std::optional<Node>& /*reader*/, const Value& /*from*/,
                         const Value& /*to*/) {}
  /// Heeded by `validate` and `finish`.
  virtual std::vector<Ordering> orderings(const GraphEditor& /*editor*/) { return {}; }
  /// Throws to reject the graph as a whole.
  virtual void validate(const GraphEditor& /*editor*/) {}
};

/// A new graph, and where the old one's nodes and values are in it, if they still are.
struct Clone {
  Graph graph;
  std::unordered_map<NodeId, NodeId> nodes;
  std::unordered_map<ValueId, ValueId> values;
};

/// Edits a copy of a graph. Ids stay as they are until `finish`, and it takes the original's nodes
/// and values as well as its own; those of any other graph are refused. An edit that throws changes
/// nothing.
class BLOCKGRAPH_API GraphEditor {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// A state to revert to.
  enum class Mark : size_t {};  // NOLINT(performance-enum-size)

  explicit GraphEditor(const Graph& graph);
  GraphEditor(const GraphEditor&) = delete;
  GraphEditor& operator=(const GraphEditor&) = delete;
  ~GraphEditor();

  /// The present ones, in program order.
  std::vector<Node> nodes() const;
  Node node(NodeId id) const;
  Value value(ValueId id) const;
  std::vector<Node> readers(const Value& value) const;
  std::vector<Value> outputs() const;

  /// Traces `compute` on lazy tensors for `inputs`, and puts its ops in the block of `place`, just
  /// before that node or else right after their inputs exist. A tensor that it captures is read
  /// live.
  std::vector<Value> add(const Node& place, const std::vector<Value>& inputs,
                         const std::function<Tensors(const Tensors&)>& compute);
  /// Likewise copies the nodes of `from` that compute `outputs`. `bindings` pairs values of `from`
  /// with those here that stand for them. Throws, with the way to an output, if an input is
  /// missing.
  std::vector<Value> import(const Node& place, const Graph& from, const std::vector<Value>& outputs,
                            const std::vector<std::pair<Value, Value>>& bindings);
  /// A value that the graph keeps a copy of.
  Value constant(const at::Tensor& tensor);

  /// Lets all that read `old` read `replacement`, but for the nodes that were added with that, and
  /// prunes what only served `old` and neither writes nor draws. Throws if their sizes, strides,
  /// dtype or device differ, or if a write in place would be seen by other readers than before.
  void replace(const Value& old, const Value& replacement);
  /// Removes a node, even one that writes or draws. Throws if its outputs are in use.
  void erase(const Node& node);
  /// Appends to the outputs the value as it is when made.
  void add_output(const Value& value);

  /// Returns the present state of the edits, for `revert`.
  Mark mark() const;
  /// This is another name for `mark`. It has nothing to do with activation checkpointing.
  Mark checkpoint() const { return mark(); }
  /// Takes back every edit since `mark`.
  void revert(Mark mark);
  /// Throws if an invariant is broken, such as by a cycle.
  void lint() const;
  /// That, with the observers' orderings and verdicts.
  void validate() const;

  void attach(std::shared_ptr<GraphObserver> observer);
  void detach(const std::shared_ptr<GraphObserver>& observer);

  /// Validates, and returns the graph as it is now.
  Clone finish() const;

 private:
  friend class detail::Draft;
  std::unique_ptr<detail::Draft> draft_;
};

struct Replacement {
  Value value;
  /// Another value of the graph, or a constant.
  std::variant<Value, at::Tensor> with;
};

/// A replaced input stays among the inputs, unread.
BLOCKGRAPH_API Clone clone(const Graph& graph, const std::vector<Replacement>& replacements = {});
BLOCKGRAPH_API void lint(const Graph& graph);

}  // namespace blockgraph
