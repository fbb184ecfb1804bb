#pragma once

#include <ATen/core/Tensor.h>

namespace blockgraph::detail {

/// Has `to` on this deferred tensor give another deferred tensor, so that Module::to works.
void let_convert(const at::Tensor& deferred);

}  // namespace blockgraph::detail
