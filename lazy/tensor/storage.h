#pragma once

#include <ATen/core/Tensor.h>

#include <span>

// Works on the memory of tensors without an op that autograd or a trace would see.
namespace blockgraph::detail {

/// The storage of `tensor`, or null if it has none.
const at::StorageImpl* storage_of(const at::Tensor& tensor);
bool same_storage(const at::Tensor& a, const at::Tensor& b);

/// Is equal for tensors that are the same elements of the same memory, as after set_data.
struct Extent {
  explicit Extent(const at::Tensor& tensor);
  auto operator<=>(const Extent&) const = default;

  const void* memory = nullptr;
  /// The dtype, the offset, the sizes and the strides.
  std::vector<int64_t> layout;
};

/// A tensor with the dtype, sizes, strides and offset of `like`, over `storage`.
at::Tensor over_storage(const at::Tensor& like, const at::Storage& storage);
/// All of `storage` as a vector of bytes.
at::Tensor as_bytes(const at::Storage& storage);
/// `tensor` over a copy of its whole storage, so that every stride and offset stays right.
at::Tensor copy_with_storage(const at::Tensor& tensor);

/// Returns a hash of a tensor's dtype, sizes and values, whatever its device and its strides.
uint64_t digest_of_values(const at::Tensor& tensor);

/// A new storage with the bytes of `storage`, on the same device.
at::Storage copy_of(const at::Storage& storage);
/// A new storage with the bytes of `storage`, on `device`.
at::Storage copy_of(const at::Storage& storage, at::Device device);
/// `tensor` itself if it is on `device`, and otherwise a leaf there with its strides.
at::Tensor on_device(const at::Tensor& tensor, at::Device device);
/// Moves tensors that are the same elements of one memory to `device`, with their gradients. They
/// stay the tensors that they are. Returns whether they were elsewhere.
bool move_to_device(std::span<const at::Tensor> tied, at::Device device);
/// Returns the tensors in groups of those with the same `Extent`, in the order of their first.
std::vector<std::vector<at::Tensor>> group_tied(std::span<const at::Tensor> tensors);
/// Has `tensor` report `device` while its storage stays where it is. No op may run on it until this
/// is called again with the storage's device.
void show_device(const at::Tensor& tensor, at::Device device);

/// Whether two tensors have one storage. Unlike `same_storage`, this does not compute a pending
/// tensor.
inline bool share_memory(const at::Tensor& a, const at::Tensor& b) {
  const at::Storage& storage = a.unsafeGetTensorImpl()->unsafe_storage();
  return a.is_same(b) ||
         (storage && storage.unsafeGetStorageImpl() ==
                         b.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
}

}  // namespace blockgraph::detail
