#pragma once

#include "blockgraph/lazy/onnx/operand.h"

namespace blockgraph::detail::lowering {

/// Computes libtorch's einsum of the equation `text` with products of matrices, since engines
/// differ in which equations their Einsum takes.
Term sum_products(const std::string& text, const std::vector<Operand>& operands);

}  // namespace blockgraph::detail::lowering
