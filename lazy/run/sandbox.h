#pragma once

#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Runs `plan` in the modes of its trace, on copies of whatever it would change.
std::vector<at::Tensor> run_in_sandbox(const GraphData& graph, const Plan& plan,
                                       std::vector<at::Tensor> sources,
                                       const std::function<void(NodeId)>& before = {});

/// A tensor with the dtype, sizes, strides and offset of `like`, over `storage`.
at::Tensor over_storage(const at::Tensor& like, const at::Storage& storage);
/// All of `storage` as a vector of bytes.
at::Tensor as_bytes(const at::Storage& storage);
/// `tensor` over a copy of its whole storage, so that every stride and offset stays right.
at::Tensor copy_with_storage(const at::Tensor& tensor);

}  // namespace blockgraph::detail
