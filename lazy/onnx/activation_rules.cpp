// Rules for activation functions.

#include <numbers>

#include "blockgraph/lazy/onnx/pointwise.h"

namespace blockgraph::detail::lowering {
namespace {

Results exponential_unit(Call& c) {
  const Term x = get(c);
  const Term below = scaled(c, exp_minus_one(scaled(c, x, "input_scale")), "alpha");
  return scaled(c, where(less(0, x), x, below), "scale");
}

Results gaussian_unit(Call& c) {
  constexpr int64_t kHasGelu = 20;
  const Term x = get(c);
  const std::string& kind = c.text("approximate");
  if (c.builder().opset() >= kHasGelu && x.dtype == at::kFloat)
    return op("Gelu", {x}, {{"approximate", kind}});
  if (kind == "none") return x * 0.5 * (op("Erf", {x / std::numbers::sqrt2}) + 1);
  const Term inner = (x + x * x * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return x * 0.5 * (op("Tanh", {inner}) + 1);
}

Term leaky(const Term& x, const Input& slope) { return where(less(0, x), x, x * slope); }

Results leaky_unit(Call& c) {
  const Term x = get(c);
  const double slope =
      c.has("lower") ? (c.real("lower") + c.real("upper")) / 2 : c.real("negative_slope");
  return x.dtype == at::kFloat ? op("LeakyRelu", {x}, {{"alpha", slope}}) : leaky(x, slope);
}

Term hard_step(const Term& x) { return op("Clip", {x + 3, 0, 6}); }

}  // namespace

Rules activation_rules() {
  return keeping_dtype({
      {"tanh", [](Call& c) { return op("Tanh", {get(c)}); }},
      {"sigmoid", [](Call& c) { return logistic(get(c)); }},
      {"relu",
       [](Call& c) {
         return is_real(c.self()) && c.dtype() != at::kDouble ? op("Relu", {c.self()})
                                                              : maximum(c.self(), 0);
       }},
      {"gelu", gaussian_unit},
      // Engines fuse this form. With `logistic` a convolutional network takes half as long again,
      // to mend an error that is no larger than GELU's.
      {"silu",
       [](Call& c) {
         const Term x = get(c);
         return x * (x.dtype == at::kFloat ? op("Sigmoid", {x}) : logistic(x));
       }},
      {"mish",
       [](Call& c) {
         // With e = exp(x) and n = e * (e + 2), tanh(softplus(x)) is n / (n + 2).
         const Term grown = op("Exp", {op("Clip", {get(c), -kInfinity, 40})});
         const Term numerator = grown * (grown + 2);
         return get(c) * (numerator / (numerator + 2));
       }},
      {"elu", exponential_unit},
      {"leaky_relu rrelu", leaky_unit},
      {"prelu",
       [](Call& c) {
         Sizes sizes(std::max<int64_t>(c.self().rank() - 1, 0), 1);
         if (!sizes.empty()) sizes[0] = -1;
         // ONNX Runtime's PRelu gives NaN for an infinity.
         return leaky(get(c), reshape(get(c, "weight"), sizes));
       }},
      {"hardswish", [](Call& c) { return get(c) * hard_step(get(c)) / 6; }},
      {"hardsigmoid", [](Call& c) { return hard_step(get(c)) / 6; }},
      {"hardshrink",
       [](Call& c) {
         return where(less(get(c, "lambd"), absolute(get(c))) | is_nan(get(c)), get(c), 0);
       }},
      {"softshrink",
       [](Call& c) {
         const Term limit = get_factor(c, "lambd");
         return get(c) - op("Clip", {get(c), -limit, limit});
       }},
      {"softplus",
       [](Call& c) {
         const Term x = scaled(c, get(c), "beta");
         const Term soft = log_one_plus(op("Exp", {x}));
         return where(less(get_factor(c, "threshold"), x), get(c),
                      c.is("beta", 1) ? soft : soft / get_factor(c, "beta"));
       }},
      {"threshold",
       [](Call& c) {
         return where(op_as(at::kBool, "LessOrEqual", {get(c), get_factor(c, "threshold")}),
                      get(c, "value"), get(c));
       }},
      {"log_sigmoid", [](Call& c) { return -soft_plus(-get(c)); }},
      {"glu",
       [](Call& c) {
         const Operand x = c.self().to(widened(c.dtype()));
         const int64_t axis = x.axis(c.integer("dim"));
         const Formula half = x.size(axis) / 2;
         return slice(x, axis, 0, half) * logistic(slice(x, axis, half, x.size(axis)));
       }},
  });
}

}  // namespace blockgraph::detail::lowering
