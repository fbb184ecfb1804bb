#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "blockgraph/lazy/graph/dim.h"

namespace blockgraph {

/// Returns a tensor with a shape and no data, to trace with. `options` may also ask for
/// `requires_grad` and a memory format.
BLOCKGRAPH_API at::Tensor lazy_tensor(at::IntArrayRef sizes, const at::TensorOptions& options = {});
/// Returns such a tensor, some of whose sizes may be named dimensions, as in {batch, length, 768}.
/// It has the largest size of each, and a trace of it can be called with any size in their ranges.
BLOCKGRAPH_API at::Tensor lazy_tensor(std::span<const Size> sizes,
                                      const at::TensorOptions& options = {});
inline at::Tensor lazy_tensor(std::initializer_list<Size> sizes,
                              const at::TensorOptions& options = {}) {
  return lazy_tensor(std::span(sizes), options);
}

/// Whether `tensor` has no data: it is being traced, was deferred, or came from `lazy_tensor`.
BLOCKGRAPH_API bool is_lazy(const at::Tensor& tensor);

}  // namespace blockgraph
