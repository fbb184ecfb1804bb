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

/// An observer is told of each edit once it is made. When a revert takes an edit back, it is told
/// of the opposite edit. To veto an edit it throws; the edit is then reverted, and the exception
/// goes on to the caller.
class BLOCKGRAPH_API GraphObserver {
 public:
  virtual ~GraphObserver() = default;
  virtual void on_attach(const GraphEditor& /*editor*/) {}
  virtual void on_detach(const GraphEditor& /*editor*/) {}
  virtual void on_import(const Node& /*node*/) {}
  virtual void on_prune(const Node& /*node*/) {}
  /// Is called when `reader` reads `to` in place of `from`. `reader` is nullopt for the graph's
  /// outputs.
  virtual void on_change(const std::optional<Node>& /*reader*/, const Value& /*from*/,
                         const Value& /*to*/) {}
  /// Returns further orderings of nodes, which `validate` and `finish` then respect.
  virtual std::vector<Ordering> orderings(const GraphEditor& /*editor*/) { return {}; }
  /// Is called by `validate` and `finish`, and may throw to reject the graph as a whole.
  virtual void validate(const GraphEditor& /*editor*/) {}
};

/// A new graph, with the new id of each node and value of the old graph that is still in it.
struct Clone {
  Graph graph;
  std::unordered_map<NodeId, NodeId> nodes;
  std::unordered_map<ValueId, ValueId> values;
};

/// Edits a copy of a graph. Ids stay as they are until `finish`. The editor accepts the original's
/// nodes and values as well as its own, and refuses those of any other graph. An edit that throws
/// changes nothing.
class BLOCKGRAPH_API GraphEditor {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// A state of the edits to which `revert` can go back.
  enum class Mark : size_t {};  // NOLINT(performance-enum-size)

  explicit GraphEditor(const Graph& graph);
  GraphEditor(const GraphEditor&) = delete;
  GraphEditor& operator=(const GraphEditor&) = delete;
  ~GraphEditor();

  /// Returns the nodes that the graph has now, in program order.
  std::vector<Node> nodes() const;
  Node node(NodeId id) const;
  Value value(ValueId id) const;
  std::vector<Node> readers(const Value& value) const;
  std::vector<Value> outputs() const;

  /// Traces `compute` on lazy tensors for `inputs`, adds its ops to the block of `place`, and
  /// returns its results. The ops go just before that node, or right after their inputs exist if
  /// that is later. A tensor that `compute` captures is read anew by each run of the graph.
  std::vector<Value> add(const Node& place, const std::vector<Value>& inputs,
                         const std::function<Tensors(const Tensors&)>& compute);
  /// Copies the nodes of `from` that compute `outputs` into the block of `place`, and returns the
  /// copies of `outputs`. `bindings` pairs values of `from` with the values here that stand for
  /// them. If an input is not bound, this throws and names the nodes that lead from it to an
  /// output.
  std::vector<Value> import(const Node& place, const Graph& from, const std::vector<Value>& outputs,
                            const std::vector<std::pair<Value, Value>>& bindings);
  /// Adds a copy of `tensor` to the graph as a constant.
  Value constant(const at::Tensor& tensor);

  /// Makes the readers of `old` read `replacement`, except the nodes that were added together with
  /// `replacement`. Nodes that only served `old` are pruned unless they write or draw. Throws if
  /// the sizes, strides, dtype or device differ, or if a write in place would be seen by other
  /// readers than before.
  void replace(const Value& old, const Value& replacement);
  /// Removes a node, even one that writes or draws. Throws if its outputs are in use.
  void erase(const Node& node);
  /// Appends `value` to the graph's outputs, with the contents that it has when it is made.
  void add_output(const Value& value);

  /// Returns the present state of the edits, for `revert`.
  Mark mark() const;
  /// Takes back every edit since `mark`.
  void revert(Mark mark);
  /// Throws if the graph breaks an invariant, such as by having a cycle.
  void lint() const;
  /// Throws if the graph breaks an invariant or an observer's orderings, or if an observer rejects
  /// it.
  void validate() const;

  void attach(std::shared_ptr<GraphObserver> observer);
  void detach(const std::shared_ptr<GraphObserver>& observer);

  /// Validates the graph, and returns it as it is now.
  Clone finish() const;

 private:
  friend class detail::Draft;
  std::unique_ptr<detail::Draft> draft_;
};

/// Tells `clone` to put something else in the place of a value.
struct Replacement {
  Value value;
  /// What takes the value's place: another value of the graph, or a constant.
  std::variant<Value, at::Tensor> with;
};

/// Returns a copy of the graph with the replacements made. A replaced input stays among the inputs,
/// and nothing reads it.
BLOCKGRAPH_API Clone clone(const Graph& graph, const std::vector<Replacement>& replacements = {});

}  // namespace blockgraph
