// The functions that a pickle calls to make a tensor are those of torch/_utils.py and _tensor.py.

#include "blockgraph/blocks/weights/pickled_tensor.h"

#include <c10/util/safe_numerics.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>

namespace blockgraph::detail {
namespace {

using Object = Pickle::Object;
using Arguments = std::span<const Object* const>;

constexpr std::string_view kRebuild = "torch._utils._rebuild_";
constexpr std::string_view kDamagedShape = "its shape is damaged";

/// Anything but a count becomes -1, which no shape may have.
int64_t count_of(const Object* object) {
  return object->kind == Object::Kind::kInteger ? object->integer : -1;
}

std::vector<int64_t> counts_of(const Object& list) {
  if (list.items.size() > kMaxPickledDimensions) return {-1};
  std::vector<int64_t> counts;
  for (const Object* item : list.items) counts.push_back(count_of(item));
  return counts;
}

/// The arguments are a storage, an offset, sizes and strides. The second version adds two that
/// concern autograd, and the third a dtype. The marks of a conjugate or negated view come last.
PickledTensor dense_tensor(Arguments arguments, bool has_dtype, const PickledFile& file) {
  const size_t marks = has_dtype ? 7 : 6;
  if (arguments.size() < (has_dtype ? marks : 4)) return {.obstacle = kDamagedShape};
  const auto storage = file.storages.find(arguments[0]);
  if (storage == file.storages.end()) return {.obstacle = "it has no data in the file"};
  PickledTensor tensor{.storage = storage->second,
                       .dtype = has_dtype ? dtype_named(arguments[6]->text) : storage->second.dtype,
                       .sizes = counts_of(*arguments[2]),
                       .strides = counts_of(*arguments[3]),
                       .begin = count_of(arguments[1])};
  if (arguments.size() > marks) {
    const auto& entries = without_type_tag(arguments[marks]).entries;
    for (size_t seen = 0; const auto& [mark, value] : entries) {
      if (++seen > 2 || (mark->text != "neg" && mark->text != "conj"))
        return {.obstacle = "it has a mark of unknown meaning"};
      // PyTorch goes by the presence of a mark, and not by its value.
      (mark->text == "neg" ? tensor.is_negated : tensor.is_conjugated) = true;
    }
  }
  return within_storage(std::move(tensor));
}

std::string_view obstacle_of(std::string_view function) {
  if (function.ends_with("sparse_tensor") || function.ends_with("sparse_csr_tensor"))
    return "it is sparse, so save its to_dense() instead";
  if (function.ends_with("qtensor")) return "it is quantized, so save its dequantize() instead";
  if (function.ends_with("meta_tensor_no_storage"))
    return "it was saved from the meta device, and has no data";
  if (function.ends_with("wrapper_subclass"))
    return "it is of a subclass, such as DTensor, whose values only Python can compute";
  return "it is a kind of tensor that only Python can open";
}

}  // namespace

at::ScalarType dtype_named(std::string_view name) {
  static const auto kByName = [] {
    std::map<std::string, at::ScalarType, std::less<>> types{
        {"torch.storage.UntypedStorage", at::kByte}, {"torch.storage._UntypedStorage", at::kByte}};
    for (const at::ScalarType type : {at::kBool,          at::kByte,
                                      at::kChar,          at::kShort,
                                      at::kInt,           at::kLong,
                                      at::kUInt16,        at::kUInt32,
                                      at::kUInt64,        at::kHalf,
                                      at::kBFloat16,      at::kFloat,
                                      at::kDouble,        at::kComplexHalf,
                                      at::kComplexFloat,  at::kComplexDouble,
                                      at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz,
                                      at::kFloat8_e5m2,   at::kFloat8_e5m2fnuz,
                                      at::kFloat8_e8m0fnu}) {
      types[fmt::format("torch.{}Storage", c10::toString(type))] = type;
      types[fmt::format("torch.cuda.{}Storage", c10::toString(type))] = type;
      types[fmt::format("torch.{}", c10::getDtypeNames(type).first)] = type;
    }
    // The old formats need the size of these to find the storages that follow.
    for (const at::ScalarType type :
         {at::kQInt8, at::kQUInt8, at::kQInt32, at::kQUInt4x2, at::kQUInt2x4})
      types[fmt::format("torch.{}Storage", c10::toString(type))] = type;
    return types;
  }();
  const auto found = kByName.find(name);
  return found == kByName.end() ? at::ScalarType::Undefined : found->second;
}

const Object& without_type_tag(const Object* object) {
  const bool is_tag = object->text == "torch.jit._pickle.restore_type_tag" ||
                      object->text == "torch.jit._pickle.build_tensorlist";
  return object->kind == Object::Kind::kCall && is_tag && !object->items.empty() ? *object->items[0]
                                                                                 : *object;
}

PickledTensor within_storage(PickledTensor tensor) {
  if (tensor.dtype == at::ScalarType::Undefined || c10::isQIntType(tensor.dtype))
    return {.obstacle = "its dtype is not supported"};
  if (tensor.strides.size() != tensor.sizes.size() || tensor.begin < 0)
    return {.obstacle = kDamagedShape};
  const auto element = static_cast<int64_t>(c10::elementSize(tensor.dtype));
  int64_t last = tensor.begin;
  tensor.bytes = element;
  for (size_t i = 0; i < tensor.sizes.size(); ++i) {
    if (tensor.sizes[i] < 0 || tensor.strides[i] < 0) return {.obstacle = kDamagedShape};
    // A zero counts as one here, since strides must not overflow even in an empty tensor.
    const int64_t size = std::max<int64_t>(tensor.sizes[i], 1);
    int64_t reach = 0;
    if (c10::mul_overflows(tensor.bytes, size, &tensor.bytes) ||
        c10::mul_overflows(size - 1, tensor.strides[i], &reach) ||
        c10::add_overflows(last, reach, &last))
      return {.obstacle = "its size overflows"};
  }
  if (std::ranges::count(tensor.sizes, 0) > 0) {
    tensor.begin = tensor.bytes = 0;
    return tensor;
  }
  if (last >= tensor.storage.bytes / element)
    return {.obstacle = "it reaches past the end of its storage"};
  tensor.end = last + 1;
  return tensor;
}

std::optional<PickledTensor> tensor_of(const Object& object, const PickledFile& file) {
  constexpr int kMostWrappers = 8;
  const Object* inner = &object;
  for (int wrappers = 0; wrappers < kMostWrappers; ++wrappers) {
    if (const auto found = file.tensors.find(inner); found != file.tensors.end())
      return found->second;
    if (inner->kind != Object::Kind::kCall) return std::nullopt;
    std::string_view function = inner->text;
    Arguments arguments = inner->items;
    // A subclass, or a tensor with attributes, names the function and the arguments for its data.
    if ((function.starts_with("torch._tensor._rebuild_from_type") ||
         function.starts_with("torch.tensor._rebuild_from_type")) &&
        arguments.size() > 2) {
      function = arguments[0]->text;
      arguments = arguments[2]->items;
    }
    // Before PyTorch 0.4, a Variable had its data in its state.
    const bool is_variable = function == "torch.nn.parameter.Parameter" ||
                             function == "torch.autograd.variable.Variable";
    if (is_variable && inner->state != nullptr && !inner->state->items.empty())
      arguments = inner->state->items;
    if (!is_variable && !function.starts_with(kRebuild)) return std::nullopt;
    const std::string_view made = is_variable ? "parameter" : function.substr(kRebuild.size());
    if (made == "tensor" || made == "tensor_v2" || made == "tensor_v3")
      return dense_tensor(arguments, made == "tensor_v3", file);
    const bool wraps = made.starts_with("parameter") || made == "device_tensor_from_cpu_tensor";
    if (!wraps || arguments.empty()) return PickledTensor{.obstacle = obstacle_of(function)};
    inner = arguments[0];
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
