#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include <atomic>

#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

// An explicit instantiation may name a private member, and so hands it to this friend.
template <auto kThrows, auto kRefresh>
struct PoisonAccess {
  friend void stop_throwing(at::StorageImpl& storage) {
    storage.*kThrows = false;
    (storage.*kRefresh)();
  }
};
void stop_throwing(at::StorageImpl& storage);
template struct PoisonAccess<&at::StorageImpl::throw_on_immutable_data_ptr_,
                             &at::StorageImpl::refresh_has_data_ptr_check>;

thread_local uint64_t session = 0;

void delete_state(void* state) { delete static_cast<LazyState*>(state); }

at::Storage make_storage(HostPages pages, size_t bytes, at::Device device) {
  void* data = pages.get();
  auto* state = new LazyState{.session = current_session(), .host = std::move(pages)};
  return {at::Storage::use_byte_size_t(), bytes, at::DataPtr(data, state, &delete_state, device),
          c10::GetAllocator(at::kMeta), /*resizable=*/true};
}

}  // namespace

Session::Session() {
  static std::atomic<uint64_t> sessions = 0;
  session = ++sessions;
}

Session::~Session() { session = 0; }

uint64_t current_session() { return session; }

LazyState* lazy_state(const at::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<LazyState>(
      &delete_state);
}

LazyState* lazy_state(const at::Tensor& tensor) {
  return tensor.has_storage() ? lazy_state(tensor.storage()) : nullptr;
}

void open_to_pointers(const at::Storage& storage, const at::Storage& values) {
  auto* state = new LazyState{.session = lazy_state(storage)->session, .values = values};
  at::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  impl.set_data_ptr_noswap({values.mutable_data(), state, &delete_state, storage.device()});
  stop_throwing(impl);
}

void reopen_to_pointers(const at::Storage& storage) {
  stop_throwing(*storage.unsafeGetStorageImpl());
}

void poison(const at::Storage& storage, std::string_view message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::string(message));
}

bool is_data_access(const std::exception& error) {
  return message_of(error).find("it has a shape and no data") != std::string::npos;
}

at::Storage make_lazy_storage(size_t bytes, at::Device device) {
  at::Storage storage = make_storage({nullptr, nullptr}, bytes, resolved(device));
  poison(storage, kNoData);
  return storage;
}

at::Storage make_backed_storage(HostPages pages, size_t bytes) {
  return make_storage(std::move(pages), bytes, at::kCPU);
}

at::Tensor make_lazy(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                     at::Device device) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  auto tensor = at::detail::make_tensor<at::TensorImpl>(
      make_lazy_storage(bytes, device),
      c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device)),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

at::Tensor lazy_like(const at::Tensor& like, at::Device device) {
  return over_storage(like, make_lazy_storage(like.storage().nbytes(), device));
}

}  // namespace detail

at::Tensor lazy_tensor(at::IntArrayRef sizes, const at::TensorOptions& options) {
  if (options.layout() != at::kStrided) detail::fail("lazy_tensor: the layout must be strided.");
  try {
    const at::Tensor meta =
        at::detail::empty_meta(sizes, options.dtype().toScalarType(), options.memory_format_opt());
    at::Tensor tensor = detail::lazy_like(meta, options.device());
    detail::lazy_state(tensor)->session = 0;
    return tensor.set_requires_grad(options.requires_grad());
  } catch (const c10::Error& error) {
    detail::fail("lazy_tensor: cannot make one of sizes [{}]: {}", fmt::join(sizes, ", "),
                 detail::message_of(error));
  }
}

at::Tensor lazy_tensor(std::span<const Size> sizes, const at::TensorOptions& options) {
  at::DimVector largest;
  bool is_named = false;
  for (const Size& size : sizes) {
    const auto* dim = std::get_if<Dim>(&size.value);
    largest.push_back(dim != nullptr ? dim->max() : std::get<int64_t>(size.value));
    is_named |= dim != nullptr;
  }
  at::Tensor tensor = lazy_tensor(at::IntArrayRef(largest), options);
  if (is_named) {
    detail::lazy_state(tensor)->named = std::make_unique<const detail::NamedShape>(
        detail::NamedShape{{sizes.begin(), sizes.end()}, options, TensorType::of(tensor)});
  }
  return tensor;
}

bool is_lazy(const at::Tensor& tensor) { return detail::lazy_state(tensor) != nullptr; }

}  // namespace blockgraph
