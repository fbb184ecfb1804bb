#pragma once

#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Runs `plan` in the modes of its trace, on copies of whatever it would change.
std::vector<at::Tensor> run_in_sandbox(const GraphData& graph, const Plan& plan,
                                       std::vector<at::Tensor> sources, const Around& around = {});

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

/// A tensor with the dtype, sizes, strides and offset of `like`, over `storage`.
at::Tensor over_storage(const at::Tensor& like, const at::Storage& storage);
/// All of `storage` as a vector of bytes.
at::Tensor as_bytes(const at::Storage& storage);
/// `tensor` over a copy of its whole storage, so that every stride and offset stays right.
at::Tensor copy_with_storage(const at::Tensor& tensor);

}  // namespace blockgraph::detail
