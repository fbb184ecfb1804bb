#include "blockgraph/lazy/tensor/storage.h"

#include <c10/util/hash.h>

#include <map>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/shards.h"

namespace blockgraph::detail {
namespace {

at::Tensor tensor_over(at::Storage storage, caffe2::TypeMeta dtype) {
  c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype.toScalarType(), at::kStrided, storage.device()));
  if (OnDemand::of(storage) != nullptr) keys = keys.add(kUpperKey);
  return at::detail::make_tensor<at::TensorImpl>(std::move(storage), keys, dtype);
}

struct DeviceAccess : at::TensorImpl {
  static auto member() { return &DeviceAccess::device_opt_; }
};

}  // namespace

const at::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Tensor::is_alias_of asks for the data pointers.
bool same_storage(const at::Tensor& a, const at::Tensor& b) {
  return a.has_storage() && storage_of(a) == storage_of(b);
}

Extent::Extent(const at::Tensor& tensor) : memory(tensor.unsafeGetTensorImpl()) {
  if (!tensor.has_storage() || tensor.is_nested() || tensor.numel() == 0) return;
  memory = storage_of(tensor);
  layout = {static_cast<int64_t>(tensor.scalar_type()), tensor.storage_offset()};
  layout.insert(layout.end(), tensor.sizes().begin(), tensor.sizes().end());
  layout.insert(layout.end(), tensor.strides().begin(), tensor.strides().end());
}

at::Tensor over_storage(const at::Tensor& like, const at::Storage& storage) {
  TORCH_CHECK(!like.is_quantized(), "a quantized tensor cannot be given other memory.");
  at::Tensor tensor = tensor_over(storage, like.dtype());
  at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl._set_conj(like.is_conj());
  impl._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) impl.set_wrapped_number(true);
  return tensor;
}

at::Tensor as_bytes(const at::Storage& storage) {
  at::Tensor tensor = tensor_over(storage, caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return tensor;
}

at::Tensor copy_with_storage(const at::Tensor& tensor) {
  return over_storage(tensor, copy_of(tensor.storage()));
}

uint64_t digest_of_values(const at::Tensor& tensor) {
  const at::Tensor data = tensor.detach().to_dense().cpu().contiguous();
  const std::string_view bytes(static_cast<const char*>(data.const_data_ptr()), data.nbytes());
  return c10::get_hash(data.scalar_type(), data.sizes(), bytes);
}

at::Storage copy_of(const at::Storage& storage) { return as_bytes(storage).clone().storage(); }

at::Storage copy_of(const at::Storage& storage, at::Device device) {
  return as_bytes(storage).to(at::device(device), /*non_blocking=*/false, /*copy=*/true).storage();
}

at::Tensor on_device(const at::Tensor& tensor, at::Device device) {
  if (!tensor.defined() || tensor.device() == device ||
      tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return tensor;
  }
  const at::NoGradGuard no_grad;
  at::Tensor moved;
  if (!tensor.has_storage() || tensor.is_non_overlapping_and_dense()) {
    moved = tensor.to(device);
  } else {
    const int64_t extent = extent_of(TensorType::of(tensor)) / tensor.element_size();
    const at::Tensor span = tensor.as_strided({extent}, {1}).to(device);
    moved = span.as_strided(tensor.sizes(), tensor.strides()).variable_data();
  }
  return moved.set_requires_grad(tensor.requires_grad());
}

bool move_to_device(std::span<const at::Tensor> tied, at::Device device) {
  const at::Tensor moved = on_device(tied.front(), device);
  if (moved.is_same(tied.front())) return false;
  for (const at::Tensor& tensor : tied) {
    if (tensor.requires_grad()) tensor.mutable_grad() = on_device(tensor.grad(), device);
    tensor.set_data(moved);
  }
  return true;
}

std::vector<std::vector<at::Tensor>> group_tied(std::span<const at::Tensor> tensors) {
  std::vector<std::vector<at::Tensor>> groups;
  std::map<Extent, size_t> positions;
  for (const at::Tensor& tensor : tensors) {
    const auto [position, is_new] = positions.try_emplace(Extent(tensor), groups.size());
    (is_new ? groups.emplace_back() : groups[position->second]).push_back(tensor);
  }
  return groups;
}

void show_device(const at::Tensor& tensor, at::Device device) {
  at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl._change_backend_component_keys(device);
  impl.*DeviceAccess::member() = device;
}

}  // namespace blockgraph::detail
