// Rules for the arithmetic and the logic that compute each element by itself.

#include <numbers>

#include "blockgraph/lazy/onnx/pointwise.h"

namespace blockgraph::detail::lowering {
namespace {

Term truth(Call& c, std::string_view name) { return c.term(name, at::kBool); }
int64_t bits_of(at::ScalarType dtype) { return 8 * static_cast<int64_t>(c10::elementSize(dtype)); }

Division divide_operands(Call& c, bool floors) {
  return divide_with_remainder(get(c), get(c, "other"), floors);
}

Term whole_quotient(Call& c, bool floors) {
  const Term quotient = get(c) / get_factor(c, "other");
  // libtorch rounds the quotient to the dtype before it truncates it.
  if (!floors && is_real(quotient)) return truncated(wide(cast(quotient, c.stored_dtype())));
  return divide_with_remainder(get(c), get_factor(c, "other"), floors).quotient;
}

Results divide(Call& c) {
  if (c.has("rounding_mode")) return whole_quotient(c, c.text("rounding_mode") == "floor");
  return get(c) / get_factor(c, "other");
}

Results clamp(Call& c) {
  const bool is_tanh = c.name() == "hardtanh";
  Term x = get(c);
  const Term low = get(c, is_tanh ? "min_val" : "min");
  const Term high = get(c, is_tanh ? "max_val" : "max");
  const auto is_plain = [](const Argument& argument) {
    return !argument.constant.isDouble() || !std::isnan(argument.constant.toDouble());
  };
  if (is_real(x) && !c.is_tensor("min") && !c.is_tensor("max") &&
      std::ranges::all_of(c.node().arguments, is_plain)) {
    // A bound that is left out would be the largest finite number.
    return op("Clip", {x, low ? low : c.builder().constant(-kInfinity, x.dtype),
                       high ? high : c.builder().constant(kInfinity, x.dtype)});
  }
  if (low) x = maximum(x, low);
  return high ? minimum(x, high) : x;
}

Results compare(Call& c) {
  const Term a = get(c);
  const Term b = get(c, "other");
  const std::string& name = c.name();
  if (name == "eq" || name == "ne") return name == "eq" ? equal(a, b) : ~equal(a, b);
  if (name == "lt" || name == "gt") return name == "lt" ? less(a, b) : less(b, a);
  if (a.dtype == at::kBool) return name == "le" ? ~less(b, a) : ~less(a, b);
  // OpenVINO's GreaterOrEqual is true for NaN.
  return op_as(at::kBool, "LessOrEqual", {name == "le" ? a : b, name == "le" ? b : a});
}

Results bitwise(Call& c) {
  const Term x = get(c);
  const std::string name = capitalized(c.name().substr(c.name().find('_') + 1));
  if (x.dtype != at::kBool && name == "Not") return -1 - x;
  return op(x.dtype == at::kBool ? name : "Bitwise" + name, {x, get(c, "other")});
}

/// ONNX shifts only unsigned integers, so this multiplies or divides by a power of two. In
/// libtorch, a shift by a negative number or by the whole width moves all bits out.
Results shift(Call& c) {
  const at::ScalarType dtype = c.dtype() == at::kLong ? at::kLong : at::kInt;
  const Term x = cast(get(c), dtype);
  const Term amount = cast(get(c, "other"), dtype);
  const bool goes_left = c.name() == "bitwise_left_shift" || c.name() == "__lshift__";
  const int64_t limit = bits_of(c.dtype()) - (goes_left || c.dtype() == at::kByte ? 0 : 1);
  const Term is_within = ~less(amount, 0) & less(amount, limit);
  const Term powers = c.builder().weight(at::ones({}, dtype).__lshift__(at::arange(limit, dtype)));
  const Term power = gather(powers, 0, where(is_within, amount, 0));
  if (goes_left) return where(is_within, x * power, 0);
  return where(is_within, divide_with_remainder(x, power, /*floors=*/true).quotient,
               -cast(less(x, 0), dtype));
}

Term whole_power(const Term& x, int64_t exponent) {
  if (exponent == 1) return x;
  const Term even = whole_power(x * x, exponent / 2);
  return exponent % 2 == 0 ? even : even * x;
}

/// Engines compute Pow in floating point, which large integers do not survive.
Term integer_power(const Term& base, const Term& exponent) {
  const Term is_negative = less(exponent, 0);
  const Term is_odd = ~equal(op("Mod", {exponent, 2}), 0);
  Term result = where(is_odd, base, 1);
  const Term inverse = where(equal(base, 1) | equal(base, -1), result, 0);
  Term square = base;
  Term rest = where(is_negative, 0, exponent);
  for (int64_t bit = 1; bit < bits_of(base.dtype); ++bit) {
    square = square * square;
    rest = rest / 2;
    result = where(equal(op("Mod", {rest, 2}), 0), result, result * square);
  }
  return base.dtype == at::kByte ? result : where(is_negative, inverse, result);
}

Results power(Call& c) {
  const Term x = get(c);
  if (c.is("exponent", 0)) return filled(c.builder(), 1, x.dtype, c.result_sizes());
  for (int64_t exponent = 1; exponent <= (is_real(x) ? 3 : 8); ++exponent) {
    if (c.is("exponent", static_cast<double>(exponent))) return whole_power(x, exponent);
  }
  if (!is_real(x)) return integer_power(x, get(c, "exponent"));
  if (c.stored_dtype() !=
      at::kHalf) {  // libtorch's roots give NaN for -inf, and its powers do not.
    if (c.is("exponent", 0.5)) return op("Sqrt", {x});
    if (c.is("exponent", -0.5)) return 1 / op("Sqrt", {x});
  }
  if (c.is("exponent", -1)) return 1 / x;
  if (c.is("exponent", -2)) return 1 / (x * x);
  return op("Pow", {x, get(c, "exponent")});
}

Results round_to_digits(Call& c) {
  const Term x = get(c);
  const int64_t digits = c.has("decimals") ? c.integer("decimals") : 0;
  if (!is_real(x)) return x;
  if (digits == 0) return op(capitalized(c.name()), {x});
  const double scale = std::pow(10.0, std::abs(digits));
  return digits > 0 ? op("Round", {x * scale}) / scale : op("Round", {x / scale}) * scale;
}

Results replace_special_values(Call& c) {
  const Term x = get(c);
  c.ignore_rest();
  if (!is_real(x)) return x;
  double largest = 0;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, c.stored_dtype(), "nan_to_num",
                                  [&] { largest = std::numeric_limits<scalar_t>::max(); });
  const auto given_or = [&](std::string_view name, double usual) {
    return c.has(name) ? get(c, name) : c.builder().constant(usual, x.dtype);
  };
  const Term end = where(less(x, 0), given_or("neginf", -largest), given_or("posinf", largest));
  return where(is_nan(x), given_or("nan", 0), where(is_infinite(x), end, x));
}

Results logit(Call& c) {
  Term x = get(c);
  if (c.has("eps") && c.real("eps") >= 0) {
    const Term low = get(c, "eps");
    x = where(less(x, low), low, where(less(1 - low, x), 1 - low, x));
  }
  return op("Log", {x / (1 - x)});
}

Results angle(Call& c) {
  const Term x = get(c);
  if (!is_complex(x)) return where(is_nan(x), x, cast(less(x, 0), x.dtype) * std::numbers::pi);
  const auto [real, imaginary] = c.builder().parts(x);
  return arc_tangent(imaginary, real);
}

Results exponential(Call& c) {
  const Term x = get(c);
  if (!is_complex(x)) return op("Exp", {x});
  const auto [real, imaginary] = c.builder().parts(x);
  const Term size = op("Exp", {real});
  return c.builder().complex(size * op("Cos", {imaginary}),
                             where(equal(imaginary, 0), 0, size * op("Sin", {imaginary})));
}

/// Engines have these for float alone, which would overflow long before a double.
Results hyperbolic(Call& c) {
  const Term x = get(c);
  if (x.dtype != at::kDouble) return op(capitalized(c.name()), {x});
  const Term root = op("Exp", {absolute(x) / 2});
  const Term cosine = root * (root / 2) + 0.5 / (root * root);
  return c.name() == "cosh" ? cosine : cosine * op("Tanh", {x});
}

Results interpolate_linearly(Call& c) {
  const Term weight = get_factor(c, "weight");
  const Term gap = get(c, "end") - get(c);
  return where(less(absolute(weight), 0.5), get(c) + weight * gap,
               get(c, "end") - gap * (1 - weight));
}

Results times_logarithm(Call& c) {
  const Term y = get(c, "other");
  const Term logarithm = c.name() == "xlogy" ? op("Log", {y}) : log_one_plus(y);
  return where(equal(get(c), 0) & ~is_nan(y), 0, get(c) * logarithm);
}

Rules function_rules() {
  return {
      {"acos acosh asin asinh atan atanh cos log sin sqrt tan",
       [](Call& c) { return op(capitalized(c.name()), {get(c)}); }},
      {"cosh sinh", hyperbolic},
      {"erf", [](Call& c) { return error_function(get(c)); }},
      {"ceil floor round", round_to_digits},
      {"sign sgn",
       [](Call& c) {
         const Term x = get(c);
         return x.dtype == at::kBool ? x : cast(less(0, x), x.dtype) - cast(less(x, 0), x.dtype);
       }},
      {"trunc", [](Call& c) { return truncated(get(c)); }},
      {"frac", [](Call& c) { return get(c) - truncated(get(c)); }},
      {"rsqrt", [](Call& c) { return 1 / op("Sqrt", {get(c)}); }},
      {"exp2", [](Call& c) { return op("Pow", {2, get(c)}); }},
      {"expm1", [](Call& c) { return exp_minus_one(get(c)); }},
      {"erfc", [](Call& c) { return complementary_error(get(c)); }},
      {"log1p", [](Call& c) { return log_one_plus(get(c)); }},
      {"log2", [](Call& c) { return op("Log", {get(c)}) / std::numbers::ln2; }},
      {"log10", [](Call& c) { return op("Log", {get(c)}) / std::numbers::ln10; }},
      {"logit", logit},
      {"sinc",
       [](Call& c) {
         const Term x = get(c) * std::numbers::pi;
         return where(equal(x, 0), 1, op("Sin", {x}) / x);
       }},
      {"nan_to_num", replace_special_values},
      {"floor_divide", [](Call& c) { return whole_quotient(c, /*floors=*/true); }},
      {"remainder", [](Call& c) { return divide_operands(c, /*floors=*/true).remainder; }},
      {"fmod", [](Call& c) { return divide_operands(c, /*floors=*/false).remainder; }},
      {"maximum", [](Call& c) { return maximum(get(c), get(c, "other")); }},
      {"minimum", [](Call& c) { return minimum(get(c), get(c, "other")); }},
      {"fmax fmin",
       [](Call& c) {
         const Term a = get(c);
         const Term b = get(c, "other");
         return where(is_nan(b) | (c.name() == "fmax" ? less(b, a) : less(a, b)), a, b);
       }},
      {"atan2", [](Call& c) { return arc_tangent(get(c), get(c, "other")); }},
      {"hypot", [](Call& c) { return hypotenuse(get(c), get(c, "other")); }},
      {"xlogy special_xlog1py", times_logarithm},
      {"logaddexp", [](Call& c) { return log_add_exp(get(c), get(c, "other")); }},
      {"heaviside",
       [](Call& c) {
         return where(equal(get(c), 0), get(c, "values"), cast(less(0, get(c)), get(c).dtype));
       }},
      {"copysign",
       [](Call& c) {
         return where(sign_bit(get(c, "other")), -absolute(get(c)), absolute(get(c)));
       }},
      {"lerp", interpolate_linearly},
      {"clamp clamp_min clamp_max hardtanh", clamp},
      {"isinf", [](Call& c) { return is_infinite(get(c)); }},
      {"isposinf", [](Call& c) { return is_infinite(get(c)) & less(0, get(c)); }},
      {"isneginf", [](Call& c) { return is_infinite(get(c)) & less(get(c), 0); }},
      {"signbit", [](Call& c) { return sign_bit(get(c)); }},
      {"bitwise_not bitwise_and bitwise_or bitwise_xor", bitwise},
      {"bitwise_left_shift __lshift__ bitwise_right_shift __rshift__", shift},
  };
}

Rules arithmetic_rules() {
  return {
      {"abs", [](Call& c) { return absolute(get(c)); }},
      {"angle", angle},
      {"exp", exponential},
      {"neg", [](Call& c) { return -get(c); }},
      {"reciprocal", [](Call& c) { return 1 / get(c); }},
      {"add", [](Call& c) { return get(c) + scaled(c, get(c, "other"), "alpha"); }},
      {"sub", [](Call& c) { return get(c) - scaled(c, get(c, "other"), "alpha"); }},
      {"rsub", [](Call& c) { return get(c, "other") - scaled(c, get(c), "alpha"); }},
      {"mul", [](Call& c) { return get(c) * get_factor(c, "other"); }},
      {"div", divide},
      {"pow", power},
      {"addcmul",
       [](Call& c) { return get(c) + scaled(c, get(c, "tensor1"), "value") * get(c, "tensor2"); }},
      {"addcdiv",
       [](Call& c) { return get(c) + scaled(c, get(c, "tensor1"), "value") / get(c, "tensor2"); }},
      {"eq ne lt le gt ge", compare},
      {"isnan", [](Call& c) { return is_nan(get(c)); }},
      {"logical_not", [](Call& c) { return ~truth(c, "self"); }},
      {"logical_and logical_or logical_xor",
       [](Call& c) {
         return op(capitalized(c.name().substr(c.name().find('_') + 1)),
                   {truth(c, "self"), truth(c, "other")});
       }},
      {"where",
       [](Call& c) {
         return where(truth(c, "condition"), c.term("self", c.dtype()), c.term("other", c.dtype()));
       }},
      {"masked_fill",
       [](Call& c) { return where(truth(c, "mask"), c.term("value", c.dtype()), c.self()); }},
  };
}

}  // namespace

Rules pointwise_rules() {
  return keeping_dtype(joined({function_rules(), also_complex(arithmetic_rules())}));
}

}  // namespace blockgraph::detail::lowering
