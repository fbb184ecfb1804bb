#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

namespace blockgraph::cli {

/// An input as the command line describes it, such as "1x3x224x224" or "1..8x128:int64".
struct InputSpec {
  /// Throws an Error that says how to write one.
  explicit InputSpec(const std::string& text);

  /// The least and the greatest size along each axis.
  std::vector<std::pair<int64_t, int64_t>> sizes;
  std::optional<at::ScalarType> dtype;
};

/// Returns a tensor for each of `specs`, with its dtype or else that of `dtypes` or else float32.
/// It has random numbers, or ones if it holds integers. If it has a range of sizes it is lazy, and
/// equal ranges along the same axis are one named dimension.
std::vector<at::Tensor> tensors_for(std::span<const std::string> specs,
                                    std::span<const at::ScalarType> dtypes);

}  // namespace blockgraph::cli
