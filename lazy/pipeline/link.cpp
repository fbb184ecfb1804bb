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

at::Tensor pack(const Route& route, const Parcel& parcel, at::Device device) {
  const std::vector<int64_t> offsets = offsets_of(route);
  at::Tensor buffer = at::empty({offsets.back()}, at::dtype(at::kByte).device(device));
  const at::Tensor header = at::zeros({offsets.front()}, at::kByte);
  auto* flags = header.mutable_data_ptr<uint8_t>();
  flags[0] = parcel ? kPresent : kAbsent;
  for (size_t i = 0; parcel && i < route.types.size(); ++i) {
    const at::Tensor& tensor = (*parcel)[i];
    if (!tensor.defined() || !route.types[i]) continue;
    flags[i + 1] = tensor.requires_grad() ? kPresentWithGrad : kPresent;
    copy_once(place_in(buffer, offsets[i], *route.types[i]),
              tensor.is_sparse() ? tensor.to_dense() : tensor);
  }
  buffer.narrow(0, 0, offsets.front()).copy_(header);
  return buffer;
}

Parcel unpack(const Route& route, const at::Tensor& buffer) {
  const std::vector<int64_t> offsets = offsets_of(route);
  const at::Tensor header = buffer.narrow(0, 0, offsets.front()).cpu();
  const auto* flags = header.const_data_ptr<uint8_t>();
  if (flags[0] == kAbsent) return std::nullopt;
  std::vector<at::Tensor> tensors(route.types.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (flags[i + 1] == kAbsent) continue;
    const TensorType& type = *route.types[i];
    tensors[i] = place_in(buffer, offsets[i], type);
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

Link::Link(c10::intrusive_ptr<c10d::Backend> backend, std::chrono::milliseconds timeout,
           std::optional<at::Device> device)
    : backend_(std::move(backend)), timeout_(timeout) {
  if (!backend_->getBackendName().starts_with("nccl")) return;
  device_ = backend_->getBoundDeviceId().value_or(device.value_or(at::kCUDA));
}

void Link::attempt(std::optional<int> peer, c10::function_ref<void()> action) {
  if (broken_) throw LinkError(*broken_);
  try {
    action();
  } catch (const std::exception& error) {
    broken_ = fmt::format(
        "pipeline: rank {} lost {}, or heard nothing within the timeout of {} ms. Restart every "
        "rank. The backend says: {}",
        rank(), peer ? fmt::format("rank {}", *peer) : "another rank", timeout_.count(),
        message_of(error));
    throw LinkError(*broken_);
  }
}

void Link::expect(const Route& route) {
  attempt(route.from, [&] {
    Pending& pending = receives_[route.tag];
    pending.buffer = {at::empty({offsets_of(route).back()}, at::dtype(at::kByte).device(device_))};
    pending.work = backend_->recv(pending.buffer, route.from, route.tag);
  });
}

Parcel Link::receive(const Route& route) {
  Parcel parcel;
  attempt(route.from, [&] {
    const Pending& pending = receives_.at(route.tag);
    pending.work->wait(timeout_);
    const at::NoGradGuard no_grad;
    parcel = unpack(route, pending.buffer[0]);
    receives_.erase(route.tag);
  });
  return parcel;
}

void Link::send(const Route& route, const Parcel& parcel, int lane) {
  attempt(route.to, [&] {
    Pending& pending = sends_[{route.to, lane}];
    if (pending.work) std::exchange(pending.work, {})->wait(timeout_);
    const at::NoGradGuard no_grad;
    pending.buffer = {pack(route, parcel, device_)};
    pending.work = backend_->send(pending.buffer, route.to, route.tag);
  });
}

void Link::finish_sends() {
  for (const auto& [key, pending] : sends_)
    attempt(key.first, [&] { pending.work->wait(timeout_); });
  sends_.clear();
}

std::vector<std::string> Link::gather(const std::string& text, int64_t bytes) {
  std::vector<std::string> texts;
  attempt(std::nullopt, [&] {
    const at::Tensor own = at::zeros({bytes + 1}, at::kByte);
    text.copy(static_cast<char*>(own.mutable_data_ptr()), bytes);
    std::vector<at::Tensor> inputs{own.to(device_)};
    std::vector<std::vector<at::Tensor>> outputs(1);
    for (int r = 0; r < size(); ++r) outputs[0].push_back(at::empty_like(inputs[0]));
    c10d::AllgatherOptions options;
    options.timeout = timeout_;
    backend_->allgather(outputs, inputs, options)->wait(timeout_);
    for (const at::Tensor& each : outputs[0])
      texts.emplace_back(static_cast<const char*>(each.cpu().const_data_ptr()));
  });
  return texts;
}

}  // namespace blockgraph::detail
