#pragma once

#include <optional>
#include <variant>

#include "blockgraph/lazy/onnx/onnx_rule.h"

// An ONNX model as plain data. libblockgraph makes it, and libblockgraph-onnx, which alone depends
// on ONNX and protobuf, checks and encodes it.
namespace blockgraph::detail {

/// Returns the number that ONNX has for a dtype, or 0 for one that cannot be exported.
inline int onnx_element_type(at::ScalarType dtype) {
  constexpr std::array<std::pair<at::ScalarType, int>, 10> kNumbers{{{at::kFloat, 1},
                                                                     {at::kByte, 2},
                                                                     {at::kChar, 3},
                                                                     {at::kShort, 5},
                                                                     {at::kInt, 6},
                                                                     {at::kLong, 7},
                                                                     {at::kBool, 9},
                                                                     {at::kHalf, 10},
                                                                     {at::kDouble, 11},
                                                                     {at::kBFloat16, 16}}};
  for (const auto& [type, number] : kNumbers) {
    if (type == dtype) return number;
  }
  return 0;
}

struct OnnxModel {
  static constexpr int64_t kOldestOpset = 17, kNewestOpset = 24;

  struct Typed {
    std::string name;
    at::ScalarType dtype = at::kFloat;
    /// Each is a number or an expression, which is empty if the size is unknown.
    std::vector<std::variant<int64_t, std::string>> sizes;
  };

  struct Node {
    std::string name, domain, op;
    /// An optional input that is left out has an empty name.
    std::vector<std::string> inputs, outputs;
    OnnxAttributes attributes;
    /// The line of the model's source that the node comes from.
    std::string source;
  };

  struct Weight {
    std::string name;
    /// It may have any strides and lie on any device.
    at::Tensor tensor;
    /// Where its bytes lie in the file of external data, if they do.
    std::optional<int64_t> offset = std::nullopt;
  };

  std::string name;
  int64_t opset = 0;
  std::vector<Typed> inputs, outputs, inner_values;
  std::vector<Node> nodes;
  std::vector<Weight> weights;
  std::vector<std::pair<std::string, std::string>> metadata;
  /// The name of the file of external data, or empty if there is none.
  std::string data_file;
};

/// A file is the bytes of its pieces in turn. Those of a tensor are its elements in row-major
/// order.
using FilePieces = std::vector<std::variant<std::string, at::Tensor>>;

/// Checks a model by ONNX's rules, and returns its file. Throws if it breaks one.
using OnnxEncoder = FilePieces (*)(const OnnxModel& model);

}  // namespace blockgraph::detail
