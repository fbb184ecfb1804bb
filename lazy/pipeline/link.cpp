// A message is one buffer: a byte that says whether the sender is well, a byte for each tensor, and
// then the tensors' data.

#include "blockgraph/lazy/pipeline/link.h"

#include <c10/util/strides.h>

#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

enum Flag : uint8_t { kAbsent, kPresent, kPresentWithGrad };

int64_t aligned(int64_t bytes) {
  constexpr int64_t kAlignment = 64;  // As libtorch's allocators, since kernels round by it.
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

/// A slice with gaps travels without them.
bool is_compacted(const TensorType& type) { return extent_of(type) > bytes_of(type); }

/// Where each tensor begins, and where the message ends.
std::vector<int64_t> offsets_of(const Route& route) {
  std::vector<int64_t> offsets{aligned(std::ssize(route.types) + 1)};
  for (const auto& type : route.types) {
    offsets.push_back(offsets.back() +
                      (type ? aligned(std::min(extent_of(*type), bytes_of(*type))) : 0));
  }
  return offsets;
}

/// It has a version counter of its own, unlike a view.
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

std::vector<uint8_t> header_of(const Route& route, const Parcel& parcel) {
  std::vector<uint8_t> header(route.types.size() + 1, kAbsent);
  if (!parcel) return header;
  header[0] = kPresent;
  for (size_t i = 0; i < route.types.size(); ++i) {
    const at::Tensor& tensor = (*parcel)[i];
    if (tensor.defined() && route.types[i])
      header[i + 1] = tensor.requires_grad() ? kPresentWithGrad : kPresent;
  }
  return header;
}

std::vector<uint8_t> header_in(const Route& route, const at::Tensor& buffer) {
  const at::Tensor bytes = buffer.narrow(0, 0, std::ssize(route.types) + 1).cpu();
  return {bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel()};
}

Parcel unpack(const Route& route, const at::Tensor& buffer, std::span<const uint8_t> flags) {
  const std::vector<int64_t> offsets = offsets_of(route);
  if (flags[0] == kAbsent) return std::nullopt;
  std::vector<at::Tensor> tensors(route.types.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (flags[i + 1] == kAbsent) continue;
    const TensorType& type = *route.types[i];
    tensors[i] = on_device(place_in(buffer, offsets[i], type), type.device);
    if (is_compacted(type)) {
      const at::Tensor spread = at::empty_strided(type.sizes, type.strides, tensors[i].options());
      copy_once(spread, tensors[i]);
      tensors[i] = spread;
    }
    tensors[i].set_requires_grad(flags[i + 1] == kPresentWithGrad);
  }
  return tensors;
}

}  // namespace

void Link::await(c10::intrusive_ptr<c10d::Work> work) {
  if (device_.is_cpu()) return void(work->wait(timeout_));
  work->wait();
  unconfirmed_.push_back(std::move(work));
  // A work holds its buffer. Waiting for one that has ended throws if it has failed.
  for (; !unconfirmed_.empty() && unconfirmed_.front()->isCompleted(); unconfirmed_.pop_front())
    unconfirmed_.front()->wait(timeout_);
}

at::Tensor Link::allocate(const Route& route) const {
  return at::empty({offsets_of(route).back()}, at::dtype(at::kByte).device(device_));
}

const Link::Header* Link::known_header(const Route& route) const {
  const auto found =
      route.kind ? headers_.find({route.from, route.to, *route.kind}) : headers_.end();
  return found == headers_.end() ? nullptr : &found->second;
}

void Link::remember(const Route& route, const Header& header) {
  if (route.kind && !device_.is_cpu() && header[0] == kPresent)
    headers_[{route.from, route.to, *route.kind}] = header;
}

at::Tensor Link::pack(const Route& route, const Parcel& parcel) {
  Header header = header_of(route, parcel);
  const Header* known = known_header(route);
  if (parcel && known != nullptr && *known != header) {
    fail(
        "pipeline: other tensors have gradients than in an earlier micro-batch with the same ops. "
        "Make this call again.");
  }
  at::Tensor buffer = allocate(route);
  if (!parcel) buffer.zero_();
  const std::vector<int64_t> offsets = offsets_of(route);
  for (size_t i = 0; i < route.types.size(); ++i) {
    if (header[i + 1] == kAbsent) continue;
    const at::Tensor& tensor = (*parcel)[i];
    copy_once(place_in(buffer, offsets[i], *route.types[i]),
              tensor.is_sparse() ? tensor.to_dense() : tensor);
  }
  if (known != nullptr) return buffer;
  buffer.narrow(0, 0, std::ssize(header))
      .copy_(at::from_blob(header.data(), {std::ssize(header)}, at::kByte));
  remember(route, header);
  return buffer;
}

void Link::expect(const Route& route) {
  at::Tensor buffer;
  try {
    buffer = allocate(route);
  } catch (const std::exception&) {
    on_failure();
  }
  attempt(route.from, [&] {
    Pending& pending = receives_[route.tag];
    pending.buffer = {buffer.defined() ? buffer : allocate(route)};
    pending.work = backend_.recv(pending.buffer, ranks_.rank_of(route.from), route.tag);
  });
}

Parcel Link::receive(const Route& route) {
  const at::NoGradGuard no_grad;
  Pending pending;
  Header header;
  attempt(route.from, [&] {
    pending = std::move(receives_.extract(route.tag).mapped());
    if (const Header* known = known_header(route)) {
      header = *known;
      return await(pending.work);
    }
    pending.work->wait(timeout_);
    header = header_in(route, pending.buffer[0]);
    remember(route, header);
  });
  try {
    return unpack(route, pending.buffer[0], header);
  } catch (const std::exception&) {
    on_failure();
    return std::nullopt;
  }
}

void Link::send(const Route& route, const Parcel& parcel, int lane) {
  const at::NoGradGuard no_grad;
  Pending& pending = sends_[{route.to, lane}];
  attempt(route.to, [&] {
    if (pending.work) await(pending.work);
    pending = {};
  });
  at::Tensor buffer;
  try {
    buffer = pack(route, parcel);
  } catch (const std::exception&) {
    on_failure();
  }
  attempt(route.to, [&] {
    pending.buffer = {buffer.defined() ? buffer : pack(route, std::nullopt)};
    pending.work = backend_.send(pending.buffer, ranks_.rank_of(route.to), route.tag);
  });
}

void Link::finish_sends() {
  for (const auto& [key, pending] : sends_) attempt(key.first, [&] { await(pending.work); });
  sends_.clear();
}

void Link::confirm_transfers() {
  ranks_.connection().attempt(std::nullopt, [&] {
    for (const auto& work : std::exchange(unconfirmed_, {})) work->wait(timeout_);
  });
}

}  // namespace blockgraph::detail
