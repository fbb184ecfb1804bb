#include "blockgraph/lazy/shapes/stand_ins.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

struct StandIn {
  at::Tensor original, tensor;
};

at::Storage empty_storage(const at::Tensor& like, bool meta) {
  const size_t bytes = like.storage().nbytes();
  if (meta)
    return {at::Storage::use_byte_size_t(), static_cast<int64_t>(bytes),
            c10::GetAllocator(at::kMeta), true};
  const at::Device device = is_absent(like.device()) ? at::kCPU : like.device();
  return at::zeros({static_cast<int64_t>(bytes)}, at::device(device).dtype(at::kByte)).storage();
}

void set_layout(const at::Tensor& lazy, const at::Tensor& like, int64_t offset) {
  const size_t bytes =
      at::detail::computeStorageNbytes(like.sizes(), like.strides(), lazy.itemsize(), offset);
  lazy.storage().set_nbytes(std::max(lazy.storage().nbytes(), bytes));
  if (lazy.is_same(like)) return;
  lazy.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), offset);
}

/// An op's `out` argument, or the target of resize_, takes the shape that its stand-in was given.
void adopt_shape(const StandIn& stand_in) {
  const auto& [original, tensor] = stand_in;
  if (is_lazy(original) &&
      (original.sizes() != tensor.sizes() || original.strides() != tensor.strides())) {
    set_layout(original, tensor, tensor.storage_offset());
  }
}

}  // namespace

void resize_like(const at::Tensor& out, const at::Tensor& result) {
  // A kernel that failed to resize `out` has left it the new sizes over the old storage.
  set_layout(out, out.sizes() == result.sizes() ? out : result, out.storage_offset());
}

void run_on_stand_ins(const c10::OperatorHandle& op, Stack& stack, StandIns kind,
                      c10::function_ref<void(Stack&)> kernel, std::span<const at::Tensor> values) {
  const bool meta = kind == StandIns::kMeta;
  const at::Device device = result_device(op, stack);
  c10::SmallVector<StandIn, 6> stand_ins;
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& original) {
      at::Tensor tensor = original;
      if (!values.empty() && values[stand_ins.size()].defined()) {
        tensor = values[stand_ins.size()];
      } else if (is_lazy(original)) {
        if (!meta) resize_like(original, original);
        tensor = over_storage(original, empty_storage(original, meta));
        if (!meta) tensor.set_requires_grad(original.requires_grad());
      }
      if (!has_lazy_form(tensor) && op.schema().is_mutable()) tensor = tensor.clone();
      stand_ins.push_back({original, tensor});
      return tensor;
    });
    if (argument.isGenerator()) argument = std::nullopt;
  }
  const bool elsewhere = meta || is_absent(device);
  if (const auto position = op.schema().argumentIndexWithName("device"); position && elsewhere)
    stack[*position] = at::Device(meta ? at::kMeta : at::kCPU);
  kernel(stack);

  for (const StandIn& stand_in : stand_ins) adopt_shape(stand_in);
  for (c10::IValue& result : stack) {
    replace_tensors(result, [&](const at::Tensor& tensor) {
      const auto same =
          std::ranges::find_if(stand_ins, [&](auto& s) { return s.tensor.is_same(tensor); });
      if (same != stand_ins.end()) {
        if (!values.empty() && tensor.requires_grad() && !same->original.requires_grad())
          require_grad_as_non_leaf(same->original);
        return same->original;
      }
      if (tensor.is_nested() || (values.empty() && !has_lazy_form(tensor)))
        throw NeedsData("gives a sparse, nested or quantized result, which has no lazy form");
      if (!has_lazy_form(tensor)) return tensor;
      const auto base = std::ranges::find_if(
          stand_ins, [&](const StandIn& s) { return same_storage(s.tensor, tensor); });
      at::Tensor lazy = base != stand_ins.end()
                            ? over_storage(tensor, base->original.storage())
                            : lazy_like(tensor, elsewhere ? device : tensor.device());
      // Only a probe that ran above autograd gets such a result.
      if (tensor.requires_grad()) require_grad_as_non_leaf(lazy);
      return lazy;
    });
  }
}

}  // namespace blockgraph::detail
