#include "blockgraph/lazy/checkpoint/kept_input.h"

#include <ATen/EmptyTensor.h>

#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// A copy starts at a multiple of this, since kernels choose their path by a tensor's alignment.
constexpr int64_t kKeptAlignment = 512;

int64_t first_byte_of(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? 0 : tensor.storage_offset() * tensor.element_size();
}

int64_t end_byte_of(const at::Tensor& tensor) {
  return static_cast<int64_t>(at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset()));
}

/// Sums the 64-bit words of `bytes` in lanes, and appends the bytes that are left over. The number
/// of lanes is prime, so that moving rows of a usual size changes the sums too.
at::Tensor checksum_of(const at::Tensor& bytes) {
  constexpr int64_t kLanes = 251;
  constexpr int64_t kRow = kLanes * sizeof(int64_t);
  const int64_t rows = bytes.numel() / kRow;
  const at::Tensor sums =
      bytes.slice(0, 0, rows * kRow).view(at::kLong).view({rows, kLanes}).sum(0);
  return at::cat({sums.view(at::kByte), bytes.slice(0, rows * kRow)});
}

}  // namespace

at::Tensor layout_of(const at::Tensor& tensor) {
  static const at::Storage nothing = at::detail::empty_cpu({0}, at::kByte).storage();
  return over_storage(tensor, nothing);
}

KeptInput::KeptInput(const at::Tensor& tensor, Way way, std::string_view name)
    : begin_(first_byte_of(tensor) / kKeptAlignment * kKeptAlignment),
      bytes_(as_bytes(tensor.storage())),
      version_(tensor),
      name_(name) {
  at::TensorImpl& span = *bytes_.unsafeGetTensorImpl();
  span.set_sizes_contiguous({end_byte_of(tensor) - begin_});
  span.set_storage_offset(begin_);
  if (way == Way::kChecksum) checksum_ = checksum_of(bytes_);
  if (way == Way::kCopy) detach();
}

bool KeptInput::covers(const at::Tensor& tensor) const {
  return !version_.is_stale() && begin_ <= first_byte_of(tensor) &&
         end_byte_of(tensor) <= begin_ + bytes_.numel();
}

void KeptInput::detach() {
  if (std::exchange(copied_, true)) return;
  changed_before_copy_ = std::exchange(version_, {}).is_stale();
  bytes_ = bytes_.clone();
}

at::Tensor KeptInput::get(const at::Tensor& layout, bool writable, std::string_view region) const {
  if (changed_before_copy_ || version_.is_stale() ||
      (checksum_.defined() && !checksum_.equal(checksum_of(bytes_)))) {
    fail(
        "backward: {} is recomputed from {}, which has been changed in place since forward read "
        "it. Change it after backward, or pass a clone.",
        region, name_.empty() ? "a tensor" : name_);
  }
  const at::Tensor bytes = writable ? bytes_.clone() : bytes_;
  at::Tensor tensor = over_storage(layout, bytes.storage());
  tensor.unsafeGetTensorImpl()->set_storage_offset(
      (std::max(first_byte_of(layout), begin_) - begin_ + bytes.storage_offset()) /
      layout.element_size());
  return tensor;
}

}  // namespace blockgraph::detail
