#pragma once

#include <list>

#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/saved_tensors.h"

namespace blockgraph::detail {

/// Splits one micro-batch's backward on one stage. The autograd node of a product or a convolution
/// computes only the gradients for which it has an edge. So it runs once in the ordinary backward
/// without its edges to weights, and again later with those alone, on the tensors that it had then.
class WeightBackward {
 public:
  /// Says that a leaf is one of the model's weights. Without `keeps_data`, it has no data when the
  /// later part runs.
  void add_weight(const at::Tensor& leaf, bool keeps_data);
  /// Finds the nodes to split. For the forward, inside `outer`. This must outlive the result.
  Around watch(Around outer);
  /// Is called before the ordinary backward.
  void hold_back();
  /// Adds the gradients that were held back to the weights. `before` gets the position, among the
  /// stage's nodes, of each op whose turn has come.
  void run(c10::function_ref<void(size_t)> before);

 private:
  struct Split {
    AutogradNode node;
    size_t position;
    std::vector<torch::autograd::SavedVariable*> variables;
    /// The node's edges that lead to weights, with invalid ones in place of the others.
    torch::autograd::edge_list edges;
    std::vector<at::Tensor> saved;
    torch::autograd::variable_list gradients;
    /// The sum of their version counters when the first part ran.
    int64_t versions = 0;
  };
  class Keeper;

  bool leads_to_weight(const torch::autograd::Edge& edge, bool needs_data) const;

  std::unordered_map<const at::TensorImpl*, bool> weights_;
  std::list<Split> splits_;
};

/// Runs autograd's engine on this thread, and adds to the leaves' gradients.
void run_backward(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& seeds);

}  // namespace blockgraph::detail
