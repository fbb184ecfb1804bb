#pragma once

#include "blockgraph/blocks/onnx_options.h"
#include "blockgraph/blocks/trace/trace_family.h"
#include "blockgraph/lazy/onnx/lower.h"

namespace blockgraph::detail {

/// Returns the inputs and outputs that `graph`, which is of `family`, has as a file. The inputs are
/// the tensors among the arguments, the named integers, and the model's state that forward changes.
/// The outputs are the results, and then the changed arguments and state.
lowering::Interface interface_of(const TraceFamily& family, const lowering::SymbolicGraph& graph,
                                 const OnnxOptions& options);

}  // namespace blockgraph::detail
