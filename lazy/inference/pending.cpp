#include "blockgraph/lazy/inference/pending.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>

#include <atomic>

#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {

/// libtorch calls one of these virtual functions before it hands out a tensor's data or storage.
/// Only `set_data` takes the storage directly. It calls an op first, and the upper key has that op
/// ask for the storage on any thread.
class PendingImpl final : public at::TensorImpl {
 public:
  PendingImpl(std::shared_ptr<PendingTensors> all, PendingValue::Ptr pending,
              at::IntArrayRef strides)
      : TensorImpl(at::Storage(at::Storage::use_byte_size_t(), pending->numel * sizeof(float),
                               at::DataPtr(nullptr, at::kCPU), c10::GetCPUAllocator(),
                               /*resizable=*/true),
                   c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>()),
        owner(std::move(all)),
        value(std::move(pending)) {
    strides.empty() ? set_sizes_contiguous(value->sizes)
                    : set_sizes_and_strides(value->sizes, strides);
    key_set_ = key_set_.add(kUpperKey);
    exposed_ = false;
  }

  static PendingImpl* of(const at::Tensor& tensor) {
    at::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    return impl->key_set().has(kUpperKey) && typeid(*impl) == typeid(PendingImpl)
               ? static_cast<PendingImpl*>(impl)
               : nullptr;
  }

  void expose() const {
    if (exposed_.load(std::memory_order_acquire)) return;
    const std::scoped_lock lock(owner->mutex);
    if (!value) return;
    owner->computer.compute(*value);
    PendingValue::Ptr own = value;
    // From here on its memory can be written, so other readers of the value keep the original.
    if (value.use_count() > 2 || !is_contiguous()) {
      own = owner->computer.empty(value->sizes);
      kernels::copy(value->sizes, value->data(), c10::contiguous_strides(value->sizes),
                    own->mutable_data(), strides());
    }
    storage_.set_data_ptr_noswap(std::move(own->memory));
    value.reset();
    *keys_ = key_set_.remove(kUpperKey);
    exposed_.store(true, std::memory_order_release);
  }

  bool has_storage() const override { return expose(), TensorImpl::has_storage(); }
  const at::Storage& storage() const override { return expose(), TensorImpl::storage(); }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool changeable) const override {
    return expose(), TensorImpl::shallow_copy_and_detach(version, changeable);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool changeable) const override {
    return expose(), TensorImpl::shallow_copy_and_detach(std::move(version), changeable);
  }
  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& other) override {
    expose();
    TensorImpl::shallow_copy_from(other);
  }
  void release_resources() override {
    if (const std::scoped_lock lock(owner->mutex); value) value.reset();
    owner.reset();
    TensorImpl::release_resources();
  }

  std::shared_ptr<PendingTensors> owner;
  mutable PendingValue::Ptr value;

 private:
  mutable std::atomic<bool> exposed_ = true;
  /// The keys, for the const functions to change.
  c10::DispatchKeySet* keys_ = &key_set_;
};

PendingTensors::PendingTensors(std::shared_ptr<Arena> arena, KernelLog* log)
    : computer(std::move(arena), log) {}

PendingTensors::~PendingTensors() = default;

PendingValue::Ptr PendingTensors::value_of(const at::Tensor& tensor) const {
  const PendingImpl* impl = PendingImpl::of(tensor);
  return impl != nullptr && impl->owner.get() == this ? impl->value : nullptr;
}

PendingValue::Ptr PendingTensors::read(const at::Tensor& tensor) {
  if (PendingValue::Ptr pending = value_of(tensor)) return pending;
  if (tensor.is_contiguous()) return PendingValue::borrow(tensor);
  PendingValue::Ptr value = computer.empty(tensor.sizes());
  kernels::copy(tensor.sizes(), tensor.const_data_ptr<float>(), tensor.strides(),
                value->mutable_data(), c10::contiguous_strides(tensor.sizes()));
  return value;
}

at::Tensor PendingTensors::add(PendingValue::Ptr value, at::IntArrayRef strides) {
  auto impl = c10::make_intrusive<PendingImpl>(shared_from_this(), std::move(value), strides);
  if (tensors_.size() == tensors_.capacity()) {
    std::erase_if(tensors_, [](const auto& weak) { return weak.expired(); });
    tensors_.reserve(2 * tensors_.size() + 16);
  }
  tensors_.emplace_back(impl);
  return at::Tensor(std::move(impl));
}

void PendingTensors::replace(const at::Tensor& tensor, PendingValue::Ptr value) {
  PendingImpl* impl = PendingImpl::of(tensor);
  impl->value = std::move(value);
  if (!impl->is_inference()) impl->bump_version();
}

void PendingTensors::expose(const at::Tensor& tensor) {
  if (const PendingImpl* impl = PendingImpl::of(tensor)) impl->expose();
}

void PendingTensors::expose_all() {
  const std::scoped_lock lock(mutex);
  // A value that is computed lets go of its inputs, which then need no copy.
  for (const auto& weak : tensors_) {
    const auto tensor = weak.lock();
    if (tensor && tensor->value) computer.compute(*tensor->value);
  }
  for (const auto& weak : std::exchange(tensors_, {})) {
    if (const auto tensor = weak.lock()) tensor->expose();
  }
}

}  // namespace blockgraph::detail
