#pragma once

#include "support/checks.h"

namespace support {

/// The same sizes, strides, NaNs and infinities, and other values within the tolerance that the
/// docs state for inference.
inline testing::AssertionResult near(const Tensor& a, const Tensor& b, double tolerance = 1e-4) {
  for (int64_t dim = 0; dim < std::max(a.dim(), b.dim()); ++dim) {
    if (a.sizes() != b.sizes() || (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)))
      return testing::AssertionFailure() << a.sizes() << a.strides() << b.sizes() << b.strides();
  }
  if (a.numel() == 0) return testing::AssertionSuccess();
  const Tensor finite = b.isfinite();
  if (!a.masked_fill(finite, 0).allclose(b.masked_fill(finite, 0), 0, 0, /*equal_nan=*/true))
    return testing::AssertionFailure() << "other NaNs or infinities";
  const double error = (a - b).masked_fill(~finite, 0).abs().max().item<double>();
  const double largest = b.masked_fill(~finite, 0).abs().max().item<double>();
  return error <= tolerance * largest ? testing::AssertionSuccess()
                                      : testing::AssertionFailure() << "off by " << error / largest;
}

/// Gives a model running statistics and affine weights that make a wrong fold show, and eval mode.
inline void unsettle(nn::Module& model) {
  const torch::NoGradGuard no_grad;
  for (const auto& item : model.named_buffers()) {
    if (item.value().is_floating_point()) item.value().uniform_(0.5, 1.5);
  }
  for (Tensor& parameter : model.parameters()) {
    if (parameter.dim() == 1) parameter.uniform_(0.5, 1.5);
  }
  model.eval();
}

}  // namespace support
