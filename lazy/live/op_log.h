#pragma once

#include <unordered_map>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// Writes down the ops of a forward that runs for real, as a graph to analyse. It keeps no tensor
/// alive, and its nodes have no sites.
class OpLog {
 public:
  explicit OpLog(std::span<const at::Tensor> inputs);

  /// Returns a node for an op that is about to run, and appends its tensors to `inputs`.
  NodeData begin(const c10::OperatorHandle& op, const Stack& arguments, const Effects& effects,
                 std::vector<at::Tensor>& inputs);
  /// Adds that node with its results.
  NodeId end(NodeData node, const Stack& results);
  /// Returns the graph, with these outputs.
  GraphData finish(std::span<const at::Tensor> outputs) &&;
  /// Is called for each op of a backward that forward itself runs.
  void note_backward(const torch::autograd::Node& running);
  NodeId next_node() const { return NodeId(graph_.nodes.size()); }

 private:
  ValueId value_of(const at::Tensor& tensor);
  ValueId define(const at::Tensor& tensor, Role role);

  GraphData graph_;
  /// The results of means, by the sequence numbers of their histories.
  std::unordered_map<uint64_t, ValueId> means_;
  std::optional<ValueId> differentiated_mean_;
  uint64_t first_history_ = at::sequence_number::peek();
  /// The weak references keep the addresses, which are the keys, from being used again.
  std::unordered_map<const at::TensorImpl*, std::pair<WeakTensor, ValueId>> values_;
  std::unordered_map<const at::StorageImpl*,
                     std::pair<c10::weak_intrusive_ptr<at::StorageImpl>, ValueId>>
      bases_;
};

}  // namespace blockgraph::detail
