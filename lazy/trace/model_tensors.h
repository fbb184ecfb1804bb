#pragma once

#include <functional>
#include <unordered_map>

#include "blockgraph/lazy/trace/outside_state.h"

namespace blockgraph::detail {

/// What the model says of one of its tensors.
struct ModelTensor {
  explicit ModelTensor(const at::Tensor& original)
      : tensor(original.getIntrusivePtr()), flags(original) {}

  /// Calls the builder on `original`, in the tensor's scope and in the `modes` around forward.
  at::Tensor build(const at::Tensor& original, const Modes& modes) const;

  WeakTensor tensor;
  /// The tensor's flags as they were before forward.
  AutogradFlags flags;
  Role role = Role::kConstant;
  std::string name;
  /// The modules that hold it, sorted, as indices into the outline.
  std::vector<int> owners;
  /// Makes what ops get in its place; empty for the tensor itself.
  std::function<at::Tensor(const at::Tensor&)> builder;
  ScopePtr scope;
};
using ModelTensors = std::unordered_map<const at::TensorImpl*, ModelTensor>;

/// Returns a function that gives the owners of a tensor of `model`, or null for any other tensor.
inline auto owners_in(const ModelTensors& model) {
  return [&model](const at::Tensor& tensor) {
    const auto found = model.find(tensor.unsafeGetTensorImpl());
    return found != model.end() ? &found->second.owners : nullptr;
  };
}

}  // namespace blockgraph::detail
