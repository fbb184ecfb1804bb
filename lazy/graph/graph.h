#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "blockgraph/lazy/graph/tensor_type.h"
#include "blockgraph/scope/scope.h"

namespace blockgraph {

// NOLINTBEGIN(performance-enum-size): numbers, each with a type of its own.
enum class NodeId : uint32_t {};
enum class ValueId : uint32_t {};
// NOLINTEND(performance-enum-size)

/// What a value is to its graph. An input, parameter, buffer or constant keeps its role when it is
/// also returned.
enum class Role : uint8_t { kInput, kParameter, kBuffer, kConstant, kActivation, kOutput };

namespace detail {
struct GraphData;
struct GraphAccess;
}  // namespace detail

class Graph;

/// One tensor at one point of the program. An in-place op yields a new value, a view of the old.
/// Like `Node`, this is a handle that is valid as long as its graph.
class BLOCKGRAPH_API Value {
 public:
  ValueId id() const { return id_; }
  const TensorType& type() const;
  Role role() const;
  /// Returns the name of the argument, or the path of the parameter or buffer. It is empty for a
  /// value that an op made.
  const std::string& name() const;
  /// Returns the node that made this value, if an op made it.
  std::optional<NodeId> producer() const;
  /// Returns the value whose memory this one shares, if there is one.
  std::optional<ValueId> view_of() const;

  bool operator==(const Value&) const = default;

 private:
  friend struct detail::GraphAccess;
  Value(const detail::GraphData& graph, ValueId id) : graph_(&graph), id_(id) {}
  const detail::GraphData* graph_;
  ValueId id_;
};

/// An argument of an op that is not a tensor, under its name in the op's schema.
struct Attribute {
  std::string_view name;
  c10::IValue value;
};

/// One outermost call of a libtorch op: `conv2d` is a node, and what it calls is not.
class BLOCKGRAPH_API Node {
 public:
  NodeId id() const { return id_; }
  /// Returns the op's name with its namespace, such as "aten::layer_norm".
  const std::string& op_name() const;
  std::vector<Attribute> attributes() const;
  std::span<const ValueId> inputs() const;
  std::span<const ValueId> outputs() const;

  /// Returns the call of a block in which the op ran. Ask it for the stage and the checkpointing
  /// that are in force there.
  const Scope& scope() const;
  const std::string& block_path() const { return scope().path(); }
  int call_number() const { return scope().call_number(); }
  /// Returns the innermost line of your code that led to the op.
  SourceLocation location() const;
  Placement placement() const;
  /// If the placement is a guess, returns the paths of the blocks that the op or its caller may be
  /// in.
  std::vector<std::string> candidates() const;

  /// Returns the inputs that the op changes in place.
  std::span<const ValueId> writes() const;
  /// Whether the op may draw from a random generator.
  bool is_random() const;
  /// A custom autograd::Function stands in the graph as one node. For that node, this returns the
  /// graph of the Function's backward.
  std::optional<Graph> subgraph() const;

  bool operator==(const Node&) const = default;

 private:
  friend struct detail::GraphAccess;
  Node(const detail::GraphData& graph, NodeId id) : graph_(&graph), id_(id) {}
  const detail::GraphData* graph_;
  NodeId id_;
};

/// The nodes or the values of a graph. The list keeps the graph alive, so a loop may run over the
/// items of a temporary.
template <class Item>
class Items {
 public:
  explicit Items(std::shared_ptr<const std::vector<Item>> items) : items_(std::move(items)) {}
  auto begin() const { return items_->begin(); }
  auto end() const { return items_->end(); }
  size_t size() const { return items_->size(); }
  bool empty() const { return items_->empty(); }
  BLOCKGRAPH_OUTLIVES_THIS const Item& operator[](size_t position) const {
    return items_->at(position);
  }
  BLOCKGRAPH_OUTLIVES_THIS const Item& front() const { return (*this)[0]; }
  BLOCKGRAPH_OUTLIVES_THIS const Item& back() const { return (*this)[size() - 1]; }

 private:
  std::shared_ptr<const std::vector<Item>> items_;
};

/// The nodes and values that one trace recorded. Copies are cheap and share them.
class BLOCKGRAPH_API Graph {
 public:
  /// Returns the nodes in program order.
  Items<Node> nodes() const;
  Items<Value> values() const;
  /// Returns the node with this id. Throws if the id is out of range.
  const Node& node(NodeId id) const;
  /// Returns the value with this id. Throws if the id is out of range.
  const Value& value(ValueId id) const;

  /// Returns the nodes that read `value`, in program order and each once.
  std::vector<Node> readers(const Value& value) const;

  std::span<const ValueId> inputs() const;
  /// Returns the results, followed by the tensors that forward leaves in arguments and members.
  std::span<const ValueId> outputs() const;

 private:
  friend struct detail::GraphAccess;
  struct Contents;
  explicit Graph(detail::GraphData data);
  std::shared_ptr<const Contents> contents_;
};

/// Writes a line for each value that no op made, and one for each node.
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const Graph& graph);

}  // namespace blockgraph
