// Rules for the ops that compute each element by itself.

#include <numbers>

#include "blockgraph/lazy/onnx/rules.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns the dtype in which an op computes: that to which libtorch promotes its operands, unless
/// the result's is wider. Half precision gives way to float for a number that it cannot hold.
at::ScalarType working_dtype(const Call& c) {
  const at::ScalarType dtype = at::promote_types(
      c.promoted({"self", "other", "exponent", "end", "tensor1", "tensor2"}), c.dtype());
  const auto exceeds_half = [](const Argument& argument) {
    if (!argument.constant.isDouble() && !argument.constant.isInt()) return false;
    const double size = std::abs(argument.constant.toScalar().toDouble());
    return size != 0 && (size < std::numeric_limits<at::Half>::min() ||
                         size > std::numeric_limits<at::Half>::max());
  };
  return dtype == at::kHalf && std::ranges::any_of(c.node().arguments, exceeds_half) ? at::kFloat
                                                                                     : dtype;
}

Term get(Call& c, std::string_view name = "self") { return c.term(name, working_dtype(c)); }
Term truth(Call& c, std::string_view name) { return c.term(name, at::kBool); }
bool is_real(const Term& x) { return at::isFloatingType(x.dtype); }

/// Returns "Tanh" for "tanh".
std::string capitalized(std::string name) {
  name[0] = static_cast<char>(name[0] - 'a' + 'A');
  return name;
}

Term scaled(Call& c, const Term& x, std::string_view factor) {
  return !c.has(factor) || c.is(factor, 1) ? x : x * c.term(factor, x.dtype);
}

Term is_nan(const Term& x) { return is_real(x) ? op_as(at::kBool, "IsNaN", {x}) : ~equal(x, x); }
Term absolute(const Term& x) { return op("Abs", {x}); }
Term truncated(const Term& x) {
  return is_real(x) ? where(less(x, 0), op("Ceil", {x}), op("Floor", {x})) : x;
}
/// The reciprocal tells -0.0 from 0.0.
Term sign_bit(const Term& x) { return is_real(x) ? less(x, 0) | less(1 / x, 0) : less(x, 0); }
/// Is log(1 + exp(x)), without an overflow.
Term soft_plus(const Term& x) { return op("Softplus", {x}); }

/// Returns the remainder that has the sign of `b`.
Term floored_remainder(const Term& a, const Term& b) {
  if (!is_real(a)) return op("Mod", {a, b});
  const Term rest = op("Mod", {a, b}, {{"fmod", 1}});
  return where(~equal(rest, 0) & op("Xor", {less(rest, 0), less(b, 0)}), rest + b, rest);
}

Term floored_quotient(const Term& a, const Term& b) {
  const Term quotient = (a - floored_remainder(a, b)) / b;
  return is_real(a) ? where(equal(b, 0), a / b, op("Round", {quotient})) : quotient;
}

Results divide(Call& c) {
  const Term a = get(c);
  const Term b = get(c, "other");
  if (!c.has("rounding_mode")) return a / b;
  return c.text("rounding_mode") == "floor" ? floored_quotient(a, b) : truncated_quotient(a, b);
}

Results clamp(Call& c) {
  const bool is_tanh = c.name() == "hardtanh";
  Term x = get(c);
  const Term low = get(c, is_tanh ? "min_val" : "min");
  const Term high = get(c, is_tanh ? "max_val" : "max");
  if (is_real(x) && !c.is_tensor("min") && !c.is_tensor("max")) return op("Clip", {x, low, high});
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
  return op_as(at::kBool, name == "le" ? "LessOrEqual" : "GreaterOrEqual", {a, b});
}

Results bitwise(Call& c) {
  const Term x = get(c);
  const std::string name = capitalized(c.name().substr(c.name().find('_') + 1));
  const std::string type = x.dtype == at::kBool ? name : "Bitwise" + name;
  return op(type, {x, get(c, "other")});
}

/// ONNX shifts only unsigned integers.
Term power_of_two(Call& c) {
  return cast(op("Pow", {2, c.term("other", at::kDouble)}), working_dtype(c));
}

Results arc_tangent(Call& c) {
  const Term y = get(c);
  const Term x = get(c, "other");
  const Term angle = op("Atan", {where(equal(y, 0) & equal(x, 0), 0, y / x)});
  return where(sign_bit(x), where(sign_bit(y), angle - std::numbers::pi, angle + std::numbers::pi),
               angle);
}

Results replace_special_values(Call& c) {
  const Term x = get(c);
  c.ignore_rest();
  if (!is_real(x)) return x;
  double largest = 0;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, c.dtype(), "nan_to_num",
                                  [&] { largest = std::numeric_limits<scalar_t>::max(); });
  const auto given_or = [&](std::string_view name, double usual) {
    return c.has(name) ? get(c, name) : c.builder().constant(usual, x.dtype);
  };
  const Term below = where(equal(x, -kInfinity), given_or("neginf", -largest), x);
  const Term finite = where(equal(x, kInfinity), given_or("posinf", largest), below);
  return where(is_nan(x), given_or("nan", 0), finite);
}

Results exponential_unit(Call& c) {
  const Term x = get(c);
  const OnnxAttributes alpha{{"alpha", c.real("alpha")}};
  if (c.is("input_scale", 1)) return scaled(c, op("Elu", {x}, alpha), "scale");
  const Term below = op("Elu", {x * get(c, "input_scale")}, alpha);
  return scaled(c, where(less(0, x), x, below), "scale");
}

std::vector<Rule> arithmetic_rules() {
  return {
      {"abs acos acosh asin asinh atan atanh cos cosh erf exp log reciprocal sign sin sinh sqrt "
       "tan",
       [](Call& c) { return op(capitalized(c.name()), {get(c)}); }},
      {"ceil floor round",
       [](Call& c) {
         const Term x = get(c);
         if (!is_real(x) || !c.has("decimals"))
           return is_real(x) ? op(capitalized(c.name()), {x}) : x;
         const double scale = std::pow(10.0, c.integer("decimals"));
         return op("Round", {x * scale}) / scale;
       }},
      {"neg", [](Call& c) { return -get(c); }},
      {"sgn", [](Call& c) { return op("Sign", {get(c)}); }},
      {"trunc", [](Call& c) { return truncated(get(c)); }},
      {"frac", [](Call& c) { return get(c) - truncated(get(c)); }},
      {"rsqrt", [](Call& c) { return op("Reciprocal", {op("Sqrt", {get(c)})}); }},
      {"exp2", [](Call& c) { return op("Pow", {2, get(c)}); }},
      {"expm1", [](Call& c) { return op("Exp", {get(c)}) - 1; }},
      {"erfc", [](Call& c) { return 1 - op("Erf", {get(c)}); }},
      {"log1p", [](Call& c) { return op("Log", {get(c) + 1}); }},
      {"log2", [](Call& c) { return op("Log", {get(c)}) / std::numbers::ln2; }},
      {"log10", [](Call& c) { return op("Log", {get(c)}) / std::numbers::ln10; }},
      {"logit",
       [](Call& c) {
         const Term x =
             c.has("eps") ? op("Clip", {get(c), get(c, "eps"), 1 - get(c, "eps")}) : get(c);
         return op("Log", {x / (1 - x)});
       }},
      {"sinc",
       [](Call& c) {
         const Term x = get(c) * std::numbers::pi;
         return where(equal(x, 0), 1, op("Sin", {x}) / x);
       }},
      {"angle",
       [](Call& c) {
         const Term x = get(c);
         return where(is_nan(x), x, cast(less(x, 0), x.dtype) * std::numbers::pi);
       }},
      {"nan_to_num", replace_special_values},

      {"add", [](Call& c) { return get(c) + scaled(c, get(c, "other"), "alpha"); }},
      {"sub", [](Call& c) { return get(c) - scaled(c, get(c, "other"), "alpha"); }},
      {"rsub", [](Call& c) { return get(c, "other") - scaled(c, get(c), "alpha"); }},
      {"mul", [](Call& c) { return get(c) * get(c, "other"); }},
      {"div", divide},
      {"floor_divide", [](Call& c) { return floored_quotient(get(c), get(c, "other")); }},
      {"remainder", [](Call& c) { return floored_remainder(get(c), get(c, "other")); }},
      {"fmod", [](Call& c) { return op("Mod", {get(c), get(c, "other")}, {{"fmod", 1}}); }},
      {"pow", [](Call& c) { return op("Pow", {get(c), get(c, "exponent")}); }},
      {"maximum", [](Call& c) { return maximum(get(c), get(c, "other")); }},
      {"minimum", [](Call& c) { return minimum(get(c), get(c, "other")); }},
      {"fmax fmin",
       [](Call& c) {
         const Term a = get(c);
         const Term b = get(c, "other");
         return where(is_nan(b) | (c.name() == "fmax" ? less(b, a) : less(a, b)), a, b);
       }},
      {"atan2", arc_tangent},
      {"hypot",
       [](Call& c) { return op("Sqrt", {get(c) * get(c) + get(c, "other") * get(c, "other")}); }},
      {"xlogy",
       [](Call& c) {
         const Term y = get(c, "other");
         return where(equal(get(c), 0) & ~is_nan(y), 0, get(c) * op("Log", {y}));
       }},
      {"logaddexp",
       [](Call& c) {
         const Term a = get(c);
         const Term b = get(c, "other");
         return maximum(a, b) + soft_plus(-absolute(where(equal(a, b), 0, a - b)));
       }},
      {"copysign",
       [](Call& c) {
         return where(sign_bit(get(c, "other")), -absolute(get(c)), absolute(get(c)));
       }},
      {"lerp", [](Call& c) { return get(c) + get(c, "weight") * (get(c, "end") - get(c)); }},
      {"addcmul",
       [](Call& c) { return get(c) + scaled(c, get(c, "tensor1") * get(c, "tensor2"), "value"); }},
      {"addcdiv",
       [](Call& c) { return get(c) + scaled(c, get(c, "tensor1") / get(c, "tensor2"), "value"); }},
      {"clamp clamp_min clamp_max hardtanh", clamp},
  };
}

std::vector<Rule> logic_rules() {
  return {
      {"eq ne lt le gt ge", compare},
      {"isnan", [](Call& c) { return is_nan(get(c)); }},
      {"isinf",
       [](Call& c) {
         return is_real(get(c)) ? op_as(at::kBool, "IsInf", {get(c)}) : is_nan(get(c));
       }},
      {"signbit", [](Call& c) { return sign_bit(get(c)); }},
      {"logical_not", [](Call& c) { return ~truth(c, "self"); }},
      {"logical_and logical_or logical_xor",
       [](Call& c) {
         return op(capitalized(c.name().substr(c.name().find('_') + 1)),
                   {truth(c, "self"), truth(c, "other")});
       }},
      {"bitwise_not bitwise_and bitwise_or bitwise_xor", bitwise},
      {"bitwise_left_shift __lshift__", [](Call& c) { return get(c) * power_of_two(c); }},
      {"bitwise_right_shift __rshift__",
       [](Call& c) { return floored_quotient(get(c), power_of_two(c)); }},
      {"where", [](Call& c) { return where(truth(c, "condition"), get(c), get(c, "other")); }},
      {"masked_fill",
       [](Call& c) { return where(truth(c, "mask"), c.term("value", c.dtype()), c.self()); }},
  };
}

std::vector<Rule> activation_rules() {
  return {
      {"mish sigmoid tanh", [](Call& c) { return op(capitalized(c.name()), {get(c)}); }},
      {"relu", [](Call& c) { return is_real(get(c)) ? op("Relu", {get(c)}) : maximum(get(c), 0); }},
      {"gelu",
       [](Call& c) { return op("Gelu", {get(c)}, {{"approximate", c.text("approximate")}}); }},
      {"silu", [](Call& c) { return get(c) * op("Sigmoid", {get(c)}); }},
      {"elu", exponential_unit},
      {"leaky_relu",
       [](Call& c) { return op("LeakyRelu", {get(c)}, {{"alpha", c.real("negative_slope")}}); }},
      {"rrelu",
       [](Call& c) {
         return op("LeakyRelu", {get(c)}, {{"alpha", (c.real("lower") + c.real("upper")) / 2}});
       }},
      {"prelu",
       [](Call& c) {
         const Operand x = c.self();
         Sizes sizes(std::max<int64_t>(x.rank() - 1, 0), 1);
         if (!sizes.empty()) sizes[0] = -1;
         return op("PRelu", {x, reshape(get(c, "weight"), sizes)});
       }},
      {"hardswish", [](Call& c) { return op("HardSwish", {get(c)}); }},
      {"hardsigmoid",
       [](Call& c) { return op("HardSigmoid", {get(c)}, {{"alpha", 1.0 / 6}, {"beta", 0.5}}); }},
      {"hardshrink",
       [](Call& c) {
         return where(less(get(c, "lambd"), absolute(get(c))) | is_nan(get(c)), get(c), 0);
       }},
      {"softshrink",
       [](Call& c) { return get(c) - op("Clip", {get(c), -get(c, "lambd"), get(c, "lambd")}); }},
      {"softplus",
       [](Call& c) {
         const Term x = scaled(c, get(c), "beta");
         return where(less(get(c, "threshold"), x), get(c), soft_plus(x) / get(c, "beta"));
       }},
      {"threshold",
       [](Call& c) {
         return where(op_as(at::kBool, "LessOrEqual", {get(c), get(c, "threshold")}),
                      get(c, "value"), get(c));
       }},
      {"log_sigmoid", [](Call& c) { return -soft_plus(-get(c)); }},
      {"glu",
       [](Call& c) {
         const Operand x = c.self();
         const int64_t axis = x.axis(c.integer("dim"));
         const Formula half = x.size(axis) / 2;
         return slice(x, axis, 0, half) * op("Sigmoid", {slice(x, axis, half, x.size(axis))});
       }},
  };
}

}  // namespace

std::vector<Rule> pointwise_rules() {
  std::vector<Rule> rules = arithmetic_rules();
  for (const auto& more : {logic_rules(), activation_rules()})
    rules.insert(rules.end(), more.begin(), more.end());
  return rules;
}

}  // namespace blockgraph::detail::lowering
