#include "blockgraph/lazy/members/tensor_words.h"

#include <bit>

#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/platform/heap.h"

namespace blockgraph::detail {
namespace {

/// A TensorImpl and a StorageImpl begin with a vtable and two reference counts.
bool is_counted(const Head& head, Word vtable) {
  constexpr uint32_t kMaxReferences = 1 << 20;
  const auto is_count = [](uint32_t count) { return count > 0 && count < kMaxReferences; };
  return head[0] == vtable && is_count(head[1]) && is_count(head[1] >> 32);
}

}  // namespace

bool is_tensor_impl(Word address, const Head& head) {
  static const auto known = [] {
    const at::Tensor sample = lazy_tensor({});
    const at::TensorImpl* impl = sample.unsafeGetTensorImpl();
    return std::tuple(first_word(impl), first_word(sample.storage().unsafeGetStorageImpl()),
                      fits_block(std::bit_cast<Word>(impl), sizeof(*impl)));
  }();
  const auto [tensor_vtable, storage_vtable, in_blocks] = known;
  Head now{};
  return is_counted(head, tensor_vtable) &&
         (!in_blocks || fits_block(address, sizeof(at::TensorImpl))) &&
         read_through_kernel(address, now) && is_counted(now, tensor_vtable) &&
         read_through_kernel(now[2], now) && is_counted(now, storage_vtable);
}

}  // namespace blockgraph::detail
