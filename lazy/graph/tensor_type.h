#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/TensorBase.h>

#include <string>
#include <vector>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// All that tracing knows of a tensor.
struct BLOCKGRAPH_API TensorType {
  at::DimVector sizes;
  /// The strides, in elements. A sparse tensor has none.
  at::DimVector strides;
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;
  bool requires_grad = false;
  /// A bit for each dimension whose size depends on the values that were traced, as the number of
  /// rows from nonzero does.
  uint64_t value_dependent = 0;
  /// In a trace with named dimensions: for each size, its expression, such as "length + 1". That is
  /// empty for a fixed size, and "?" if none was found. The list is empty if all sizes are fixed.
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants a default.
  std::vector<std::string> expressions = {};

  static TensorType of(const at::TensorBase& tensor);

  int64_t numel() const;
  bool depends_on_values(size_t dim) const { return dim < 64 && (value_dependent >> dim & 1) != 0; }
  /// Returns text such as "float32[8, 1024]", with the device after an @ unless it is the CPU. A
  /// size that depends on values has a ~ before it, and one with an expression is shown as that.
  std::string to_string() const;
};

}  // namespace blockgraph
