#include "blockgraph/lazy/tensor/history.h"

#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/variable.h>

namespace blockgraph::detail {

AutogradNode history_of(const at::TensorBase& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr ? meta->grad_fn_ : AutogradNode();
}

bool is_custom_function(const torch::autograd::Node& node) {
  return std::string_view(typeid(node).name()).find("CppNode") != std::string_view::npos;
}

bool has_gradient_hooks(const at::Tensor& leaf) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(leaf);
  return meta != nullptr && (!meta->hooks_.empty() || meta->post_acc_grad_hooks_);
}

bool asks_for_grad(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->requires_grad_;
}

void require_grad_as_non_leaf(at::Tensor tensor) {
  torch::autograd::create_gradient_edge(
      tensor, make_autograd_node<torch::autograd::Error>("this tensor stands in for another"));
}

at::Tensor with_grad_like(at::Tensor tensor, GradFlags flags) {
  if (flags.requires_grad && flags.leaf) tensor.set_requires_grad(true);
  if (flags.requires_grad && !flags.leaf) require_grad_as_non_leaf(tensor);
  return tensor;
}

}  // namespace blockgraph::detail
