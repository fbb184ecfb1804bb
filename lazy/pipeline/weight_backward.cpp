#include "blockgraph/lazy/pipeline/weight_backward.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "blockgraph/lazy/pipeline/step_gradients.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

bool is_one_of(const torch::autograd::Node& node, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, node.name()) > 0;
}

int64_t sum_of_versions(std::span<const at::Tensor> tensors) {
  int64_t sum = 0;
  for (const at::Tensor& tensor : tensors)
    sum += tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  return sum;
}

}  // namespace

/// Takes what a node is about to run on. It unpacks each saved tensor once, since a checkpointed
/// one would otherwise be recomputed for the second run.
class WeightBackward::Keeper : public torch::autograd::FunctionPreHook {
 public:
  explicit Keeper(Split& split) : split_(split) {}

  variable_list operator()(const variable_list& gradients) override {
    for (SavedVariable* variable : split_.variables)
      *variable = SavedVariable(split_.saved.emplace_back(variable->unpack().detach()),
                                /*is_output=*/false);
    split_.versions = sum_of_versions(gradients) + sum_of_versions(split_.saved);
    return split_.gradients = gradients;
  }

 private:
  Split& split_;
};

void WeightBackward::add_weight(const at::Tensor& leaf) {
  // A hook has to get the whole of a gradient at once.
  if (leaf.requires_grad() && torch::autograd::impl::hooks(leaf).empty())
    weights_.insert(leaf.unsafeGetTensorImpl());
}

bool WeightBackward::leads_to_weight(const Edge& edge) const {
  torch::autograd::Node* node = edge.function.get();
  while (node != nullptr && node->tensor_pre_hooks().empty() &&
         is_one_of(*node, {"TBackward0", "TransposeBackward0", "ToCopyBackward0", "ViewBackward0",
                           "UnsafeViewBackward0", "ExpandBackward0", "UnsqueezeBackward0",
                           "ReshapeAliasBackward0"}))
    node = node->next_edge(0).function.get();
  const auto* accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulator != nullptr && weights_.contains(accumulator->variable.unsafeGetTensorImpl());
}

Around WeightBackward::watch(Around outer) {
  return [this, outer = std::move(outer)](NodeId id, std::span<const at::Tensor> inputs,
                                          RunNode run) {
    const auto watched = [&] {
      const AutogradMark mark;
      const std::span<const at::Tensor> outputs = run();
      for (const AutogradNode& node : mark.nodes_since(inputs, outputs)) {
        if (!is_one_of(*node,
                       {"MmBackward0", "AddmmBackward0", "BmmBackward0", "ConvolutionBackward0"}))
          continue;
        Split& split = splits_.emplace_back(node);
        for (const SavedTensor& saved :
             saved_tensors({&node, 1}, inputs, outputs, /*with_scalars=*/true))
          split.variables.push_back(saved.variable);
      }
      return outputs;
    };
    outer ? outer(id, inputs, watched) : void(watched());
  };
}

void WeightBackward::hold_back() {
  for (auto split = splits_.begin(); split != splits_.end();) {
    for (Edge& edge : split->node->next_edges())
      split->edges.push_back(leads_to_weight(edge) ? std::exchange(edge, {}) : Edge());
    if (std::ranges::none_of(split->edges, &Edge::is_valid)) {
      split = splits_.erase(split);
    } else {
      split->node->add_pre_hook(std::make_unique<Keeper>(*split));
      ++split;
    }
  }
}

void WeightBackward::run() {
  const at::NoGradGuard no_grad;
  for (; !splits_.empty(); splits_.pop_back()) {
    Split& split = splits_.back();
    if (std::ranges::none_of(split.gradients, &at::Tensor::defined)) continue;
    if (sum_of_versions(split.gradients) + sum_of_versions(split.saved) != split.versions) {
      fail(
          "a hook or a custom Function's backward has written to a tensor that zero-bubble still "
          "needs for {}. Have it make a new tensor, or use Schedule::k1F1B.",
          split.node->name());
    }
    for (size_t i = 0; i < split.saved.size(); ++i)
      *split.variables[i] = SavedVariable(split.saved[i], /*is_output=*/false);
    split.node->next_edges() = split.edges;
    std::optional<FastKernels> kernels(FastKernels::are_for(*split.node));
    variable_list results = (*split.node)(std::move(split.gradients));
    kernels.reset();
    split.node->release_variables();
    torch::autograd::edge_list roots;
    std::vector<at::Tensor> seeds;
    for (size_t i = 0; i < results.size(); ++i) {
      if (!split.edges[i].is_valid() || !results[i].defined()) continue;
      roots.push_back(split.edges[i]);
      seeds.push_back(std::move(results[i]));
    }
    run_backward(roots, seeds);
  }
}

}  // namespace blockgraph::detail
