#include "blockgraph/lazy/run/sandbox.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

#include <unordered_map>

#include "blockgraph/lazy/run/saved_tensors.h"

namespace blockgraph::detail {
namespace {

at::Tensor tensor_over(at::Storage storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(dtype.toScalarType(), at::kStrided, storage.device()));
  return at::detail::make_tensor<at::TensorImpl>(std::move(storage), keys, dtype);
}

}  // namespace

void require_grad_as_non_leaf(at::Tensor tensor) {
  torch::autograd::create_gradient_edge(
      tensor, make_autograd_node<torch::autograd::Error>("this tensor stands in for another"));
}

at::Tensor with_grad_like(at::Tensor tensor, GradFlags flags) {
  if (flags.requires_grad && flags.leaf) tensor.set_requires_grad(true);
  if (flags.requires_grad && !flags.leaf) require_grad_as_non_leaf(tensor);
  return tensor;
}

at::Tensor over_storage(const at::Tensor& like, const at::Storage& storage) {
  at::Tensor tensor = tensor_over(storage, like.dtype());
  at::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl._set_conj(like.is_conj());
  impl._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) impl.set_wrapped_number(true);
  return tensor;
}

at::Tensor as_bytes(const at::Storage& storage) {
  at::Tensor tensor = tensor_over(storage, caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(storage.nbytes())});
  return tensor;
}

at::Tensor copy_with_storage(const at::Tensor& tensor) {
  return over_storage(tensor, as_bytes(tensor.storage()).clone().storage());
}

std::vector<at::Tensor> run_in_sandbox(const GraphData& graph, const Plan& plan,
                                       std::vector<at::Tensor> sources, const Around& around) {
  const ModesGuard modes(graph.modes);
  std::unordered_map<const at::StorageImpl*, at::Storage> copies;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!plan.writes(i)) continue;
    at::Storage& copy = copies[sources[i].storage().unsafeGetStorageImpl()];
    if (!copy) copy = as_bytes(sources[i].storage()).clone().storage();
  }
  for (at::Tensor& source : sources) {
    if (!source.has_storage()) continue;
    const auto copy = copies.find(source.storage().unsafeGetStorageImpl());
    if (copy == copies.end()) continue;
    source = with_grad_like(over_storage(source, copy->second), GradFlags::of(source));
  }
  return plan.run(std::move(sources), around);
}

}  // namespace blockgraph::detail
