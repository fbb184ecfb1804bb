#pragma once

#include <blockgraph/onnx.h>

#include "support/checks.h"

namespace support {

/// An ONNX file that has passed ONNX's checker and is loaded in ONNX Runtime.
class OnnxFile {
 public:
  explicit OnnxFile(const std::filesystem::path& path);
  /// Exports the trace to a file that lasts as long as this object.
  explicit OnnxFile(const bg::TracedGraph& traced, const bg::OnnxOptions& options = {});
  OnnxFile(const OnnxFile&) = delete;
  OnnxFile& operator=(const OnnxFile&) = delete;
  ~OnnxFile();

  /// Runs it on a tensor for each input, in order.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;

  /// Each of these is text such as "input0[batch, 3]".
  std::vector<std::string> inputs() const;
  std::vector<std::string> outputs() const;
  /// Returns "NAME from LINE" for each node.
  std::vector<std::string> nodes() const;
  /// Returns text such as "Gather axis=1" for each node.
  std::vector<std::string> operators() const;
  const std::filesystem::path& path() const;
  std::vector<std::string> weights() const;
  std::map<std::string, std::string> metadata() const;

 private:
  void load(const std::filesystem::path& path);

  struct State;
  std::unique_ptr<State> state_;
};

/// Returns a tensor as a file has it, with the parts of complex numbers along a last axis.
Tensor as_reals(const Tensor& x);

/// Passes if the two have the same sizes and dtypes, and values within 1e-4, absolute or relative.
testing::AssertionResult close_to(const std::vector<Tensor>& expected,
                                  const std::vector<Tensor>& actual);

}  // namespace support
