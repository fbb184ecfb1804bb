#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>
#include <span>
#include <vector>

// What one op leaves in autograd's graph. libtorch's C++ engine has no hook for that.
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

/// Made just before an op runs, on its thread.
class AutogradMark {
 public:
  /// The nodes that the op made, the earliest first.
  std::vector<AutogradNode> nodes_since(std::span<const at::Tensor> inputs,
                                        std::span<const at::Tensor> outputs) const;

 private:
  uint64_t first_ = at::sequence_number::peek();
};

struct SavedTensor {
  torch::autograd::SavedVariable* variable = nullptr;
  at::Tensor tensor;
  /// The position among the op's inputs and then outputs of one that shares its memory. Without,
  /// only the op's insides know the tensor, as with a dropout's mask.
  std::optional<size_t> operand;
};

/// The strided tensors that `nodes` saved. Leaves out those of a node that does
/// not list them.
std::vector<SavedTensor> saved_tensors(std::span<const AutogradNode> nodes,
                                       std::span<const at::Tensor> inputs,
                                       std::span<const at::Tensor> outputs,
                                       bool with_scalars = false);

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
