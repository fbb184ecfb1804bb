// Norms, softmax and means, each over the rows of a matrix.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Returns the sum of term(x[i]). Long rows are added up in pieces, which keeps the error small.
template <class Term>
HWY_INLINE float sum_of(const float* x, int64_t count, const Term& term) {
  constexpr int64_t kTogether = 32 * kLanes;
  double total = 0;
  for (int64_t i = 0; i < count;) {
    const int64_t end = std::min(count, i + kTogether);
    Vector even = all(0);
    Vector odd = all(0);
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      even += term(load(x + i));
      odd += term(load(x + i + kLanes));
    }
    for (; i < end; i += kLanes)
      even += hn::IfThenElseZero(hn::FirstN(kFloats, end - i), term(load(x + i, end - i)));
    total += hn::ReduceSum(kFloats, even + odd);
  }
  return static_cast<float>(total);
}

HWY_INLINE float mean_of(const float* x, int64_t count) {
  return sum_of(x, count, [](Vector v) HWY_ATTR { return v; }) / static_cast<float>(count);
}

/// The factor by which `exponentiate` scales its results, so that none is a denormal number.
inline constexpr int kSoftmaxShift = 32;

HWY_INLINE float largest_of(const float* x, int64_t count) {
  const Vector lowest = all(-INFINITY);
  Vector most = lowest;
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    most = hn::Max(most, hn::Max(load(x + i), load(x + i + kLanes)));
  for (; i < count; i += kLanes)
    most = hn::Max(most, hn::LoadNOr(lowest, kFloats, x + i, count - i));
  return hn::ReduceMax(kFloats, most);
}

/// Computes e^x * 2^kShift for an `x` that is not much above zero. Below `least`, that is zero.
template <int kShift = 0>
HWY_INLINE Vector exponential_above(Vector x, float least) {
  const auto is_tiny = x < all(least);
  return hn::IfThenZeroElse(is_tiny, exponential<kShift>(hn::IfThenZeroElse(is_tiny, x)));
}

/// Writes the numerators of a row's softmax to `y`, times 2^kSoftmaxShift, and returns their sum.
/// Those below e^least are zero. A NaN or a positive infinity in the row makes the sum NaN.
HWY_INLINE float exponentiate(const float* x, int64_t count, float largest, float least, float* y) {
  const Vector lowest = all(-INFINITY);
  int64_t i = 0;
  const auto numerator = [&](Vector v) HWY_ATTR {
    return exponential_above<kSoftmaxShift>(v - all(largest), least);
  };
  float total = 0;
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t end = std::min(count, first + kPiece);
    Vector sum = all(0);
    for (i = first; i + kLanes <= end; i += kLanes) {
      const Vector term = numerator(load(x + i));
      store(term, y + i);
      sum += term;
    }
    if (i < end) {
      const Vector term = numerator(hn::LoadNOr(lowest, kFloats, x + i, end - i));
      store(term, y + i, end - i);
      sum += term;
    }
    total += hn::ReduceSum(kFloats, sum);
  }
  return total;
}

/// Calls `each(row of x, row of y)` for all rows in parallel, and applies the steps. The rows of
/// `y` have `width` elements.
template <class Each>
HWY_INLINE void for_rows(const Rows& x, int64_t width, Steps steps, float* y, const Each& each) {
  const int64_t group = ceil_div(kPiece, width);
  run_ranges(x.count, 1, x.count * (x.width / 2 + 30), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t first = begin; first < end; first += group) {
      const int64_t last = std::min(end, first + group);
      for (int64_t row = first; row < last; ++row) each(x.data + row * x.width, y + row * width);
      run_steps(steps, first * width, y + first * width, (last - first) * width, y + first * width);
    }
  });
}

inline void run_normalize(const Rows& x, bool centers, float epsilon, Steps steps, float* y,
                          float* moments) {
  const auto is_per_column = [&](size_t i, Step::Kind kind) {
    return i < steps.size() && steps[i].kind == kind && steps[i].operand.is_per_channel(x.width, 1);
  };
  // A layer norm's weight and bias are applied on the way.
  const bool is_affine =
      is_per_column(0, Step::Kind::kMultiply) && is_per_column(1, Step::Kind::kAdd);
  for_rows(
      x, x.width, steps.subspan(is_affine ? 2 : 0), y, [&](const float* from, float* to) HWY_ATTR {
        const auto width = static_cast<float>(x.width);
        // Summing the differences from one element makes the mean of a constant row exact.
        const auto from_first = [&](Vector v) HWY_ATTR { return v - all(*from); };
        const Vector mean = all(centers ? *from + sum_of(from, x.width, from_first) / width : 0);
        const float squares =
            sum_of(from, x.width, [&](Vector v) HWY_ATTR { return (v - mean) * (v - mean); });
        // A variance that overflows gives NaN, since zeros would hide it.
        const Vector scale =
            all(centers && std::isinf(squares) ? NAN : 1 / std::sqrt(squares / width + epsilon));
        if (moments != nullptr) {
          moments[(to - y) / x.width] = hn::GetLane(mean);
          moments[x.count + (to - y) / x.width] = hn::GetLane(scale);
        }
        if (!is_affine)
          return map(from, x.width, to, [&](Vector v) HWY_ATTR { return (v - mean) * scale; });
        map(
            from, x.width, to,
            [&](Vector v, Vector weight, Vector bias)
                HWY_ATTR { return hn::MulAdd((v - mean) * scale, weight, bias); },
            steps[0].operand.data, steps[1].operand.data);
      });
}

inline void run_softmax(const Rows& x, Steps steps, float* y) {
  for_rows(x, x.width, steps, y, [&](const float* from, float* to) HWY_ATTR {
    // Below this limit, the smallest denormal number is too large.
    const Vector factor = all(1 / exponentiate(from, x.width, largest_of(from, x.width), -104, to));
    map(to, x.width, to, [&](Vector v) HWY_ATTR { return v * factor; });
  });
}

inline void run_average(const Rows& x, Steps steps, float* y) {
  for_rows(x, 1, steps, y,
           [&](const float* from, float* to) HWY_ATTR { *to = mean_of(from, x.width); });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
