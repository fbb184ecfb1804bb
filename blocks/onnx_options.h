#pragma once

#include <filesystem>
#include <map>

#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/onnx/onnx_model.h"

namespace blockgraph {

// NOLINTBEGIN(readability-redundant-member-init): with it, a caller may leave a field out unwarned.
struct OnnxOptions {
  /// Names for the file's first inputs and outputs, in order. The others, and those whose name here
  /// is empty, keep names such as "input0" and "output".
  std::vector<std::string> input_names = {}, output_names = {};
  /// Confirms the graph at this many random points of the named dimensions, or at all if there are
  /// no more. Without it, every value of each dimension is confirmed. The file says which it was.
  std::optional<int64_t> samples = std::nullopt;
  /// Is told how many of the points are confirmed, after each. It may throw to stop the export.
  /// Without it, a long export logs its progress every few seconds.
  std::function<void(int64_t done, int64_t total)> progress = nullptr;
  /// Rules by the name of an op, such as "my_ops::scale" or "my_ops::scale.Tensor". They go before
  /// the built-in ones.
  std::map<std::string, OnnxRule> rules = {};
  /// If the weights take more bytes than this, or the file would reach ONNX's limit of 2 GiB, they
  /// go to a second file, whose name has ".data" added.
  int64_t external_data_above = int64_t{1} << 31;
  /// The version of ONNX's operators, from 17 to 24. Choose the newest that your engine reads.
  int64_t opset = 20;
};
// NOLINTEND(readability-redundant-member-init)

namespace detail {

/// Does all of `export_onnx` but what needs ONNX's own library, which `encode` does.
BLOCKGRAPH_API void export_onnx_with(const TracedGraph& traced, const std::filesystem::path& path,
                                     const OnnxOptions& options, OnnxEncoder encode);

}  // namespace detail
}  // namespace blockgraph
