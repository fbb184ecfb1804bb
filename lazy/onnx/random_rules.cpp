// Rules for the ops that draw random numbers. The file draws other numbers than libtorch would,
// from the same distributions.

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Each draw is a node of its own, though it may have the same inputs as another.
Term draw(Builder& builder, std::string_view type, const Sizes& sizes) {
  constexpr int64_t kNewestWithKernels = 21;
  if (builder.opset() > kNewestWithKernels)
    throw Unsupported(
        "needs opset 21 or less, since ONNX Runtime cannot draw in later ones (set "
        "OnnxOptions::opset)");
  const Term zeros = filled(builder, 0, at::kFloat, sizes);
  return builder.node(type, {&zeros, 1}, {}, {&zeros.dtype, 1}, /*pure=*/false)[0];
}

/// Returns floats from 0 up to but without 1, which an engine's rounding might otherwise reach.
Term uniform(Builder& builder, const Sizes& sizes) {
  return minimum(draw(builder, "RandomUniformLike", sizes), std::nextafter(1.F, 0.F));
}
Term uniform(Call& c) { return uniform(c.builder(), c.result_sizes()); }

/// Returns numbers of the exponential distribution that are above 0.
Term exponential(Builder& builder, const Sizes& sizes) {
  return -op("Log", {maximum(uniform(builder, sizes), std::numeric_limits<float>::epsilon() / 4)});
}

Term given_or(Call& c, std::string_view name, double usual, at::ScalarType dtype) {
  return c.has(name) ? c.term(name, dtype) : c.builder().constant(usual, dtype);
}

Results draw_uniform(Call& c) {
  c.ignore({"self", "size"});
  Term unit = cast(uniform(c), c.dtype());
  // A number of 16 bits gets only as many as it has, so that it is not rounded up to 1.
  if (c.stored_dtype() != c.dtype()) {
    const int64_t steps = c.stored_dtype() == at::kHalf ? 1 << 11 : 1 << 8;
    unit = op("Floor", {unit * steps}) / steps;
  }
  if (!c.has("from")) return unit;
  return c.term("from", unit.dtype) +
         unit * (c.term("to", unit.dtype) - c.term("from", unit.dtype));
}

Results draw_normal(Call& c) {
  c.ignore({"self", "size"});
  const Term noise = cast(draw(c.builder(), "RandomNormalLike", c.result_sizes()), c.dtype());
  if (!c.has("std")) return noise;
  return c.term("mean", noise.dtype) + noise * c.term("std", noise.dtype);
}

Results draw_integers(Call& c) {
  constexpr double kSteps = 1 << 16;
  c.ignore({"self", "size"});
  const std::string_view end = c.has("high") ? "high" : "to";
  if (!c.has(end)) throw Unsupported("has no rule without an upper end (give one)");
  const Term low = given_or(c, c.has("high") ? "low" : "from", 0, at::kLong);
  const Term width = c.term(end, at::kLong) - low;
  // A float has too few bits for a wide range, so a second draw refines the first.
  const auto fraction = [&] { return cast(uniform(c), at::kDouble); };
  const Term coarse = op("Floor", {fraction() * kSteps});
  const Term unit = (coarse + fraction()) / kSteps;
  return low + minimum(cast(unit * cast(width, at::kDouble), at::kLong), width - 1);
}

Results drop_at_random(Call& c) {
  const Term x = c.self();
  c.ignore({"p"});
  if (c.has("train") && (!c.flag("train") || c.is("p", 0)))
    return {x, filled(c.builder(), true, at::kBool, c.result_sizes())};
  if (c.name().find("alpha") != std::string::npos)
    throw Unsupported("has no rule where it is told to train");
  Sizes sizes = c.result_sizes();
  if (c.name() == "feature_dropout") std::fill(sizes.begin() + 2, sizes.end(), 1);
  const Term share = 1 - c.term("p", at::kFloat);
  const Term stays = less(uniform(c.builder(), sizes), share);
  return {wide(x) * cast(where(stays, 1 / share, 0), widened(x.dtype)), stays};
}

/// The category whose weight over an exponential draw is largest is a sample.
Results draw_categories(Call& c) {
  const Operand weights = c.self().to(at::kFloat);
  const Formula count = c.size("num_samples");
  const int64_t last = weights.rank() - 1;
  if (!c.flag("replacement")) {
    const Term keys = weights / exponential(c.builder(), weights.sizes);
    return top_positions({keys, weights.sizes}, last, count, /*largest=*/true);
  }
  Sizes sizes = weights.sizes;
  sizes.insert(sizes.begin() + last, count);
  return op_as(at::kLong, "ArgMax", {unsqueeze(weights, {last}) / exponential(c.builder(), sizes)},
               {{"axis", last + 1}, {"keepdims", 0}});
}

}  // namespace

Rules random_rules() {
  const Rules draws{
      {"rand rand_like uniform", draw_uniform},
      {"randn randn_like normal", draw_normal},
      {"randint randint_like random", draw_integers},
      {"bernoulli",
       [](Call& c) {
         c.ignore({"self"});
         return less(uniform(c), c.term(c.has("p") ? "p" : "self", at::kFloat));
       }},
      {"exponential",
       [](Call& c) {
         c.ignore({"self"});
         return exponential(c.builder(), c.result_sizes()) / c.term("lambd", at::kFloat);
       }},
      {"multinomial", draw_categories},
      {"randperm",
       [](Call& c) {
         return top_positions({uniform(c), c.result_sizes()}, 0, c.size("n"), /*largest=*/true);
       }},
  };
  const Rules dropouts{
      {"dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout", [](Call& c) {
         Results results = drop_at_random(c);
         results.resize(c.results());
         return results;
       }}};
  return joined({draws, keeping_dtype(dropouts)});
}

}  // namespace blockgraph::detail::lowering
