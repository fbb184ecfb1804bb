// Rules for the losses that libtorch does not compose from ops with rules.

#include <ATen/core/Reduction.h>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns the one axis of the flattened losses, with about as many elements as it can have.
Span all_losses(Call& c) {
  return {{0}, max(product(c.self().sizes), product(c.tensor("target").sizes))};
}

Term reduce_loss(Call& c, const Term& losses) {
  const int64_t how = c.integer("reduction");
  if (how == at::Reduction::None) return losses;
  const Term sum = sum_over(flatten(losses), all_losses(c));
  return how == at::Reduction::Sum ? sum
                                   : sum / cast(op_as(at::kLong, "Size", {losses}), sum.dtype);
}

Term loss_error(Call& c) { return c.term("self", c.dtype()) - c.term("target", c.dtype()); }

/// Is quadratic for errors below the argument `limit`, and linear beyond.
Term huber(Call& c, std::string_view limit) {
  const Term size = op("Abs", {loss_error(c)});
  const Term delta = c.term(limit, size.dtype);
  return where(less(size, delta), 0.5 * size * size / delta, size - 0.5 * delta);
}

/// The negative log-likelihood is the same, but for the softmax.
Results cross_entropy(Call& c) {
  const Operand x = c.self();
  const Operand target = c.tensor("target");
  const int64_t classes = x.rank() == 1 ? 0 : 1;
  const Term weight = c.has("weight") ? c.term("weight", x.dtype)
                                      : filled(c.builder(), 1, x.dtype, {x.size(classes)});
  const Term logarithms = c.name().starts_with("nll") ? Term(x) : log_softmax(x, classes);
  const Term weighted = logarithms * unsqueeze(weight, axes_between(1, x.rank() - classes));
  const auto smoothed = [&](const Term& losses) {
    if (!c.has("label_smoothing") || c.is("label_smoothing", 0)) return losses;
    const Term share = c.term("label_smoothing", x.dtype);
    return losses * (1 - share) -
           sum_over(weighted, x.span({classes})) / max(x.size(classes), 1) * share;
  };
  if (at::isFloatingType(target.dtype))
    return reduce_loss(c, smoothed(-sum_over(weighted * target, x.span({classes}))));
  const Term is_ignored = equal(cast(target, at::kLong), c.size("ignore_index"));
  const Term labels = where(is_ignored, 0, cast(target, at::kLong));
  const Term chosen =
      op("GatherElements", {weighted, unsqueeze(labels, {classes})}, {{"axis", classes}});
  const Term losses = where(is_ignored, 0, smoothed(-squeeze(chosen, {classes})));
  if (!c.is("reduction", at::Reduction::Mean)) return reduce_loss(c, losses);
  const auto total = [&](const Term& term) { return sum_over(flatten(term), all_losses(c)); };
  return total(losses) / total(where(is_ignored, 0, gather(weight, 0, labels)));
}

/// Is 0 for NaN too, as in libtorch's margins.
Term above_zero(const Term& x) { return where(less(0, x), x, 0); }

/// Returns the scores as [samples, classes].
Operand rows_of_scores(Call& c) {
  const Operand x = c.self();
  const Sizes sizes{x.rank() == 2 ? x.size(0) : 1, x.rank() > 0 ? x.size(-1) : 1};
  return {reshape(x, sizes), sizes};
}

Results class_margin(Call& c) {
  const Operand x = rows_of_scores(c);
  const Term labels = reshape(c.tensor("target"), {x.size(0), 1});
  const Term chosen = op("GatherElements", {x, labels}, {{"axis", 1}});
  Term gaps = op("Pow", {above_zero(c.term("margin", x.dtype) - chosen + x), c.term("p", x.dtype)});
  if (c.has("weight")) gaps = gaps * gather(c.tensor("weight"), 0, labels);
  gaps = where(equal(labels, arange(c.builder(), x.size(1))), 0, gaps);
  return reshape(reduce_loss(c, reduce("ReduceMean", gaps, {1}, false)), c.result_sizes());
}

/// A sample's labels end at the first negative one.
Results label_margin(Call& c) {
  const Operand x = rows_of_scores(c);
  const Term labels = reshape(c.tensor("target"), x.sizes);
  const Term ends = op("CumSum", {cast(less(labels, 0), at::kLong), c.builder().scalar(1)});
  const Term counts = unsqueeze(equal(ends, 0), {2});
  const Term hits = counts & equal(unsqueeze(labels, {2}), arange(c.builder(), x.size(1)));
  const Term is_other = equal(reduce("ReduceSum", cast(hits, at::kLong), {1}, true), 0);
  const Term chosen = op("GatherElements", {x, maximum(labels, 0)}, {{"axis", 1}});
  const Term gaps =
      where(counts & is_other, above_zero(1 - unsqueeze(chosen, {2}) + unsqueeze(x, {1})), 0);
  return reshape(reduce_loss(c, reduce("ReduceSum", gaps, {1, 2}, false) / x.size(1)),
                 c.result_sizes());
}

}  // namespace

Rules loss_rules() {
  return {
      {"mse_loss", [](Call& c) { return reduce_loss(c, loss_error(c) * loss_error(c)); }},
      {"smooth_l1_loss", [](Call& c) { return reduce_loss(c, huber(c, "beta")); }},
      {"huber_loss",
       [](Call& c) { return reduce_loss(c, huber(c, "delta") * c.term("delta", c.dtype())); }},
      {"binary_cross_entropy",
       [](Call& c) {
         constexpr double kLowestLogarithm = -100;
         const auto limited = [&](const Term& x) { return maximum(x, kLowestLogarithm); };
         const Term target = c.tensor("target");
         const Term losses = (target - 1) * limited(log_one_plus(-c.self())) -
                             target * limited(op("Log", {c.self()}));
         return reduce_loss(c, c.has("weight") ? losses * c.tensor("weight") : losses);
       }},
      {"nll_loss nll_loss2d nll_loss_nd cross_entropy_loss", cross_entropy},
      {"soft_margin_loss",
       [](Call& c) {
         return reduce_loss(c, log_one_plus(op("Exp", {-c.self() * c.term("target", c.dtype())})));
       }},
      {"multi_margin_loss", class_margin},
      {"multilabel_margin_loss", label_margin},
  };
}

}  // namespace blockgraph::detail::lowering
