#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace blockgraph {

/// A tensor of the ONNX graph that is being made. It is valid only inside the rule that got it.
enum class OnnxValue : uint32_t {};  // NOLINT(performance-enum-size)

/// The attributes of an ONNX node. Each is an integer, a double, a string, or a list of integers or
/// of doubles.
using OnnxAttributes = std::vector<std::pair<std::string, c10::IValue>>;

/// One call of an op, as its rule sees it. Arguments go by their names in the op's schema.
class OnnxCall {
 public:
  virtual ~OnnxCall() = default;

  /// Returns a tensor argument. A number comes as a tensor without dimensions, of the dtype of the
  /// op's first result, and may follow named dimensions.
  virtual OnnxValue value(std::string_view argument) = 0;
  /// Returns the tensors of an argument that is a list of them.
  virtual std::vector<OnnxValue> values(std::string_view argument) = 0;
  /// Whether an optional argument was given.
  virtual bool has(std::string_view argument) = 0;
  /// Returns an argument that is no tensor. The export is refused if it follows a named dimension.
  virtual c10::IValue constant(std::string_view argument) = 0;

  /// Stores a copy of `tensor` in the file.
  virtual OnnxValue literal(const at::Tensor& tensor) = 0;
  /// Adds a node, and returns its outputs. `op` is an operator of the chosen opset, such as "Mul",
  /// or one of version 1 of another domain, such as "com.microsoft::FastGelu".
  virtual std::vector<OnnxValue> add(std::string_view op, const std::vector<OnnxValue>& inputs,
                                     const OnnxAttributes& attributes = {}, size_t outputs = 1) = 0;
};

/// Says in ONNX what an op computes. It returns a value for each tensor that the op returns or, if
/// that returns none, for each that it writes to.
using OnnxRule = std::function<std::vector<OnnxValue>(OnnxCall& call)>;

}  // namespace blockgraph
