#pragma once

#include <unordered_map>

#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/run/sandbox.h"
#include "blockgraph/lazy/trace/bindings.h"

namespace blockgraph::detail {

/// Computes the values that forward asks for while its graph is still growing. It runs only the
/// nodes that an answer needs, and each of those once, so all answers together cost at most one
/// forward. The model and the generators stay as they are.
class Evaluator {
 public:
  /// Gives the real tensor for a value that no op made, or an undefined one if there is none.
  using Examples = std::function<at::Tensor(ValueId)>;

  Evaluator(GraphData& graph, const Bindings& bindings, Examples examples)
      : graph_(graph), bindings_(bindings), examples_(std::move(examples)) {}

  /// `value` as it is after the last node. Throws NeedsData if it depends on a lazy source.
  at::Tensor evaluate(ValueId value);
  /// Gives a result of the last node that is known, though the node reads something lazy.
  void provide(ValueId value, const at::Tensor& tensor);

  /// Set for a graph that will not draw as eager does, which a pipeline's does not. A draw that an
  /// answer needs is then made for good, and its node becomes a copy of the numbers drawn.
  bool keeps_draws = false;

 private:
  struct NodeState {
    /// The nodes that have to run first.
    c10::SmallVector<NodeId, 4> after;
    bool done = false;
  };
  struct MemoryState {
    std::optional<NodeId> writer;
    /// Since that write.
    std::vector<NodeId> readers;
    /// How many nodes that can run, and have not, read it.
    int waiting = 0;
    /// The lazy source on which a write to it depends, or kNoValue.
    ValueId lacks = kNoValue;
    /// The values of `known_` that lie in this storage.
    std::vector<ValueId> values;
  };
  struct Known {
    at::Tensor tensor;
    GradFlags flags;
  };

  void catch_up();
  void add_node(NodeId id);
  /// The lazy source that `value` depends on, or kNoValue.
  ValueId lack_of(ValueId value) const;
  std::vector<NodeId> take_nodes_for(ValueId value);
  /// Copies the memory from outside that these nodes write to, or need on another device.
  void protect_sources(std::span<const NodeId> nodes, const Plan& plan);
  at::Tensor fetch(ValueId value) const;
  void remember(ValueId value, const at::Tensor& tensor);
  void run(std::span<const NodeId> nodes);
  void keep_draw(NodeId id, const at::Tensor& drawn);
  bool is_needed(uint32_t storage) const;
  void forget_unneeded();

  GraphData& graph_;
  const Bindings& bindings_;
  Examples examples_;
  Sandbox sandbox_;
  PrivateDraws draws_;
  std::vector<NodeState> nodes_;
  /// For each value that a node made, the lazy source that it depends on, or kNoValue.
  std::vector<ValueId> lacks_;
  std::vector<MemoryState> memories_;
  std::optional<NodeId> last_draw_;
  std::unordered_map<ValueId, Known> known_;
  /// The storages of those, and how many there were when they were last looked through.
  std::vector<uint32_t> held_;
  size_t held_at_last_look_ = 0;
};

}  // namespace blockgraph::detail
