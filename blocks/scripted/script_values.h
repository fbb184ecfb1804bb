#pragma once

#include <ATen/core/function_schema.h>

#include "blockgraph/blocks/imported.h"

// Arguments and results between C++ and TorchScript.
namespace blockgraph::detail {

/// Returns the stack on which a method of `module` is called. Throws if the arguments do not fit.
std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& method, c10::IValue module,
                                          std::span<const Given> arguments);

/// Adds the leaves of a method's result to `tensors`.
void add_script_results(const c10::IValue& result, std::vector<at::Tensor>& tensors);

}  // namespace blockgraph::detail
