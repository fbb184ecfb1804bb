#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <optional>

// What autograd knows about a tensor: its history, its flags and its version.
namespace blockgraph::detail {

using AutogradNode = decltype(torch::autograd::Edge::function);

/// Autograd's nodes are behind a shared_ptr or an intrusive_ptr, by the version of libtorch.
template <class Node, class... Args>
auto make_autograd_node(Args&&... args) {
  if constexpr (std::constructible_from<AutogradNode, std::shared_ptr<Node>>) {
    return std::make_shared<Node>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  }
}

/// Unlike Tensor::grad_fn, this neither rebuilds a view's nor throws.
AutogradNode history_of(const at::TensorBase& tensor);

/// Whether a custom autograd::Function made the node.
bool is_custom_function(const torch::autograd::Node& node);

/// The flag that set_requires_grad sets, as opposed to having a history.
bool asks_for_grad(const at::Tensor& tensor);

/// Whether a leaf has a hook that runs before or after its gradient is accumulated.
bool has_gradient_hooks(const at::Tensor& leaf);

/// Some ops choose their kernel by requires_grad, and only a non-leaf may be written to.
struct GradFlags {
  bool requires_grad = false;
  bool leaf = true;
  static GradFlags of(const at::Tensor& tensor) {
    return {tensor.requires_grad(), tensor.is_leaf()};
  }
};
at::Tensor with_grad_like(at::Tensor tensor, GradFlags flags);
/// Gives `tensor` a grad_fn that is never run.
void require_grad_as_non_leaf(at::Tensor tensor);

/// A tensor's version at one moment, which does not keep its memory alive.
class VersionCheck {
 public:
  VersionCheck() = default;
  explicit VersionCheck(const at::Tensor& tensor) {
    if (tensor.is_inference()) return;
    counter_ = tensor.unsafeGetTensorImpl()->version_counter();
    version_ = counter_->current_version();
  }
  bool is_stale() const { return counter_ && counter_->current_version() != version_; }

 private:
  std::optional<c10::VariableVersion> counter_;
  uint32_t version_ = 0;
};

}  // namespace blockgraph::detail
