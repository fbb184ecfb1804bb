#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "blockgraph/lazy/graph/tensor_type.h"

namespace blockgraph::detail {

/// "float32"
std::string_view dtype_name(at::ScalarType dtype);
/// "~12, 768", where the ~ marks a size that depends on values.
std::string sizes_text(const TensorType& type, std::string_view separator);
int64_t bytes_of(const TensorType& type);

/// From the first element to past the last, which is not `bytes_of` for a slice or an expand.
int64_t extent_of(const TensorType& type);
inline bool is_dense(const TensorType& type) { return extent_of(type) == bytes_of(type); }

/// Why `type` cannot stand for `wanted`, if it cannot. requires_grad plays no part.
std::optional<std::string> difference(const TensorType& type, const TensorType& wanted);

/// Compares sizes, dtype and device.
bool has_shape(const at::TensorBase& tensor, const TensorType& type);
/// Given equal sizes, whether the elements lie alike: the stride of a size of one plays no part.
bool has_layout(const at::TensorBase& tensor, const TensorType& type);
/// Compares everything, strides exactly: even a size of one's can decide a kernel's memory format.
bool has_type(const at::TensorBase& tensor, const TensorType& type);

inline bool can_require_grad(const TensorType& type) {
  return at::isFloatingType(type.dtype) || at::isComplexType(type.dtype);
}

}  // namespace blockgraph::detail
