#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

// Converts between the dispatcher's stack of arguments and nodes.
namespace blockgraph::detail {

using Stack = torch::jit::Stack;

/// The arguments of a node. `value_of` is called for each defined tensor, in order.
std::vector<Argument> describe_arguments(const Stack& arguments,
                                         c10::function_ref<ValueId(const at::Tensor&)> value_of);
/// A node for an aten op that forward did not call, run without grad, with `values` as its first
/// arguments.
NodeData aten_node(KnownOp op, const char* overload, std::initializer_list<ValueId> values,
                   std::initializer_list<c10::IValue> constants = {});
/// The op's `device` argument, or else the first device other than the CPU among its tensors.
at::Device result_device(const c10::OperatorHandle& op, const Stack& stack);

/// Calls `visit` with each defined tensor in `value`, and puts what it returns in that place.
void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> visit);
void for_each_tensor(at::ArrayRef<c10::IValue> values,
                     c10::function_ref<void(const at::Tensor&)> visit);

}  // namespace blockgraph::detail
