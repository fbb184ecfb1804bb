#pragma once

#include "blockgraph/lazy/pipeline/stage_weights.h"
#include "blockgraph/lazy/pipeline/weight_backward.h"
#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// One micro-batch on one stage, from its forward to its backward. The lists of tensors are those
/// of the stage's incoming or outgoing transfers.
class StageRun {
 public:
  using Lists = std::vector<std::vector<at::Tensor>>;

  StageRun(PipelineStep& step, const Action& action, const StageWeights& weights)
      : step_(step),
        action_(action),
        batch_(step.batches[action.micro_batch]),
        stage_(batch_.staged->stages()[action.stage]),
        weights_(weights) {}

  Lists forward(Lists received);
  /// From the gradients of what it sent to those of what it received.
  Lists backward(const Lists& gradients);
  /// The second part of a split backward.
  void weight_backward() { later_.run(); }
  /// Whether no action of this run follows `action`.
  bool ends_with(const Action& action) const {
    return !step_.train || (is_split() ? action.weights : action.backward);
  }

  /// After backward: the call's arguments that need a gradient, each with this stage's part of it.
  Gradients argument_gradients() const;

 private:
  /// `tensor` on this stage's device, and if it requires grad, with a node that keeps its gradient.
  at::Tensor admit(const at::Tensor& tensor) const;
  std::vector<at::Tensor> gather(Lists received);
  /// Notes how many targets each mean loss counts. For the forward, inside `outer`.
  Around count_targets_within(Around outer);
  bool is_split() const { return step_.train && splits_backward(step_.schedule, action_.stage); }
  uint64_t seed(bool backward) const;

  PipelineStep& step_;
  Action action_;
  MicroBatch& batch_;
  const StagedGraph::Stage& stage_;
  const StageWeights& weights_;
  WeightBackward later_;
  /// For each tensor that the stage received, the node that collects its gradient, or null.
  std::vector<std::vector<AutogradNode>> inlets_;
  /// The gradient edges of the tensors that the stage sent. Keeping only edges lets the tensors go
  /// once the receiver is done.
  std::vector<std::vector<torch::autograd::Edge>> sent_;
  at::Tensor loss_;
  std::vector<std::pair<at::Tensor, at::Tensor>> arguments_;
};

}  // namespace blockgraph::detail
