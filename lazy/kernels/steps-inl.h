// The elementwise steps that follow a kernel.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Sets y[i] = function(x[i], operand, shift) for the `count` elements of the result from `at` on.
template <class Function>
HWY_INLINE void map_with_operand(const Step& step, int64_t at, const float* x, int64_t count,
                                 float* y, const Function& function) {
  const auto [data, run, repeats, axes] = step.operand;
  int64_t line = at / run;
  int64_t place = at - line * run;
  int64_t inner = axes[0].size;
  const float* base = data;
  for (int64_t done = 0; done < count; place = 0, ++line, ++inner) {
    // Divisions are slow, so the place is worked out only when the innermost axis starts over.
    if (inner == axes[0].size) {
      inner = axes[0].size == 1 ? 0 : line % axes[0].size;
      if (axes[1].size > 1) {
        const int64_t outer = line / axes[0].size;
        base = data + outer % axes[1].size * axes[1].stride +
               outer / axes[1].size % axes[2].size * axes[2].stride;
      }
    }
    const float* first = base + inner * axes[0].stride;
    const int64_t length = std::min(count - done, run - place);
    if (repeats) {
      const Vector operand = all(*first);
      const Vector shift = all(first[step.shifts]);
      map(x + done, length, y + done,
          [&](Vector v) HWY_ATTR { return function(v, operand, shift); });
    } else {
      map(x + done, length, y + done, function, first + place, first + place + step.shifts);
    }
    done += length;
  }
}

inline void run_step(const Step& step, int64_t at, const float* x, int64_t count, float* y) {
  using Kind = Step::Kind;
  const auto each = [&](const auto& function) HWY_ATTR { map(x, count, y, function); };
  const auto with = [&](const auto& function)
                        HWY_ATTR { map_with_operand(step, at, x, count, y, function); };
  const float a = step.a;
  const float b = step.b;
  switch (step.kind) {
    case Kind::kAdd:
      return with([](Vector v, Vector w, Vector) HWY_ATTR { return v + w; });
    case Kind::kSubtract:
      return with([](Vector v, Vector w, Vector) HWY_ATTR { return v - w; });
    case Kind::kMultiply:
      return with([](Vector v, Vector w, Vector) HWY_ATTR { return v * w; });
    case Kind::kDivide:
      return with([](Vector v, Vector w, Vector) HWY_ATTR { return v / w; });
    case Kind::kNormalize:
      return with([](Vector v, Vector w, Vector s) HWY_ATTR { return hn::MulAdd(v, w, s); });
    case Kind::kFill:
      return with([=](Vector v, Vector w, Vector)
                      HWY_ATTR { return hn::IfThenElse(w == all(0), v, all(a)); });
    case Kind::kAffine:
      return each([=](Vector v) HWY_ATTR { return hn::MulAdd(v, all(a), all(b)); });
    case Kind::kClamp:
      return each([=](Vector v) HWY_ATTR { return clamp(v, all(a), all(b)); });
    case Kind::kLeakyRelu:
      return each([=](Vector v) HWY_ATTR { return hn::IfThenElse(v > all(0), v, v * all(a)); });
    case Kind::kGelu:
      return each([](Vector v) HWY_ATTR { return gelu(v); });
    case Kind::kGeluTanh:
      return each([](Vector v) HWY_ATTR {
        return times_sigmoid(v, v * hn::MulAdd(v * v, all(kGeluCubic), all(kGeluLinear)));
      });
    case Kind::kSilu:
      return each([](Vector v) HWY_ATTR { return times_sigmoid(v, v); });
    case Kind::kSigmoid:
      return each([](Vector v) HWY_ATTR { return sigmoid(v); });
    case Kind::kTanh:
      return each([](Vector v) HWY_ATTR { return hyperbolic_tangent(v); });
    case Kind::kHardswish:
      return each([](Vector v)
                      HWY_ATTR { return v * clamp(v + all(3), all(0), all(6)) * all(1.0F / 6); });
    case Kind::kHardsigmoid:
      return each([](Vector v)
                      HWY_ATTR { return clamp(v + all(3), all(0), all(6)) * all(1.0F / 6); });
  }
}

/// The number of floats that go through all steps together, and stay in the L1 cache meanwhile.
inline constexpr int64_t kPiece = 2048;

/// Applies all steps to `count` elements from `x`, and writes them to `y`. The first is element
/// `at` of the whole result.
inline void run_steps(Steps steps, int64_t at, const float* x, int64_t count, float* y) {
  if (steps.empty()) return x == y ? void() : copy_floats(x, count, y);
  for (int64_t i = 0; i < count; i += kPiece) {
    for (const float* from = x; const Step& step : steps)
      run_step(step, at + i, std::exchange(from, y) + i, std::min(kPiece, count - i), y + i);
  }
}

inline void run_apply(Steps steps, const float* x, int64_t count, float* y) {
  run_ranges(count, kPiece, count * std::ssize(steps) / 2, [&](int64_t begin, int64_t end) {
    run_steps(steps, begin, x + begin, end - begin, y + begin);
  });
}

inline void run_activation_gradient(Step::Kind kind, const float* x, const float* dy, int64_t count,
                                    float* dx) {
  using Kind = Step::Kind;
  const auto times = [&](const auto& slope) HWY_ATTR {
    run_ranges(count, kPiece, count, [&](int64_t begin, int64_t end) HWY_ATTR {
      map(
          x + begin, end - begin, dx + begin,
          [&](Vector v, Vector d) HWY_ATTR { return d * slope(v); }, dy + begin);
    });
  };
  // This is the slope of x * sigmoid(of), where `rate` is x times the slope of `of`.
  const auto gated = [](Vector of, Vector rate) HWY_ATTR {
    const Vector gate = sigmoid(of);
    return gate * hn::MulAdd(all(1) - gate, rate, all(1));
  };
  if (kind == Kind::kSigmoid) return times([](Vector y) HWY_ATTR { return y * (all(1) - y); });
  if (kind == Kind::kTanh)
    return times([](Vector y) HWY_ATTR { return hn::NegMulAdd(y, y, all(1)); });
  if (kind == Kind::kSilu) return times([&](Vector v) HWY_ATTR { return gated(v, v); });
  // GELU's slope is constant beyond these limits, but that of an infinity is NaN in libtorch.
  const auto limited = [](Vector v, float limit)
                           HWY_ATTR { return clamp(v, all(-limit), all(limit)) + (v - v); };
  if (kind == Kind::kGeluTanh) {
    return times([&](Vector given) HWY_ATTR {
      const Vector v = limited(given, 10);
      return gated(v * hn::MulAdd(v * v, all(kGeluCubic), all(kGeluLinear)),
                   v * hn::MulAdd(v * v, all(3 * kGeluCubic), all(kGeluLinear)));
    });
  }
  times([&](Vector given) HWY_ATTR {
    const Vector v = limited(given, 6);
    const Vector tail = normal_tail(hn::Abs(v));
    const Vector density = exponential(v * v * all(-0.5F)) * all(0.39894228F);
    return hn::MulAdd(v, density, hn::IfThenElse(v < all(0), tail, all(1) - tail));
  });
}

inline void run_fold_norm(const std::array<const float*, 4>& norm, int64_t channels, float epsilon,
                          float* y) {
  const auto [weight, bias, mean, variance] = norm;
  for (int64_t i = 0; i < channels; i += kLanes) {
    const int64_t lanes = channels - i;
    const Vector scale = (weight != nullptr ? load(weight + i, lanes) : all(1)) /
                         hn::Sqrt(load(variance + i, lanes) + all(epsilon));
    const Vector shift = bias != nullptr ? load(bias + i, lanes) : all(0);
    store(scale, y + i, lanes);
    store(hn::NegMulAdd(load(mean + i, lanes), scale, shift), y + channels + i, lanes);
  }
}

/// The commonest steps, which a kernel applies while its sums are still in registers. They come in
/// the order of these members, and a null one is left out.
struct Finish {
  /// These three have a number for each row of the result.
  const float *bias = nullptr, *scales = nullptr, *shifts = nullptr;
  const float* addend = nullptr;
  int64_t addend_stride = 0;
  const Step* limits = nullptr;

  /// Takes what it can from the front of the `steps` of a result of [any, channels, plane], whose
  /// rows are its channels. It takes an addend only if that has `elements` elements.
  static Finish take(Steps& steps, int64_t channels, int64_t plane, int64_t elements = 0) {
    const auto next = [&](Step::Kind kind, bool per_channel) -> const Step* {
      if (steps.empty() || steps[0].kind != kind) return nullptr;
      const Operand& operand = steps[0].operand;
      const bool fits = per_channel ? operand.is_per_channel(channels, plane)
                                    : !operand.repeats && operand.run == elements;
      if (!fits && steps[0].has_operand()) return nullptr;
      return std::exchange(steps, steps.subspan(1)).data();
    };
    Finish finish{.addend_stride = plane};
    if (const Step* step = next(Step::Kind::kAdd, true)) finish.bias = step->operand.data;
    if (const Step* step = next(Step::Kind::kNormalize, true)) {
      finish.scales = step->operand.data;
      finish.shifts = finish.scales + step->shifts;
    }
    if (const Step* step = next(Step::Kind::kAdd, false)) finish.addend = step->operand.data;
    finish.limits = next(Step::Kind::kClamp, false);
    return finish;
  }

  /// Returns the same for the part of the result that starts in `row`, and at `element`.
  Finish from(int64_t row, int64_t element = 0) const {
    const auto skip = [](const float* data, int64_t count) {
      return data != nullptr ? data + count : data;
    };
    return {skip(bias, row),       skip(scales, row), skip(shifts, row),
            skip(addend, element), addend_stride,     limits};
  }

  float of(float sum, int64_t row, int64_t column) const {
    if (bias != nullptr) sum += bias[row];
    if (scales != nullptr) sum = sum * scales[row] + shifts[row];
    if (addend != nullptr) sum += addend[row * addend_stride + column];
    return limits != nullptr ? std::clamp(sum, limits->a, limits->b) : sum;
  }
};

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
