#pragma once

#include "blockgraph/lazy/graph/graph_data.h"
#include "blockgraph/lazy/passes/editor.h"

namespace blockgraph::detail {

/// What a GraphEditor works on: a graph whose nodes are only ever appended or marked as erased,
/// with their order kept beside them, and a log by which to undo. Its edits check nothing.
class Draft {
 public:
  /// A node's place in the program. A longer key lies beside the node whose key it extends.
  using Key = c10::SmallVector<uint32_t, 3>;
  static constexpr uint32_t kEnd = std::numeric_limits<uint32_t>::max();

  explicit Draft(const Graph& original);
  static Draft& of(const GraphEditor& editor) { return *editor.draft_; }

  /// `storage`, `view_of` and `writers` hold as of the last `refresh`.
  const GraphData& graph() const { return graph_; }
  /// Notes that nodes have been copied from `other`.
  void add_origins(const GraphData& other) {
    for (const auto& origin : other.origins) {
      if (std::ranges::count(graph_.origins, origin) == 0) graph_.origins.push_back(origin);
    }
  }
  const NodeData& operator[](NodeId id) const { return graph_[id]; }
  const ValueData& operator[](ValueId id) const { return graph_[id]; }
  template <class Handle>
  auto own(const Handle& handle, std::string_view operation) const {
    const bool original = &GraphAccess::owner(handle) == &GraphAccess::data(original_);
    return original ? handle.id() : GraphAccess::own(graph_, handle, operation);
  }

  bool is_erased(NodeId node) const { return nodes_[index(node)].erased; }
  bool is_before(NodeId a, NodeId b) const;
  /// Equal for nodes that were inserted together; 0 for the original's.
  uint32_t batch_of(NodeId node) const { return nodes_[index(node)].batch; }
  /// Returns the nodes that read `value`, in no particular order.
  std::vector<NodeId> readers(ValueId value) const;
  /// Counts the uses of `value` by nodes and as an output.
  int uses(ValueId value) const { return values_[index(value)].uses; }
  bool is_output(ValueId value) const { return values_[index(value)].outputs > 0; }
  /// The input of its producer whose memory it shares.
  std::optional<ValueId> alias_of(ValueId value) const;
  /// Whether it only computes its outputs.
  bool is_pure(NodeId id) const;

  /// The present nodes by their keys.
  std::vector<NodeId> by_key() const;
  /// Returns the present nodes in sorted order, and works out again which values share memory and
  /// which nodes write to it.
  std::vector<NodeId> refresh(std::span<const Ordering> extra = {});
  /// Returns the node's position in the order of the last `refresh`.
  size_t rank(NodeId node) const { return nodes_[index(node)].rank; }

  /// Nodes that go in one after the other.
  struct Batch {
    Key key;
    uint32_t number = 0;
    Site site;
  };
  Batch begin_batch(NodeId place, std::span<const ValueId> inputs);
  Batch begin_batch(NodeId place) { return begin_batch(place, {}); }
  /// `storage` tells which new values share memory other than through a node's input.
  ValueId add_value(ValueData value, std::optional<uint32_t> storage = std::nullopt);
  uint32_t new_storage() { return storages_++; }
  ValueId add_constant(at::Tensor tensor, std::string name = "", Role role = Role::kConstant);
  /// `aliases` has, for some of its results, the position among its inputs of the one it views.
  NodeId insert(Batch& batch, NodeData node, std::span<const std::optional<uint32_t>> aliases = {});
  /// Inserts an op with one result, and returns that.
  ValueId emit(Batch& batch, NodeData node, const TensorType& type,
               std::optional<uint32_t> alias = std::nullopt);
  void rewire(ValueId from, ValueId to, uint32_t except_batch = kEnd);
  void erase(NodeId node);
  /// Erases the producer of `value` if it is pure and unused, and so on upwards.
  void prune(ValueId value);
  void add_output(ValueId value);
  /// Counts as a use, which keeps `value` from being pruned.
  void hold(ValueId value, int change) { values_[index(value)].uses += change; }

  size_t mark() const { return undo_.size(); }
  void revert(size_t mark);
  /// Runs `edits`, and reverts them if it throws.
  void atomically(c10::function_ref<void()> edits);

  std::vector<std::shared_ptr<GraphObserver>> observers;

 private:
  struct NodeState {
    Key key;
    uint32_t batch = 0;
    bool erased = false;
    size_t rank = 0;
  };
  struct ValueState {
    /// May list a node that no longer reads it, or one twice.
    c10::SmallVector<NodeId, 2> readers;
    int uses = 0, outputs = 0;
    std::optional<uint32_t> alias;
    uint32_t storage = 0;
  };

  void set_erased(NodeId node, bool erased);
  void swap_input(NodeId id, std::span<const uint32_t> positions, ValueId to);
  void swap_outputs(std::span<const uint32_t> positions, ValueId to);
  void notify(c10::function_ref<void(GraphObserver&)> event);
  template <class Item>
  void grow(std::vector<Item>& items);

  Graph original_;
  GraphData graph_;
  std::vector<NodeState> nodes_;
  std::vector<ValueState> values_;
  uint32_t storages_ = 0, batches_ = 0;
  std::vector<std::function<void()>> undo_;
  bool reverting_ = false;
  /// Outgrown lists, into which the spans that a handle gave out may still point.
  std::vector<std::shared_ptr<void>> outgrown_;
};

/// For each of the node's results, the position among its inputs of one that shares its memory.
std::vector<std::optional<uint32_t>> aliases_of(const GraphData& graph, const NodeData& node);

/// Copies `value` at `place`, before an op overwrites it, and makes the copy an output. With grad,
/// the copy is also written back, so that the gradient of later ops passes through it.
void add_copy_as_output(GraphEditor& editor, const Node& place, const Value& value);

}  // namespace blockgraph::detail
