#include "blockgraph/lazy/onnx/numerics.h"

#include <cmath>
#include <numbers>

namespace blockgraph::detail::lowering {
namespace {

constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

/// The coefficients begin with the constant one, and there are at least two.
Term polynomial(const Term& x, std::span<const double> coefficients) {
  Term sum = x * coefficients.back();
  for (size_t i = coefficients.size() - 2; i > 0; --i) sum = (sum + coefficients[i]) * x;
  return sum + coefficients[0];
}

/// libtorch sums in a tree, and engines one element after the other. Past this many, the rounding
/// errors of floats would show.
bool is_long(const Term& x, const Span& span) {
  constexpr double kMostInFloat = 4096;
  return x.dtype == at::kFloat && x.builder->range_of(span.count).second > kMostInFloat;
}

Term long_sum(const Term& x, const Span& span) {
  return reduce("ReduceSum", cast(x, at::kDouble), span.axes, span.keeps_axes);
}

Term signs_differ(const Term& a, const Term& b) { return op("Xor", {less(a, 0), less(b, 0)}); }

// Engines round their Div of integers in different directions, and the remainder shows which. The
// lowest integer divided by -1 would stop the process.
Division divide_integers(const Term& a, const Term& b, bool floors) {
  if (a.dtype == at::kByte) return {a / b, a - a / b * b};
  const Term negates = equal(b, -1);
  const Term divisor = where(negates, 1, b);
  // OpenVINO divides in float, so what its first quotient leaves is divided once more.
  const Term first = a / divisor;
  const Term rough = where(negates, -a, first + (a - first * divisor) / divisor);
  const Term rest = a - rough * b;
  const Term is_off = ~equal(rest, 0) & signs_differ(rest, floors ? b : a);
  if (floors) return {where(is_off, rough - 1, rough), where(is_off, rest + b, rest)};
  return {where(is_off, rough + 1, rough), where(is_off, rest - b, rest)};
}

}  // namespace

Term absolute(const Term& x) {
  if (!is_complex(x)) return op("Abs", {x});
  const auto [real, imaginary] = x.builder->parts(x);
  return hypotenuse(real, imaginary);
}

Term is_nan(const Term& x) {
  return is_real(x) ? op_as(at::kBool, "IsNaN", {wide(x)}) : ~equal(x, x);
}

Term is_infinite(const Term& x) {
  return is_real(x) ? op_as(at::kBool, "IsInf", {wide(x)}) : ~equal(x, x);
}

Term sign_bit(const Term& x) { return is_real(x) ? less(x, 0) | less(1 / x, 0) : less(x, 0); }

Term truncated(const Term& x) {
  return is_real(x) ? where(less(x, 0), op("Ceil", {x}), op("Floor", {x})) : x;
}

// Near 0 these two use their series, with as many terms as the dtype can show.
Term exp_minus_one(const Term& x) {
  std::vector<double> coefficients{1};
  while (coefficients.size() < (x.dtype == at::kDouble ? 11 : 5))
    coefficients.push_back(coefficients.back() / static_cast<double>(coefficients.size() + 1));
  return where(less(absolute(x), 0.125), x * polynomial(x, coefficients), op("Exp", {x}) - 1);
}

Term log_one_plus(const Term& x) {
  std::vector<double> coefficients;
  while (coefficients.size() < (x.dtype == at::kDouble ? 7 : 3))
    coefficients.push_back(2.0 / static_cast<double>(2 * coefficients.size() + 1));
  const Term inverse = 1 / (x + 2);
  const Term ratio = x * inverse;
  return where(less(absolute(x), 0.125), x * (inverse * polynomial(ratio * ratio, coefficients)),
               op("Log", {x + 1}));
}

Term soft_plus(const Term& x) {
  return where(less(x, 0), 0, x) + log_one_plus(op("Exp", {-absolute(x)}));
}

// ONNX Runtime's Sigmoid is right only to 1e-7 absolutely, and so gives 0 from -18 on.
Term logistic(const Term& x) { return 1 / (1 + op("Exp", {-x})); }

Term log_add_exp(const Term& a, const Term& b) {
  const Term gap = where(equal(a, b), 0, a - b);
  return where(less(a, b), b, a) + log_one_plus(op("Exp", {-absolute(gap)}));
}

// OpenVINO's Erf is right only to 1e-7 absolutely, and ONNX Runtime's is 1 for NaN.
Term error_function(const Term& x) {
  std::vector<double> coefficients;
  for (double term = 2 * std::numbers::inv_sqrtpi; coefficients.size() < 7;
       term /= -static_cast<double>(coefficients.size()))
    coefficients.push_back(term / static_cast<double>(2 * coefficients.size() + 1));
  return where(less(0.5, absolute(x)), op("Erf", {x}), x * polynomial(x * x, coefficients));
}

Term complementary_error(const Term& x) {
  // This is a least-squares fit of erfc(z) * exp(z * z) * (2 + z) as a polynomial of
  // (2 - z) / (2 + z), for z from 0 to 28. Its relative error is below 1e-8.
  constexpr std::array kFit{1.021582709,      0.6871606211,     0.279471719,    0.03644363841,
                            -0.02150549111,   -0.00648830343,   0.003065254455, 0.0008636698038,
                            -0.0006075237384, -7.445893141e-05, 8.818053615e-05};
  const Term z = absolute(x);
  const Term inverse = 1 / (z + 2);
  const Term tail = op("Exp", {-(z * z)}) * (inverse * polynomial(4 * inverse - 1, kFit));
  return where(less(x, 0), 2 - tail, tail);
}

Term hypotenuse(const Term& a, const Term& b) {
  const Term is_steep = less(absolute(a), absolute(b));
  const Term larger = absolute(where(is_steep, b, a));
  const Term ratio = where(is_steep, a, b) / where(equal(larger, 0), 1, larger);
  return where(is_infinite(a) | is_infinite(b), kInfinity,
               larger * op("Sqrt", {1 + ratio * ratio}));
}

Term arc_tangent(const Term& y, const Term& x) {
  const Term are_zeros = equal(y, 0) & equal(x, 0);
  const Term slope = where(is_infinite(y) & is_infinite(x), 1, absolute(y / x));
  const Term acute = op("Atan", {where(are_zeros, 0, slope)});
  const Term angle = where(sign_bit(x), std::numbers::pi - acute, acute);
  return where(sign_bit(y), -angle, angle);
}

Division divide_with_remainder(const Term& a, const Term& b, bool floors) {
  if (!is_real(a)) return divide_integers(a, b, floors);
  const Term rest = op("Mod", {a, b}, {{"fmod", 1}});
  if (!floors) return {truncated(a / b), rest};
  const Term is_off = ~equal(rest, 0) & signs_differ(rest, b);
  const Term whole = (a - rest) / b;
  return {where(equal(b, 0), a / b, op("Round", {where(is_off, whole - 1, whole)})),
          where(is_off, rest + b, rest)};
}

Term sum_over(const Term& x, const Span& span) {
  if (is_long(x, span)) return cast(long_sum(x, span), x.dtype);
  return reduce("ReduceSum", x, span.axes, span.keeps_axes);
}

Term mean_over(const Term& x, const Span& span) {
  if (is_long(x, span)) return cast(long_sum(x, span) / span.count, x.dtype);
  // ONNX leaves the mean of nothing open, where libtorch gives NaN.
  if (x.builder->may_be_zero(span.count)) return sum_over(x, span) / span.count;
  return reduce("ReduceMean", x, span.axes, span.keeps_axes);
}

Term any_over(const Term& mask, const Span& span) {
  return less(0, reduce("ReduceSum", cast(mask, at::kInt), span.axes, span.keeps_axes));
}

Term extreme_over(const Term& x, const Span& span, bool largest) {
  // ReduceMax is of no use: it passes over NaN, ONNX Runtime 1.24 compares only the lower halves of
  // int64, and OpenVINO rounds integers and begins at the lowest finite number.
  Term found = x;
  for (const int64_t axis : span.axes)
    found = op("GatherElements", {found, extreme_position(found, axis, largest, true)},
               {{"axis", axis}});
  return span.keeps_axes ? found : squeeze(found, span.axes);
}

Term log_softmax(const Term& x, int64_t axis) {
  if (x.dtype != at::kDouble) return op("LogSoftmax", {x}, {{"axis", axis}});
  // In double, ONNX Runtime's own passes over NaN.
  const Term shifted = x - reduce("ReduceMax", x, {axis}, true);
  return shifted - op("Log", {reduce("ReduceSum", op("Exp", {shifted}), {axis}, true)});
}

Term norm_over(const Term& x, double order, const Span& span) {
  const Term size = absolute(x);
  if (order == 0) return sum_over(cast(~equal(x, 0), size.dtype), span);
  if (order == 1 || span.axes.empty()) return sum_over(size, span);
  if (order == 2) return op("Sqrt", {sum_over(is_real(x) ? x * x : size * size, span)});
  if (std::isinf(order)) return extreme_over(size, span, order > 0);
  return op("Pow", {sum_over(op("Pow", {size, order}), span), 1 / order});
}

Term extreme_position(const Term& x, int64_t axis, bool largest, bool keeps_axis) {
  const auto find = [&](std::string_view type, const Term& term) {
    return op_as(at::kLong, type, {term}, {{"axis", axis}, {"keepdims", int64_t{keeps_axis}}});
  };
  const Term position = find(largest ? "ArgMax" : "ArgMin", x);
  if (!is_real(x)) return position;
  return where(any_over(is_nan(x), {{axis}, 0, keeps_axis}),
               find("ArgMax", cast(is_nan(x), at::kInt)), position);
}

}  // namespace blockgraph::detail::lowering
