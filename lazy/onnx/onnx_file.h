#pragma once

#include <filesystem>

#include "blockgraph/lazy/onnx/onnx_model.h"

namespace blockgraph::detail {

/// Throws unless a file can be put at `path`.
void require_writable(const std::filesystem::path& path);

/// Writes the model to `path`, a weight at a time. If its weights take more than `external_above`
/// bytes, the large ones go to a file of the same name with ".data" added. If this throws, the
/// files that were there are as they were.
void write_onnx(OnnxModel model, const std::filesystem::path& path, int64_t external_above,
                OnnxEncoder encode);

}  // namespace blockgraph::detail
