#include "blockgraph/lazy/fast/overrides.h"

namespace blockgraph::detail {
namespace {

/// Returns `matrix`, or a copy if neither its rows nor its columns are contiguous.
at::Tensor with_a_unit_stride(const at::Tensor& matrix) {
  return matrix.stride(-1) == 1 || matrix.stride(-2) == 1
             ? matrix
             : matrix.clone(at::MemoryFormat::Contiguous);
}

OptionalTensor fast_product(const at::Tensor& a, const at::Tensor& b, int64_t dims,
                            const at::Tensor& bias = {}) {
  constexpr int64_t kLeastRows = 4;
  constexpr int64_t kLeastColumns = 8;
  constexpr int64_t kLeastWork = 8192;
  if (!is_plain_float(a) || !is_plain_float(b) || a.dim() != dims || b.dim() != dims ||
      a.size(-1) != b.size(-2) || (dims == 3 && a.size(0) != b.size(0)) ||
      !is_absent_or(bias, b.size(-1)))
    return {};
  kernels::Products products{.heads = dims == 3 ? a.size(0) : 1,
                             .rows = a.size(-2),
                             .depth = a.size(-1),
                             .columns = b.size(-1)};
  const auto& [samples, heads, rows, depth, columns, left, right] = products;
  const bool is_layer = dims == 2 && a.is_contiguous() && b.stride(0) == 1 && b.stride(1) == depth;
  if (rows * depth * columns < kLeastWork ||
      (is_layer ? is_for_blas(rows, depth, columns)
                : has_tuned_blas() || rows < kLeastRows || columns < kLeastColumns))
    return {};
  at::Tensor y = dims == 3 ? empty_floats({heads, rows, columns}) : empty_floats({rows, columns});
  const kernels::Step add{kernels::Step::Kind::kAdd,
                          kernels::Operand::per_channel(floats_in(bias), columns, 1)};
  const kernels::Steps steps(&add, bias.defined() ? 1 : 0);
  if (is_layer) {
    kernels::linear({floats_in(b), columns, depth}, floats_in(a), rows, steps, room_in(y));
    return y;
  }
  const at::Tensor first = with_a_unit_stride(a);
  const at::Tensor second = with_a_unit_stride(b);
  products.left = matrices_of(floats_in(first), first.sizes(), first.strides());
  products.right = matrices_of(floats_in(second), second.sizes(), second.strides());
  kernels::multiply(products, steps, room_in(y));
  return y;
}

OptionalTensor fast_mm(const at::Tensor& a, const at::Tensor& b) { return fast_product(a, b, 2); }
OptionalTensor fast_bmm(const at::Tensor& a, const at::Tensor& b) { return fast_product(a, b, 3); }

OptionalTensor fast_addmm(const at::Tensor& bias, const at::Tensor& a, const at::Tensor& b,
                          const at::Scalar& beta, const at::Scalar& alpha) {
  return beta.equal(1) && alpha.equal(1) ? fast_product(a, b, 2, bias) : std::nullopt;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  override_kernel<at::_ops::mm, fast_mm>(library);
  override_kernel<at::_ops::bmm, fast_bmm>(library);
  override_kernel<at::_ops::addmm, fast_addmm>(library);
}

}  // namespace blockgraph::detail
