#include <ATen/EmptyTensor.h>
#include <c10/util/accumulate.h>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

at::IntArrayRef strides_of(const at::TensorBase& tensor) {
  return tensor.layout() == at::kStrided ? tensor.strides() : at::IntArrayRef();
}

bool same_numbers(at::IntArrayRef a, at::IntArrayRef b) {
  int64_t differences = a.size() != b.size();
  for (size_t i = 0; differences == 0 && i < a.size(); ++i) differences = a[i] ^ b[i];
  return differences == 0;
}

}  // namespace

TensorType TensorType::of(const at::TensorBase& tensor) {
  return {at::DimVector(tensor.sizes()), at::DimVector(strides_of(tensor)), tensor.scalar_type(),
          tensor.device(), tensor.requires_grad()};
}

int64_t TensorType::numel() const { return c10::multiply_integers(sizes); }

std::string TensorType::to_string() const {
  return fmt::format("{}[{}]{}", detail::dtype_name(dtype), detail::sizes_text(*this, ", "),
                     device.is_cpu() ? "" : "@" + device.str());
}

std::string detail::sizes_text(const TensorType& type, std::string_view separator) {
  std::string text;
  for (size_t dim = 0; dim < type.sizes.size(); ++dim) {
    if (dim > 0) text += separator;
    if (dim >= type.expressions.size() || type.expressions[dim].empty()) {
      text += (type.depends_on_values(dim) ? "~" : "") + std::to_string(type.sizes[dim]);
      continue;
    }
    const std::string& expression = type.expressions[dim];
    // Between multiplication signs, a sum would be misread.
    const bool is_clear = separator.starts_with(',') || expression.find(' ') == expression.npos;
    text += is_clear ? expression : fmt::format("({})", expression);
  }
  return text;
}

std::string_view detail::dtype_name(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return "float16";
    case at::kBFloat16:
      return "bfloat16";
    case at::kFloat:
      return "float32";
    case at::kDouble:
      return "float64";
    case at::kBool:
      return "bool";
    case at::kByte:
      return "uint8";
    case at::kChar:
      return "int8";
    case at::kShort:
      return "int16";
    case at::kInt:
      return "int32";
    case at::kLong:
      return "int64";
    case at::kComplexFloat:
      return "complex64";
    case at::kComplexDouble:
      return "complex128";
    default:
      return c10::toString(dtype);
  }
}

int64_t detail::bytes_of(const TensorType& type) {
  return type.numel() * static_cast<int64_t>(c10::elementSize(type.dtype));
}

int64_t detail::extent_of(const TensorType& type) {
  if (type.strides.size() != type.sizes.size()) return 0;
  return at::detail::computeStorageNbytes(type.sizes, type.strides, c10::elementSize(type.dtype));
}

std::optional<std::string> detail::difference(const TensorType& type, const TensorType& wanted) {
  if (type.sizes != wanted.sizes || type.dtype != wanted.dtype || type.device != wanted.device)
    return fmt::format("it is {}, not {}", type.to_string(), wanted.to_string());
  bool same = type.strides.size() == wanted.strides.size();
  for (size_t d = 0; same && d < type.strides.size() && type.numel() > 0; ++d)
    same = type.sizes[d] == 1 || type.strides[d] == wanted.strides[d];
  if (same) return std::nullopt;
  return fmt::format("its strides are [{}], not [{}]", fmt::join(type.strides, ", "),
                     fmt::join(wanted.strides, ", "));
}

// These run for every op of a replay, so they go to the TensorImpl and loop by hand.
bool detail::has_shape(const at::TensorBase& tensor, const TensorType& type) {
  const at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return tensor.defined() && same_numbers(impl.sizes(), type.sizes) &&
         impl.dtype() == c10::scalarTypeToTypeMeta(type.dtype) && impl.device() == type.device;
}

bool detail::has_layout(const at::TensorBase& tensor, const TensorType& type) {
  const at::IntArrayRef strides = strides_of(tensor);
  if (strides.size() != type.strides.size()) return false;
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (strides[dim] != type.strides[dim] && type.sizes[dim] != 1) return tensor.numel() == 0;
  }
  return true;
}

bool detail::has_type(const at::TensorBase& tensor, const TensorType& type) {
  return has_shape(tensor, type) && same_numbers(strides_of(tensor), type.strides) &&
         tensor.requires_grad() == type.requires_grad;
}

}  // namespace blockgraph
