#pragma once

#include <list>
#include <unordered_set>

#include "blockgraph/lazy/checkpoint/saved_tensors.h"
#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Splits one micro-batch's backward on one stage. The autograd node of a product or a convolution
/// computes only the gradients for which it has an edge. So it runs once in the ordinary backward
/// without its edges to weights, and again later with those alone, on the tensors that it had then.
class WeightBackward {
 public:
  /// Says that a leaf is one of the model's weights.
  void add_weight(const at::Tensor& leaf);
  /// Finds the nodes to split. For the forward, inside `outer`. This must outlive the result.
  Around watch(Around outer);
  /// Is called before the ordinary backward.
  void hold_back();
  /// Adds the gradients that were held back to the weights.
  void run();

 private:
  struct Split {
    AutogradNode node;
    std::vector<torch::autograd::SavedVariable*> variables;
    /// The node's edges that lead to weights, with invalid ones in place of the others.
    torch::autograd::edge_list edges;
    std::vector<at::Tensor> saved;
    torch::autograd::variable_list gradients;
    /// The sum of their version counters when the first part ran.
    int64_t versions = 0;
  };
  class Keeper;

  bool leads_to_weight(const torch::autograd::Edge& edge) const;

  std::unordered_set<const at::TensorImpl*> weights_;
  std::list<Split> splits_;
};

}  // namespace blockgraph::detail
