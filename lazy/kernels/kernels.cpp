// Compiles the kernels for each instruction set, and picks one at run time.

#include "blockgraph/lazy/kernels/kernels.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>

#include "blockgraph/lazy/kernels/tasks.h"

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
#include <hwy/contrib/math/math-inl.h>
#include "blockgraph/lazy/kernels/steps-inl.h"
#include "blockgraph/lazy/kernels/product-inl.h"
#include "blockgraph/lazy/kernels/linear-inl.h"
#include "blockgraph/lazy/kernels/attention-inl.h"
#include "blockgraph/lazy/kernels/windows-inl.h"
#include "blockgraph/lazy/kernels/winograd-inl.h"
// clang-format on

#if HWY_ONCE
namespace blockgraph::detail::kernels {

HWY_EXPORT(apply_all);
HWY_EXPORT(linear_all);
HWY_EXPORT(convolve_all);
HWY_EXPORT(max_pool_all);
HWY_EXPORT(winograd_all);
HWY_EXPORT(attend_all);

bool attend(const Attention& attention, float* y) {
  return HWY_DYNAMIC_DISPATCH(attend_all)(attention, y);
}

void apply(const Epilogue& epilogue, const float* x, int64_t count, float* y) {
  HWY_DYNAMIC_DISPATCH(apply_all)(epilogue, x, count, y);
}

void linear(const Matrix& weights, const float* x, int64_t rows, const Epilogue& epilogue,
            float* y) {
  HWY_DYNAMIC_DISPATCH(linear_all)(weights, x, rows, epilogue, y);
}

void convolve(const Matrix& weights, const Windows& windows, const float* x,
              const Epilogue& epilogue, float* y) {
  HWY_DYNAMIC_DISPATCH(convolve_all)(weights, windows, x, epilogue, y);
}

void max_pool(const Windows& windows, const float* x, const Epilogue& epilogue, float* y) {
  HWY_DYNAMIC_DISPATCH(max_pool_all)(windows, x, epilogue, y);
}

bool convolve_winograd(const float* transformed, int64_t outputs, const Windows& windows,
                       const float* x, const Epilogue& epilogue, float* y) {
  return HWY_DYNAMIC_DISPATCH(winograd_all)(transformed, outputs, windows, x, epilogue, y);
}

}  // namespace blockgraph::detail::kernels
#endif
