// What training needs of norms and of the logarithm of a softmax.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Returns the sums of the two terms that `terms(at, lanes)` gives for each vector in `runs` of
/// this `length`, which lie `stride` apart.
template <class Terms>
HWY_INLINE std::array<double, 2> two_sums(int64_t runs, int64_t length, int64_t stride,
                                          const Terms& terms) {
  constexpr int kTogether = 64;
  std::array<double, 2> totals{};
  Vector first = all(0);
  Vector second = all(0);
  const auto add_up = [&]() __attribute__((always_inline)) HWY_ATTR {
    totals[0] += hn::ReduceSum(kFloats, first);
    totals[1] += hn::ReduceSum(kFloats, second);
    first = second = all(0);
  };
  for (int64_t run = 0, added = 0; run < runs; ++run) {
    for (int64_t i = 0; i < length; i += kLanes) {
      Vector a;
      Vector b;
      terms(run * stride + i, length - i, a, b);
      if (length - i < kLanes) {
        a = hn::IfThenElseZero(hn::FirstN(kFloats, length - i), a);
        b = hn::IfThenElseZero(hn::FirstN(kFloats, length - i), b);
      }
      first += a;
      second += b;
      if (++added % kTogether == 0) add_up();
    }
  }
  add_up();
  return totals;
}

inline void run_batch_norm(const Norm& norm, const float* bias, float epsilon, float* means,
                           float* variances, float* y) {
  const int64_t stride = norm.channels * norm.plane;
  const auto count = static_cast<double>(norm.batch * norm.plane);
  run_ranges(norm.channels, 1, norm.batch * stride / 2, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t c = begin; c < end; ++c) {
      const float* x = norm.x + c * norm.plane;
      // The sums are of differences from a guess at the mean. If that is far off, the squares would
      // cancel, so they are taken again.
      float mean = std::isfinite(*x) ? *x : 0;
      double variance = 0;
      for (int turn = 0; turn < 2; ++turn) {
        const auto [sum, squares] =
            two_sums(norm.batch, norm.plane, stride,
                     [&](int64_t at, int64_t lanes, Vector& a, Vector& b) HWY_ATTR {
                       a = load(x + at, lanes) - all(mean);
                       b = a * a;
                     });
        const double shift = sum / count;
        mean = static_cast<float>(mean + shift);
        variance = std::max(squares / count - shift * shift, 0.0);
        if (!(shift * shift > 2 * variance)) break;
      }
      means[c] = mean;
      variances[c] = static_cast<float>(variance);
      const Vector scale =
          all((norm.weight != nullptr ? norm.weight[c] : 1) / std::sqrt(variances[c] + epsilon));
      const Vector shift = all(bias != nullptr ? bias[c] : 0);
      for (int64_t image = 0; image < norm.batch; ++image) {
        map(x + image * stride, norm.plane, y + image * stride + c * norm.plane,
            [&](Vector v) HWY_ATTR { return hn::MulAdd(v - all(mean), scale, shift); });
      }
    }
  });
}

inline void run_batch_norm_gradient(const Norm& norm, const float* all_dy,
                                    const NormGradients& gradients) {
  const int64_t stride = norm.channels * norm.plane;
  const auto count = static_cast<double>(norm.batch * norm.plane);
  run_ranges(norm.channels, 1, norm.batch * stride / 2, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t c = begin; c < end; ++c) {
      const float* x = norm.x + c * norm.plane;
      const float* dy = all_dy + c * norm.plane;
      const Vector mean = all(norm.means[c]);
      const double scale = norm.scales[c];
      const auto [sum, dot] =
          two_sums(norm.batch, norm.plane, stride,
                   [&](int64_t at, int64_t lanes, Vector& a, Vector& b) HWY_ATTR {
                     a = load(dy + at, lanes);
                     b = a * (load(x + at, lanes) - mean);
                   });
      gradients.dbias[c] = static_cast<float>(sum);
      gradients.dweight[c] = static_cast<float>(dot * scale);
      const Vector shift = all(static_cast<float>(sum / count));
      const Vector slope = all(static_cast<float>(dot * scale * scale / count));
      const Vector factor = all(norm.scales[c] * (norm.weight != nullptr ? norm.weight[c] : 1));
      for (int64_t image = 0; gradients.dx != nullptr && image < norm.batch; ++image) {
        map(
            x + image * stride, norm.plane, gradients.dx + image * stride + c * norm.plane,
            [&](Vector v, Vector d)
                HWY_ATTR { return hn::NegMulAdd(v - mean, slope, d - shift) * factor; },
            dy + image * stride);
      }
    }
  });
}

inline void run_layer_norm_gradient(const Norm& norm, const float* all_dy,
                                    const NormGradients& gradients) {
  // Each block of rows has sums of its own for the weight and the bias, which are added up at the
  // end.
  const int64_t width = norm.channels;
  const int64_t block = std::max<int64_t>(32, ceil_div(norm.batch, 64));
  const int64_t pitch = round_up(width, kLanes);
  float* sums = scratch(Scratch::kOuter, ceil_div(norm.batch, block) * 2 * pitch);
  run_ranges(norm.batch, block, norm.batch * width / 2, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      float* own = sums + row / block * 2 * pitch;
      if (row % block == 0) std::fill_n(own, 2 * pitch, 0.0F);
      const float* x = norm.x + row * width;
      const float* dy = all_dy + row * width;
      const Vector mean = all(norm.means != nullptr ? norm.means[row] : 0);
      const Vector scale = all(norm.scales[row]);
      const auto weighted = [&](int64_t i, Vector d) HWY_ATTR {
        return norm.weight != nullptr ? d * load(norm.weight + i, width - i) : d;
      };
      const auto [sum, dot] =
          two_sums(1, width, 0, [&](int64_t i, int64_t lanes, Vector& a, Vector& b) HWY_ATTR {
            const Vector d = load(dy + i, lanes);
            const Vector normal = (load(x + i, lanes) - mean) * scale;
            store(hn::MulAdd(d, normal, load(own + i)), own + i);
            store(load(own + pitch + i) + d, own + pitch + i);
            a = weighted(i, d);
            b = a * normal;
          });
      const Vector shift =
          all(norm.means != nullptr ? static_cast<float>(sum) / static_cast<float>(width) : 0);
      const Vector slope = all(static_cast<float>(dot) / static_cast<float>(width));
      for (int64_t i = 0; gradients.dx != nullptr && i < width; i += kLanes) {
        const Vector normal = (load(x + i, width - i) - mean) * scale;
        store(hn::NegMulAdd(normal, slope, weighted(i, load(dy + i, width - i)) - shift) * scale,
              gradients.dx + row * width + i, width - i);
      }
    }
  });
  for (int64_t other = 1; other * block < norm.batch; ++other)
    map(
        sums, 2 * pitch, sums, [](Vector a, Vector b) HWY_ATTR { return a + b; },
        sums + other * 2 * pitch);
  copy_floats(sums, width, gradients.dweight);
  copy_floats(sums + pitch, width, gradients.dbias);
}

/// Below this, an exponential would be a denormal number, or soon lead to one.
inline constexpr float kLeastExponent = -80;

inline void run_log_sums(const Rows& x, float* sums) {
  run_ranges(x.count, 1, x.count * (x.width + 40), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      const float* from = x.data + row * x.width;
      const float largest = sums[2 * row] = largest_of(from, x.width);
      sums[2 * row + 1] = std::log(sum_of(from, x.width, [&](Vector v) HWY_ATTR {
        return exponential_above(v - all(largest), kLeastExponent);
      }));
    }
  });
}

inline void run_log_sums_gradient(const Rows& x, const float* sums, float uniform, const float* dy,
                                  float* dx) {
  run_ranges(x.count, 1, x.count * (x.width + 20), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      const Vector largest = all(sums[2 * row]);
      const Vector rest = all(sums[2 * row + 1]);
      const Vector factor = all(dy[row]);
      map(x.data + row * x.width, x.width, dx + row * x.width, [&](Vector v) HWY_ATTR {
        return (exponential_above(v - largest - rest, kLeastExponent) - all(uniform)) * factor;
      });
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
