#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include "blockgraph/blocks/inspection.h"
#include "blockgraph/lazy/live/live_call.h"
#include "blockgraph/lazy/live/op_log.h"

namespace blockgraph::detail {

/// Runs one step, and shows a subclass each op of forward and each node of backward. The ops are
/// placed with hindsight, so no border has to be known in advance.
class StepObserver : public LiveWatcher {
 public:
  /// Runs forward and backward, and returns the graph of forward.
  const GraphData& run(const StepCall& call);
  void on_op(const c10::OperatorHandle& op, Stack& stack, int number, Run run) final;

 protected:
  using Gradients = std::span<const at::Tensor>;

  /// Has to call `run`, which replaces the arguments on `stack` with the results. `node` is the
  /// op's position in the graph.
  virtual void around_op(size_t node, const c10::OperatorHandle& op, const Stack& stack,
                         c10::function_ref<void()> run) = 0;
  /// Is called before a `function` of autograd's runs, which the op at `node` has made.
  virtual void before_backward(size_t /*node*/, const torch::autograd::Node& /*function*/,
                               Gradients /*given*/) {}
  virtual void after_backward(size_t /*node*/, Gradients /*given*/, Gradients /*computed*/) {}

  /// This is complete once forward has ended.
  GraphData graph_;

 private:
  void describe_graph(const Block& root);
  void run_backward(const at::Tensor& loss);

  std::optional<OpLog> log_;
  /// For each node, the placer's number for it, and autograd's next sequence number after it.
  std::vector<int> numbers_;
  std::vector<uint64_t> sequence_ends_;
  /// The regions of the nodes that hooks have made.
  std::map<size_t, LabelPtr> regions_;
  uint64_t first_sequence_ = at::sequence_number::peek();
  int graph_task_ = torch::autograd::get_current_graph_task_id();
  bool is_in_op_ = false;
};

}  // namespace blockgraph::detail
