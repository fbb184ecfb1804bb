#pragma once

#include "blockgraph/lazy/onnx/builder.h"

namespace blockgraph::detail::lowering {

/// Adds an ONNX operator in a form that engines can run, and returns its outputs, which have
/// `dtypes`. Where they lack a kernel for the dtype of its data, it is computed in another, and on
/// complex numbers part by part. Throws Unsupported if no such form exists in the file's opset.
std::vector<Term> add_operator(std::string_view type, std::vector<Term> inputs,
                               const OnnxAttributes& attributes,
                               std::vector<at::ScalarType> dtypes);

}  // namespace blockgraph::detail::lowering
