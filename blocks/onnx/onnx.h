#pragma once

// This header belongs to the library blockgraph-onnx.

#include "blockgraph/blocks/onnx_options.h"

namespace blockgraph {

/// Writes a trace to an ONNX file, with the weights as they are now. State that forward changes
/// becomes inputs and outputs. With named dimensions, this runs forward lazily at every value of
/// each, to confirm that the file holds there. It throws, and leaves an earlier file whole, if the
/// file would not equal eager: for an op without a rule, a branch on values or train mode.
BLOCKGRAPH_API void export_onnx(const TracedGraph& traced, const std::filesystem::path& path,
                                const OnnxOptions& options = {});

}  // namespace blockgraph
