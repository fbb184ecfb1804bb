#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/TensorBase.h>

#include <string>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// All that tracing knows of a tensor.
struct BLOCKGRAPH_API TensorType {
  at::DimVector sizes;
  /// Empty for a sparse tensor.
  at::DimVector strides;
  at::ScalarType dtype = at::kFloat;
  at::Device device = at::kCPU;
  bool requires_grad = false;

  static TensorType of(const at::TensorBase& tensor);

  int64_t numel() const;
  /// "float32[8, 1024]", with the device after an @ unless it is the CPU.
  std::string to_string() const;
};

}  // namespace blockgraph
