#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string_view>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// A shape rule takes an op's arguments in the order of its schema, and returns a tensor of the
/// right type for each tensor that the op returns. All tensors are lazy inside a rule, so
/// `at::empty_like(x)` costs nothing.
using ShapeRule = std::function<std::vector<at::Tensor>(at::ArrayRef<c10::IValue> arguments)>;

/// Tells tracing the result types of an op, such as "my_ops::scale" or "my_ops::scale.Tensor", so
/// that its kernel need not run on zeros. Throws if no such op is registered.
BLOCKGRAPH_API void set_shape_rule(std::string_view op, ShapeRule rule);

}  // namespace blockgraph
