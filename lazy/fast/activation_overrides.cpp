#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

using Activation = kernels::Step::Kind;

bool is_dense_float(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.is_non_overlapping_and_dense();
}

at::Tensor empty_floats_like(const at::Tensor& tensor) {
  return at::Tensor(at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), at::kFloat));
}

template <Activation kKind>
OptionalTensor fast_activation(const at::Tensor& x) {
  if (!is_dense_float(x)) return {};
  at::Tensor y = empty_floats_like(x);
  const kernels::Step step{kKind};
  kernels::apply({&step, 1}, floats_in(x), x.numel(), room_in(y));
  return y;
}

template <Activation kKind>
OptionalTensor fast_activation_gradient(const at::Tensor& dy, const at::Tensor& x) {
  if (!is_dense_float(x) || !is_plain_float(dy) || dy.sizes() != x.sizes() ||
      dy.strides() != x.strides())
    return {};
  at::Tensor dx = empty_floats_like(x);
  kernels::activation_gradient(kKind, floats_in(x), floats_in(dy), x.numel(), room_in(dx));
  return dx;
}

OptionalTensor fast_gelu(const at::Tensor& x, std::string_view approximate) {
  if (approximate == "tanh") return fast_activation<Activation::kGeluTanh>(x);
  return approximate == "none" ? fast_activation<Activation::kGelu>(x) : std::nullopt;
}

OptionalTensor fast_gelu_gradient(const at::Tensor& dy, const at::Tensor& x,
                                  std::string_view approximate) {
  if (approximate == "tanh") return fast_activation_gradient<Activation::kGeluTanh>(dy, x);
  return approximate == "none" ? fast_activation_gradient<Activation::kGelu>(dy, x) : std::nullopt;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  override_kernel<at::_ops::gelu, fast_gelu>(library);
  override_kernel<at::_ops::gelu_backward, fast_gelu_gradient>(library);
  override_kernel<at::_ops::silu, fast_activation<Activation::kSilu>>(library);
  override_kernel<at::_ops::silu_backward, fast_activation_gradient<Activation::kSilu>>(library);
  override_kernel<at::_ops::tanh, fast_activation<Activation::kTanh>>(library);
  override_kernel<at::_ops::tanh_backward, fast_activation_gradient<Activation::kTanh>>(library);
}

}  // namespace blockgraph::detail
