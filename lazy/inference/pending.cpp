#include "blockgraph/lazy/inference/pending.h"

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <ranges>

namespace blockgraph::detail {
namespace {

at::Storage storage_for(at::IntArrayRef sizes, at::DataPtr memory) {
  return {at::Storage::use_byte_size_t(), c10::multiply_integers(sizes) * sizeof(float),
          std::move(memory), c10::GetCPUAllocator(), /*resizable=*/true};
}

}  // namespace

/// libtorch calls one of these virtual functions before it hands out a tensor's data or storage.
class PendingImpl final : public at::TensorImpl {
 public:
  PendingImpl(std::shared_ptr<PendingTensors> all, PendingValue::Ptr pending)
      : TensorImpl(storage_for(pending->sizes, at::DataPtr(nullptr, at::kCPU)),
                   c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>()),
        owner(std::move(all)),
        value(std::move(pending)) {
    set_sizes_contiguous(value->sizes);
    exposed_ = false;
  }

  static PendingImpl* of(const at::Tensor& tensor) {
    at::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    return typeid(*impl) == typeid(PendingImpl) ? static_cast<PendingImpl*>(impl) : nullptr;
  }

  void expose() const {
    if (exposed_.load(std::memory_order_acquire)) return;
    const std::scoped_lock lock(owner->mutex);
    if (!value) return;
    // From here on its memory can be written, so all that reads it has to be done.
    owner->compute_all();
    storage_.set_data_ptr_noswap(std::move(value->memory));
    value.reset();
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
    value.reset();
    owner.reset();
    TensorImpl::release_resources();
  }

  std::shared_ptr<PendingTensors> owner;
  mutable PendingValue::Ptr value;

 private:
  mutable std::atomic<bool> exposed_ = true;
};

namespace {

using Kind = PendingValue::Kind;

/// Whether the value is still to be computed, for one reader only.
bool can_fuse(const PendingValue::Ptr& value) {
  return value.use_count() == 1 && value->kind != Kind::kDone;
}

}  // namespace

const float* PendingValue::data() const {
  return borrowed.defined() ? borrowed.const_data_ptr<float>() : static_cast<float*>(memory.get());
}

PendingTensors::PendingTensors(std::shared_ptr<Arena> arena) : arena_(std::move(arena)) {}

PendingTensors::~PendingTensors() = default;

PendingValue::Ptr PendingTensors::value_of(const at::Tensor& tensor) const {
  const PendingImpl* impl = PendingImpl::of(tensor);
  return impl != nullptr && impl->owner.get() == this ? impl->value : nullptr;
}

PendingValue::Ptr PendingTensors::read(const at::Tensor& tensor, bool at_once) {
  if (PendingValue::Ptr pending = value_of(tensor)) return pending;
  auto value = std::make_shared<PendingValue>();
  value->sizes = tensor.sizes();
  if (!at_once) copied_bytes_ += tensor.nbytes();
  if (at_once || !tensor.is_contiguous()) {
    value->borrowed = tensor.contiguous();
  } else {
    value->memory = arena_->take(tensor.nbytes());
    std::memcpy(value->memory.get(), tensor.const_data_ptr(), tensor.nbytes());
  }
  return value;
}

void PendingTensors::note(const c10::intrusive_ptr<PendingImpl>& tensor) {
  // These bound the depth of `compute`, and the memory that waiting takes.
  constexpr size_t kMostWaiting = 256;
  constexpr size_t kMostCopiedBytes = size_t{64} << 20;
  waiting_.emplace_back(tensor);
  if (waiting_.size() > kMostWaiting || copied_bytes_ > kMostCopiedBytes) compute_all();
}

at::Tensor PendingTensors::add(PendingValue::Ptr value) {
  auto impl = c10::make_intrusive<PendingImpl>(shared_from_this(), std::move(value));
  note(impl);
  return at::Tensor(std::move(impl));
}

at::Tensor PendingTensors::empty(at::IntArrayRef sizes) {
  auto tensor = at::detail::make_tensor<at::TensorImpl>(
      storage_for(sizes, arena_->take(c10::multiply_integers(sizes) * sizeof(float))),
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

void PendingTensors::replace(const at::Tensor& tensor, PendingValue::Ptr value) {
  PendingImpl* impl = PendingImpl::of(tensor);
  impl->value = std::move(value);
  if (!impl->is_inference()) impl->bump_version();
  note(c10::intrusive_ptr<PendingImpl>::reclaim_copy(impl));
}

void PendingTensors::run_kernel(const PendingValue& head, const kernels::Epilogue& epilogue,
                                float* result) {
  const float* x = head.input->data();
  if (head.kind == Kind::kStep) return kernels::apply(epilogue, x, head.numel(), result);
  if (head.kind == Kind::kMaxPool) return kernels::max_pool(head.windows, x, epilogue, result);
  if (head.kind == Kind::kLinear)
    return kernels::linear(head.weights, x, head.numel() / head.weights.rows, epilogue, result);
  if (!head.winograd || !kernels::convolve_winograd(head.winograd->data(), head.weights.rows,
                                                    head.windows, x, epilogue, result))
    kernels::convolve(head.weights, head.windows, x, epilogue, result);
}

void PendingTensors::compute(PendingValue& value) {
  if (value.kind == Kind::kDone) return;
  // The chain that ends in `value`, backwards, and all that it reads.
  c10::SmallVector<PendingValue*, 8> chain{&value};
  for (PendingValue* link = &value; link->kind == Kind::kStep; chain.push_back(link)) {
    const auto fuses = [&](const PendingValue::Ptr& other) {
      return can_fuse(other) && other->channel_dim == value.channel_dim;
    };
    if (link->operand && !fuses(link->input) && fuses(link->operand))
      std::swap(link->input, link->operand);
    if (!fuses(link->input)) break;
    link = link->input.get();
  }
  PendingValue& head = *chain.back();
  compute(*head.input);
  c10::SmallVector<kernels::Step, 8> steps;
  for (const PendingValue* link : chain | std::views::reverse) {
    if (link->kind != Kind::kStep) continue;
    if (link->operand) compute(*link->operand);
    steps.push_back(link->step);
    steps.back().operand = link->operand ? link->operand->data() : link->constants.data();
  }
  const kernels::Epilogue epilogue{
      {steps.data(), steps.size()},
      value.sizes[value.channel_dim],
      c10::multiply_integers(at::IntArrayRef(value.sizes).slice(value.channel_dim + 1))};
  const bool in_place =
      head.kind == Kind::kStep && head.input.use_count() == 1 && head.input->memory;
  at::DataPtr memory = in_place ? at::DataPtr() : arena_->take(value.numel() * sizeof(float));
  run_kernel(head, epilogue, static_cast<float*>((in_place ? head.input->memory : memory).get()));
  if (in_place) memory = std::move(head.input->memory);
  value = {.sizes = value.sizes, .channel_dim = value.channel_dim, .memory = std::move(memory)};
}

void PendingTensors::compute_all() {
  const std::scoped_lock lock(mutex);
  for (const Weak& weak : waiting_) {
    const auto tensor = weak.lock();
    if (tensor && tensor->value) compute(*tensor->value);
  }
  if (computed_.size() + waiting_.size() > computed_.capacity()) {
    std::erase_if(computed_, [](const Weak& weak) { return weak.expired(); });
    computed_.reserve(2 * (computed_.size() + waiting_.size()));
  }
  std::ranges::move(waiting_, std::back_inserter(computed_));
  waiting_.clear();
  copied_bytes_ = 0;
}

void PendingTensors::expose(const at::Tensor& tensor) {
  if (const PendingImpl* impl = PendingImpl::of(tensor)) impl->expose();
}

void PendingTensors::expose_all() {
  const std::scoped_lock lock(mutex);
  compute_all();
  for (const Weak& weak : std::exchange(computed_, {})) {
    if (const auto tensor = weak.lock()) tensor->expose();
  }
}

}  // namespace blockgraph::detail
