#include <ATen/ATen.h>
#include <ATen/WrapDimUtils.h>

#include <algorithm>

#include "blockgraph/lazy/shapes/rules.h"

namespace blockgraph::detail {
namespace {

/// MKL puts the transformed dimensions innermost, and keeps the others in their order.
at::Tensor spectrum_of(const at::Tensor& input, at::DimVector dims, bool last_is_halved,
                       int64_t last_size, at::ScalarType dtype) {
  at::DimVector sizes(input.sizes());
  if (last_is_halved) sizes[dims.back()] = last_size;
  if (!at::hasMKL()) return input.new_empty(sizes, dtype);
  const auto outer_first = [&](int64_t a, int64_t b) { return input.stride(a) > input.stride(b); };
  std::stable_sort(dims.begin(), dims.end() - (last_is_halved ? 1 : 0), outer_first);
  at::DimVector order;
  for (int64_t d = 0; d < input.dim(); ++d) {
    if (std::ranges::count(dims, d) == 0) order.push_back(d);
  }
  std::ranges::stable_sort(order, outer_first);
  order.append(dims);
  return at::empty_permuted(sizes, order, input.options().dtype(dtype));
}

at::DimVector transformed_dims(Arguments a) {
  at::DimVector dims = a[1].toDimVector();
  TORCH_CHECK(!dims.empty(), "fft must transform at least one axis");
  at::maybe_wrap_dims(dims, a[0].toTensor().dim(), /*wrap_scalars=*/false);
  return dims;
}

Tensors fft_complex_to_complex(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  if (a[1].toDimVector().empty()) return {at::empty_like(input)};
  return {spectrum_of(input, transformed_dims(a), false, 0, input.scalar_type())};
}

Tensors fft_real_to_complex(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  const at::DimVector dims = transformed_dims(a);
  const int64_t size = input.size(dims.back());
  return {spectrum_of(input, dims, true, a[3].toBool() ? size / 2 + 1 : size,
                      c10::toComplexType(input.scalar_type()))};
}

Tensors fft_complex_to_real(Arguments a) {
  at::Tensor input = a[0].toTensor();
  at::DimVector dims = transformed_dims(a);
  const int64_t last = dims.pop_back_val();
  if (!dims.empty()) input = spectrum_of(input, dims, false, 0, input.scalar_type());
  return {
      spectrum_of(input, {last}, true, a[3].toInt(), c10::toRealValueType(input.scalar_type()))};
}

/// The composite reads the overlapped windows to check that none is zero.
Tensors inverse_stft(Arguments a) {
  const at::Tensor& input = a[0].toTensor();
  TORCH_CHECK(input.is_complex() && (input.dim() == 2 || input.dim() == 3),
              "istft requires a complex-valued input tensor of 2 or 3 dimensions");
  const int64_t width = a[1].toInt();
  const int64_t hop = a[2].toOptional<int64_t>().value_or(width / 4);
  const int64_t trimmed = a[5].toBool() ? width / 2 * 2 : 0;
  at::DimVector sizes(input.sizes().slice(0, input.dim() - 2));
  sizes.push_back(
      a[8].toOptional<int64_t>().value_or(width + hop * (input.size(-1) - 1) - trimmed));
  at::Tensor sample = (a[9].toBool() ? input : at::real(input)).sum();
  if (const at::Tensor window = tensor_or_none(a[4]); window.defined())
    sample = sample * window.sum();
  return {sample.expand(sizes).clone(at::MemoryFormat::Contiguous)};
}

}  // namespace

void add_spectral_rules(RuleTable& rules) {
  rules.add({"_fft_c2c"}, fft_complex_to_complex, on_cpu);
  rules.add({"_fft_r2c"}, fft_real_to_complex, on_cpu);
  rules.add({"_fft_c2r"}, fft_complex_to_real, on_cpu);
  rules.add({"istft"}, inverse_stft);
}

}  // namespace blockgraph::detail
