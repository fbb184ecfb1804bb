#include "blockgraph/lazy/pipeline/message.h"

#include <c10/util/strides.h>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

enum Flag : uint8_t { kAbsent, kPresent, kPresentWithGrad };

int64_t aligned(int64_t bytes) {
  constexpr int64_t kAlignment = 64;  // As libtorch's allocators, since kernels round by it.
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// A slice with gaps travels without them.
bool is_compacted(const TensorType& type) { return extent_of(type) > bytes_of(type); }

/// Returns where each tensor begins, and where the message ends.
std::vector<int64_t> offsets_of(const Route& route) {
  std::vector<int64_t> offsets{aligned(std::ssize(route.types) + 1)};
  for (const auto& type : route.types) {
    offsets.push_back(offsets.back() +
                      (type ? aligned(std::min(extent_of(*type), bytes_of(*type))) : 0));
  }
  return offsets;
}

/// Returns a tensor of this type inside the buffer. Unlike a view, it has its own version counter.
at::Tensor place_in(const at::Tensor& buffer, int64_t offset, const TensorType& type) {
  const at::Tensor typed = buffer.view(type.dtype);
  at::Tensor tensor = over_storage(typed, buffer.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      type.sizes, is_compacted(type) ? c10::contiguous_strides(type.sizes) : type.strides,
      offset / typed.element_size());
  return tensor;
}

/// Copies to a tensor that may be expanded or unfolded, which copy_ itself refuses or repeats.
void copy_once(at::Tensor to, at::Tensor from) {
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) == 0) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

}  // namespace

MessageHeader header_of(const Route& route, const Parcel& parcel) {
  MessageHeader header(route.types.size() + 1, kAbsent);
  if (!parcel) return header;
  header[0] = kPresent;
  for (size_t i = 0; i < route.types.size(); ++i) {
    const at::Tensor& tensor = (*parcel)[i];
    if (tensor.defined() && route.types[i])
      header[i + 1] = tensor.requires_grad() ? kPresentWithGrad : kPresent;
  }
  return header;
}

bool is_sender_well(const MessageHeader& header) { return header[0] == kPresent; }

void write_header(const MessageHeader& header, const at::Tensor& buffer) {
  buffer.narrow(0, 0, std::ssize(header)).copy_(at::tensor(at::ArrayRef(header), at::kByte));
}

MessageHeader read_header(const Route& route, const at::Tensor& buffer) {
  const at::Tensor bytes = buffer.narrow(0, 0, std::ssize(route.types) + 1).cpu();
  return {bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel()};
}

at::Tensor allocate_message(const Route& route, at::Device device) {
  return at::empty({offsets_of(route).back()}, at::dtype(at::kByte).device(device));
}

at::Tensor pack_tensors(const Route& route, const Parcel& parcel, at::Device device) {
  at::Tensor buffer = allocate_message(route, device);
  if (!parcel) return buffer.zero_();
  const std::vector<int64_t> offsets = offsets_of(route);
  for (size_t i = 0; i < route.types.size(); ++i) {
    const at::Tensor& tensor = (*parcel)[i];
    if (tensor.defined() && route.types[i])
      copy_once(place_in(buffer, offsets[i], *route.types[i]),
                tensor.is_sparse() ? tensor.to_dense() : tensor);
  }
  return buffer;
}

Parcel unpack_tensors(const Route& route, const at::Tensor& buffer, const MessageHeader& header) {
  const std::vector<int64_t> offsets = offsets_of(route);
  if (header[0] == kAbsent) return std::nullopt;
  std::vector<at::Tensor> tensors(route.types.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (header[i + 1] == kAbsent) continue;
    const TensorType& type = *route.types[i];
    tensors[i] = on_device(place_in(buffer, offsets[i], type), type.device);
    if (is_compacted(type)) {
      const at::Tensor spread = at::empty_strided(type.sizes, type.strides, tensors[i].options());
      copy_once(spread, tensors[i]);
      tensors[i] = spread;
    }
    tensors[i].set_requires_grad(header[i + 1] == kPresentWithGrad);
  }
  return tensors;
}

}  // namespace blockgraph::detail
