#pragma once

#include <ATen/core/Tensor.h>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// Returns a tensor with a shape and no data, to trace with. `options` may also ask for
/// `requires_grad` and a memory format.
BLOCKGRAPH_API at::Tensor lazy_tensor(at::IntArrayRef sizes, const at::TensorOptions& options = {});

/// Whether `tensor` has no data: it is being traced, was deferred, or came from `lazy_tensor`.
BLOCKGRAPH_API bool is_lazy(const at::Tensor& tensor);

}  // namespace blockgraph
