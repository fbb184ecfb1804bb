// Compiles the kernels for each instruction set, and picks one at run time.

#include "blockgraph/lazy/kernels/kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <numeric>
#include <ranges>
#include <vector>

#include "blockgraph/lazy/kernels/tasks.h"
#include "blockgraph/lazy/kernels/training.h"

// The kernels keep vectors in arrays, which rules out SVE and RVV, whose vectors have no size at
// compile time. The other disabled instruction sets would give the same code as an enabled one.
// The bits below HWY_AVX3 stand for its successors, whose names depend on Highway's version.
#define HWY_DISABLED_TARGETS \
  (HWY_ALL_SVE | HWY_RVV | HWY_NEON_BF16 | HWY_SSSE3 | HWY_SSE4 | (HWY_AVX3 - 1))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "blockgraph/lazy/kernels/kernels.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include "blockgraph/lazy/kernels/vectors-inl.h"
#include "blockgraph/lazy/kernels/steps-inl.h"
#include "blockgraph/lazy/kernels/layout-inl.h"
#include "blockgraph/lazy/kernels/words-inl.h"
#include "blockgraph/lazy/kernels/product-inl.h"
#include "blockgraph/lazy/kernels/linear-inl.h"
#include "blockgraph/lazy/kernels/rows-inl.h"
#include "blockgraph/lazy/kernels/matrices-inl.h"
#include "blockgraph/lazy/kernels/convolution-inl.h"
#include "blockgraph/lazy/kernels/planes-inl.h"
#include "blockgraph/lazy/kernels/winograd-inl.h"
#include "blockgraph/lazy/kernels/choice-inl.h"
#include "blockgraph/lazy/kernels/transposed-inl.h"
#include "blockgraph/lazy/kernels/recurrence-inl.h"
#include "blockgraph/lazy/kernels/filter_gradient-inl.h"
#include "blockgraph/lazy/kernels/norm_gradients-inl.h"
#include "blockgraph/lazy/kernels/attention_gradient-inl.h"
// clang-format on

#if HWY_ONCE
namespace blockgraph::detail::kernels {

HWY_EXPORT(run_apply);
void apply(Steps steps, const float* x, int64_t count, float* y) {
  HWY_DYNAMIC_DISPATCH(run_apply)(steps, x, count, y);
}

HWY_EXPORT(run_fold_norm);
void fold_norm(const std::array<const float*, 4>& norm, int64_t channels, float epsilon, float* y) {
  HWY_DYNAMIC_DISPATCH(run_fold_norm)(norm, channels, epsilon, y);
}

HWY_EXPORT(run_copy);
void copy(std::span<const int64_t> sizes, const float* x, std::span<const int64_t> x_strides,
          float* y, std::span<const int64_t> y_strides) {
  HWY_DYNAMIC_DISPATCH(run_copy)(sizes, x, x_strides, y, y_strides);
}

HWY_EXPORT(run_linear);
void linear(const Matrix& weights, const float* x, int64_t rows, Steps steps, float* y) {
  HWY_DYNAMIC_DISPATCH(run_linear)(weights, x, rows, steps, y);
}

HWY_EXPORT(run_multiply);
void multiply(const Products& products, Steps steps, float* y) {
  HWY_DYNAMIC_DISPATCH(run_multiply)(products, steps, y);
}

HWY_EXPORT(run_attend);
bool attend(const Attention& attention, float* y) {
  return HWY_DYNAMIC_DISPATCH(run_attend)(attention, y);
}

HWY_EXPORT(run_convolve);
void convolve(const Matrix& weights, const Windows& windows, const float* x, Steps steps,
              float* y) {
  HWY_DYNAMIC_DISPATCH(run_convolve)(weights, windows, x, steps, y);
}

HWY_EXPORT(run_convolve_transposed);
void convolve_transposed(const Matrix& weights, const Windows& windows, const float* x, Steps steps,
                         float* y) {
  HWY_DYNAMIC_DISPATCH(run_convolve_transposed)(weights, windows, x, steps, y);
}

HWY_EXPORT(run_pool);
void pool(Pooling pooling, const Windows& windows, const float* x, Steps steps, float* y) {
  HWY_DYNAMIC_DISPATCH(run_pool)(pooling, windows, x, steps, y);
}

HWY_EXPORT(run_normalize);
void normalize(const Rows& x, bool centers, float epsilon, Steps steps, float* y, float* moments) {
  HWY_DYNAMIC_DISPATCH(run_normalize)(x, centers, epsilon, steps, y, moments);
}

HWY_EXPORT(run_softmax);
void softmax(const Rows& x, Steps steps, float* y) {
  HWY_DYNAMIC_DISPATCH(run_softmax)(x, steps, y);
}

HWY_EXPORT(run_average);
void average(const Rows& x, Steps steps, float* y) {
  HWY_DYNAMIC_DISPATCH(run_average)(x, steps, y);
}

HWY_EXPORT(run_recur);
void recur(const Recurrence& recurrence, float* y, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(run_recur)(recurrence, y, stride);
}

HWY_EXPORT(run_can_multiply);
bool can_multiply(Matrix::Element words) { return HWY_DYNAMIC_DISPATCH(run_can_multiply)(words); }

HWY_EXPORT(run_activation_gradient);
void activation_gradient(Step::Kind kind, const float* x, const float* dy, int64_t count,
                         float* dx) {
  HWY_DYNAMIC_DISPATCH(run_activation_gradient)(kind, x, dy, count, dx);
}

HWY_EXPORT(run_filter_gradient);
void filter_gradient(const Windows& windows, int64_t outputs, int64_t groups, const float* x,
                     const float* dy, float* dw) {
  HWY_DYNAMIC_DISPATCH(run_filter_gradient)(windows, outputs, groups, x, dy, dw);
}

HWY_EXPORT(run_pool_with_positions);
bool pool_with_positions(const Windows& windows, const float* x, float* y, int64_t* positions) {
  return HWY_DYNAMIC_DISPATCH(run_pool_with_positions)(windows, x, y, positions);
}

HWY_EXPORT(run_batch_norm);
void batch_norm(const Norm& norm, const float* bias, float epsilon, float* means, float* variances,
                float* y) {
  HWY_DYNAMIC_DISPATCH(run_batch_norm)(norm, bias, epsilon, means, variances, y);
}

HWY_EXPORT(run_batch_norm_gradient);
void batch_norm_gradient(const Norm& norm, const float* dy, const NormGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(run_batch_norm_gradient)(norm, dy, gradients);
}

HWY_EXPORT(run_layer_norm_gradient);
void layer_norm_gradient(const Norm& norm, const float* dy, const NormGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(run_layer_norm_gradient)(norm, dy, gradients);
}

HWY_EXPORT(run_log_sums);
void log_sums(const Rows& x, float* sums) { HWY_DYNAMIC_DISPATCH(run_log_sums)(x, sums); }

HWY_EXPORT(run_log_sums_gradient);
void log_sums_gradient(const Rows& x, const float* sums, float uniform, const float* dy,
                       float* dx) {
  HWY_DYNAMIC_DISPATCH(run_log_sums_gradient)(x, sums, uniform, dy, dx);
}

HWY_EXPORT(run_attention_gradient);
void attention_gradient(const Attention& attention, const AttentionGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(run_attention_gradient)(attention, gradients);
}

HWY_EXPORT(run_recurrence_gradient);
void recurrence_gradient(const Recurrence& recurrence, const RecurrenceGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(run_recurrence_gradient)(recurrence, gradients);
}

}  // namespace blockgraph::detail::kernels
#endif
