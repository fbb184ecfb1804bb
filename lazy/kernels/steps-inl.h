// The elementwise steps of an epilogue. kernels.cpp includes this file, like each -inl.h file here,
// once for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kIndices;
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));

HWY_INLINE Vector all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

/// Computes e^x with a relative error of about 2e-7. It overflows to infinity, and goes no lower
/// than e^-60, since denormal numbers are slow. The result for NaN is unspecified.
HWY_INLINE Vector exponential(Vector x) {
  // Adding this rounds to an integer, which the low bits then hold with the exponent's bias.
  constexpr float kRounder = 12582912.0F + 127;
  x = hn::Min(hn::Max(x, all(-60)), all(88.8F));
  const Vector biased = hn::MulAdd(x, all(1.44269504F), all(kRounder));
  const Vector n = biased - all(kRounder);
  const Vector r = hn::NegMulAdd(n, all(1.42860677e-6F), hn::NegMulAdd(n, all(0.693145752F), x));
  Vector sum = hn::MulAdd(r, all(1.0F / 720), all(1.0F / 120));
  HWY_UNROLL(5)
  for (const float term : {1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    sum = hn::MulAdd(r, sum, all(term));
  return sum * hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIndices, biased)));
}
/// Returns `y`, except in the lanes where `x` is NaN.
HWY_INLINE Vector keep_nan(Vector x, Vector y) { return hn::IfThenElse(hn::IsNaN(x), x, y); }
/// Computes x * sigmoid(of).
HWY_INLINE Vector times_sigmoid(Vector x, Vector of) {
  return x / (all(1) + exponential(hn::Neg(of)));
}
HWY_INLINE Vector clamp(Vector x, float low, float high) {
  return hn::IfThenElse(x < all(low), all(low), hn::IfThenElse(x > all(high), all(high), x));
}

/// Uses formula 7.1.26 of Abramowitz and Stegun for the error function, which is within 1.5e-7.
HWY_INLINE Vector gelu(Vector x) {
  const Vector z = hn::Abs(x) * all(0.70710678F);
  const Vector t = all(1) / hn::MulAdd(z, all(0.3275911F), all(1));
  Vector sum = hn::MulAdd(t, all(1.061405429F / 2), all(-1.453152027F / 2));
  sum = hn::MulAdd(t, sum, all(1.421413741F / 2));
  sum = hn::MulAdd(t, sum, all(-0.284496736F / 2));
  sum = hn::MulAdd(t, sum, all(0.254829592F / 2));
  const Vector tail = hn::IfThenElseZero(z < all(7), sum * t * exponential(hn::Neg(z * z)));
  return x * hn::IfThenElse(x < all(0), tail, all(1) - tail);
}

/// Sets y[i] = function(x[i], operands[i]...) for `count` elements. `y` may be `x`.
template <class Function, class... Operands>
HWY_INLINE void map(const float* x, int64_t count, float* y, const Function& function,
                    const Operands*... operands) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    store(function(load(x + i), load(operands + i)...), y + i);
  if (const auto rest = static_cast<size_t>(count - i); rest > 0) {
    hn::StoreN(function(hn::LoadN(kFloats, x + i, rest), hn::LoadN(kFloats, operands + i, rest)...),
               kFloats, y + i, rest);
  }
}

/// Applies a step to `count` elements from `x`, and writes them to `y`. The first is element `at`
/// of the whole result, and belongs to `channel`. All must lie in one plane or, if planes have one
/// element, in one row of channels.
inline void run_step(const Step& step, const Epilogue& epilogue, int64_t at, int64_t channel,
                     const float* x, int64_t count, float* y) {
  using Kind = Step::Kind;
  const auto each = [&](const auto& function, const auto*... operands)
                        HWY_ATTR { map(x, count, y, function, operands...); };
  const auto affine = [&](float a, float b) HWY_ATTR {
    each([=](Vector v) HWY_ATTR { return hn::MulAdd(v, all(a), all(b)); });
  };
  const auto add = [](Vector v, Vector w) HWY_ATTR { return v + w; };
  const auto multiply = [](Vector v, Vector w) HWY_ATTR { return v * w; };
  const bool in_plane = epilogue.plane > 1;
  const float a = step.a;
  const float b = step.b;
  switch (step.kind) {
    case Kind::kScaleChannels:
      return in_plane ? affine(step.operand[channel], -0.0F)
                      : each(multiply, step.operand + channel);
    case Kind::kShiftChannels:
      return in_plane ? affine(1, step.operand[channel]) : each(add, step.operand + channel);
    case Kind::kNormalize: {
      const float* scale = step.operand + channel;
      const float* shift = scale + epilogue.channels;
      if (in_plane) return affine(*scale, *shift);
      return each([](Vector v, Vector s, Vector t) HWY_ATTR { return hn::MulAdd(v, s, t); }, scale,
                  shift);
    }
    case Kind::kAdd:
      return each(add, step.operand + at);
    case Kind::kMultiply:
      return each(multiply, step.operand + at);
    case Kind::kAffine:
      return affine(a, b);
    case Kind::kClamp:
      return each([=](Vector v) HWY_ATTR { return clamp(v, a, b); });
    case Kind::kLeakyRelu:
      return each([=](Vector v) HWY_ATTR { return hn::IfThenElse(v > all(0), v, v * all(a)); });
    case Kind::kGelu:
      return each([](Vector v) HWY_ATTR { return gelu(v); });
    case Kind::kGeluTanh:
      return each([](Vector v) HWY_ATTR {
        constexpr float kTwiceBeta = 1.5957691216F;
        return times_sigmoid(v,
                             v * hn::MulAdd(v * v, all(0.044715F * kTwiceBeta), all(kTwiceBeta)));
      });
    case Kind::kSilu:
      return each([](Vector v) HWY_ATTR { return times_sigmoid(v, v); });
    case Kind::kSigmoid:
      return each([](Vector v) HWY_ATTR { return keep_nan(v, times_sigmoid(all(1), v)); });
    case Kind::kTanh:
      return each([](Vector v) HWY_ATTR { return keep_nan(v, hn::Tanh(kFloats, v)); });
    case Kind::kHardswish:
      return each([](Vector v) HWY_ATTR { return v * clamp(v + all(3), 0, 6) / all(6); });
  }
}

/// Applies all steps to `count` elements from `x`, and writes them to `y + at`, where `y` is the
/// whole result. The first belongs to `channel`, and they must lie together as `run_step` requires.
inline void finish(const Epilogue& epilogue, int64_t at, int64_t channel, const float* x,
                   int64_t count, float* y) {
  if (epilogue.steps.empty() && x != y + at) std::copy_n(x, count, y + at);
  for (const Step& step : epilogue.steps) {
    run_step(step, epilogue, at, channel, x, count, y + at);
    x = y + at;
  }
}

/// Prefetches element `at` of the result `y`, and the matching element of each step's operand.
HWY_INLINE void prefetch_result(const Epilogue& epilogue, int64_t at, const float* y) {
  hwy::Prefetch(y + at);
  for (const Step& step : epilogue.steps) {
    if (step.is_positional()) hwy::Prefetch(step.operand + at);
  }
}

/// Implements `apply`. Each task runs all steps on a piece that fits in the L1 cache.
inline void apply_all(const Epilogue& epilogue, const float* x, int64_t count, float* y) {
  constexpr int64_t kPiece = 4096;
  const int64_t line = epilogue.plane > 1 ? epilogue.plane : epilogue.channels;
  run_tasks(ceil_div(count, kPiece), threads_for(count), [&](int64_t piece) {
    const int64_t end = std::min(count, (piece + 1) * kPiece);
    for (int64_t at = piece * kPiece; at < end;) {
      const int64_t length = std::min(end - at, line - at % line);
      finish(epilogue, at, at / epilogue.plane % epilogue.channels, x + at, length, y);
      at += length;
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
