// Loads, stores and functions of vectors. kernels.cpp includes this file, like each -inl.h file
// here, once for each instruction set. Pass no vector by value to or from the standard library: it
// is compiled without that set, and so has another calling convention wherever it is not inlined.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr hn::RebindToSigned<Floats> kIntegers;
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));
/// The number of floats in a cache line.
inline constexpr int64_t kLine = 16;
/// Whether there are 32 vector registers, and not 16.
inline constexpr bool kHasManyRegisters = HWY_ARCH_ARM_A64 != 0 || kLanes == 16;

HWY_INLINE Vector all(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, kFloats, to); }
/// Some neighbouring lanes of a vector, which can be loaded or stored without touching the others'
/// memory.
class Lanes {
 public:
  Lanes() = default;
  HWY_INLINE Lanes(int64_t begin, int64_t end)
      : begin_(std::clamp<int64_t>(begin, 0, kLanes)),
        end_(std::clamp<int64_t>(end, 0, kLanes)),
        mask_(hn::AndNot(hn::FirstN(kFloats, begin_), hn::FirstN(kFloats, end_))) {}

  /// The other lanes are those of `rest`.
  HWY_INLINE Vector load(const float* from, Vector rest) const {
    // AVX-512 and AVX2 have instructions for that. For AVX2, Highway's MaskedLoadOr reads all
    // lanes.
    if constexpr (kLanes == 16) return hn::MaskedLoadOr(rest, mask_, kFloats, from);
    if constexpr (kLanes == 8)
      return hn::IfThenElse(mask_, hn::MaskedLoad(mask_, kFloats, from), rest);
    HWY_ALIGN float lanes[kLanes];
    hn::Store(rest, kFloats, lanes);
    for (int64_t i = begin_; i < end_; ++i) lanes[i] = from[i];
    return hn::Load(kFloats, lanes);
  }
  HWY_INLINE void store(Vector value, float* to) const {
    if constexpr (kLanes >= 8) return hn::BlendedStore(value, mask_, kFloats, to);
    HWY_ALIGN float lanes[kLanes];
    hn::Store(value, kFloats, lanes);
    for (int64_t i = begin_; i < end_; ++i) to[i] = lanes[i];
  }

 private:
  int64_t begin_ = 0, end_ = 0;
  hn::Mask<Floats> mask_{};
};

/// Loads the first `count` lanes, or all if there are fewer. The others are zero.
HWY_INLINE Vector load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : Lanes(0, count).load(from, all(0));
}
HWY_INLINE void store(Vector value, float* to, int64_t count) {
  count >= kLanes ? store(value, to) : hn::StoreN(value, kFloats, to, count);
}
/// Asks for a line to be brought into the L2 cache. The address need not be valid.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

/// Returns 2^n for a `biased` exponent, whose low bits hold n + 127.
HWY_INLINE Vector power_of_two(Vector biased) {
  return hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kIntegers, biased)));
}
/// Computes e^x * 2^kShift for a result that is a normal number or overflows, with a relative error
/// of about 2e-7.
template <int kShift = 0>
HWY_INLINE Vector exponential(Vector x) {
  // Adding this rounds to an integer, which the low bits then hold with the exponent's bias.
  constexpr float kRounder = 12582912.0F + 127 + kShift;
  const Vector biased = hn::MulAdd(x, all(1.44269504F), all(kRounder));
  const Vector n = biased - all(kRounder);
  const Vector r = hn::NegMulAdd(n, all(1.42860677e-6F), hn::NegMulAdd(n, all(0.693145752F), x));
  Vector sum = hn::MulAdd(r, all(1.0F / 720), all(1.0F / 120));
  HWY_UNROLL(5)
  for (const float term : {1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    sum = hn::MulAdd(r, sum, all(term));
  return sum * power_of_two(biased);
}

/// Limits x to [low, high], and keeps NaN.
HWY_INLINE Vector clamp(Vector x, Vector low, Vector high) {
#if HWY_ARCH_X86
  // These instructions return their second operand if either is NaN.
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(x < low, low, hn::IfThenElse(x > high, high, x));
#endif
}
/// Computes x * sigmoid(of). The exponential stays above e^-60, since denormal numbers are slow.
HWY_INLINE Vector times_sigmoid(Vector x, Vector of) {
  return x / (all(1) + exponential(clamp(hn::Neg(of), all(-60), all(88.8F))));
}
HWY_INLINE Vector sigmoid(Vector x) { return times_sigmoid(all(1), x); }
HWY_INLINE Vector hyperbolic_tangent(Vector x) {
  // Near zero the quotient would lose digits, so the Taylor series serves there.
  const Vector square = x * x;
  Vector series = hn::MulAdd(square, all(62.0F / 2835), all(-17.0F / 315));
  series = hn::MulAdd(square, hn::MulAdd(square, series, all(2.0F / 15)), all(-1.0F / 3));
  const Vector twice = clamp(hn::Abs(x + x), all(0), all(30));
  const Vector far = hn::CopySignToAbs(all(1) - all(2) / (exponential(twice) + all(1)), x);
  return hn::IfThenElse(square < all(0.09F), hn::MulAdd(x * square, series, x), far);
}

/// Returns the tail of the normal distribution beyond a `z` from 0 to 6. Its binary logarithm is
/// nearly a parabola, so a short polynomial fits it. Both polynomials here minimize GELU's largest
/// error.
HWY_INLINE Vector normal_tail(Vector z) {
  constexpr float kRounder = 12582912.0F + 127;
  Vector exponent = hn::MulAdd(z, all(2.97907994e-5F), all(-7.31653334e-4F));
  HWY_UNROLL(5)
  for (const float term : {7.93145766e-3F, -0.053146903F, -0.458987543F, -1.15112908F, -1.0F})
    exponent = hn::MulAdd(z, exponent, all(term));
  const Vector biased = exponent + all(kRounder);
  const Vector r = exponent - (biased - all(kRounder));
  Vector power = hn::MulAdd(r, all(1.32647263e-3F), all(9.67151334e-3F));
  HWY_UNROLL(4)
  for (const float term : {0.0555073375F, 0.240222421F, 0.693146978F, 1.0F})
    power = hn::MulAdd(r, power, all(term));
  return power * power_of_two(biased);
}

/// Is within 3e-7 of GELU. The tail is 1e-9 at the limit of z, so the result is then as good as x
/// or zero.
HWY_INLINE Vector gelu(Vector x) {
  const Vector z = hn::Min(hn::Abs(x), all(6));
  return hn::NegMulAdd(z, normal_tail(z), hn::IfThenElse(x < all(0), x * all(0), x));
}

/// GELU's approximation by tanh is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

/// Adds neighbouring lanes, those of `a` into the lower half and those of `b` into the upper.
HWY_INLINE Vector fold(Vector a, Vector b) {
  return hn::ConcatEven(kFloats, b, a) + hn::ConcatOdd(kFloats, b, a);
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

HWY_INLINE void copy_floats(const float* x, int64_t count, float* y) {
  map(x, count, y, [](Vector v) HWY_ATTR { return v; });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
