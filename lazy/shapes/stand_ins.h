#pragma once

#include "blockgraph/lazy/graph/arguments.h"

namespace blockgraph::detail {

enum class StandIns : uint8_t { kMeta, kZeros };

/// Runs `kernel` on stand-ins for the lazy arguments, and turns what it returns or resizes back
/// into lazy tensors. `values` is empty, or has for each defined tensor among the arguments a real
/// one to use, or an undefined one for a stand-in of that `kind`.
void run_on_stand_ins(const c10::OperatorHandle& op, Stack& stack, StandIns kind,
                      c10::function_ref<void(Stack&)> kernel,
                      std::span<const at::Tensor> values = {});

/// Resizes the lazy tensor `out`, as a kernel would whose result is laid out like `result`.
void resize_like(const at::Tensor& out, const at::Tensor& result);

}  // namespace blockgraph::detail
