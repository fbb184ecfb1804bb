// Rules for matrix products and normalizations.

#include <ATen/OpMathType.h>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Vectors go in as matrices, since ONNX Runtime gives a wrong product of a transpose and a vector.
Term multiply(const Operand& a, const Operand& b) {
  const Axes row = a.rank() == 1 ? Axes{-2} : Axes{};
  const Axes column = b.rank() == 1 ? Axes{-1} : Axes{};
  return squeeze(squeeze(op("MatMul", {unsqueeze(a, row), unsqueeze(b, column)}), row), column);
}

/// The weight stays as libtorch has it, so that it keeps its name and a tied one is stored once.
/// Runtimes transpose it when they load the file.
Results linear(Call& c) {
  const Operand x = c.self();
  const Operand weight = c.tensor("weight");
  const Operand bias = c.tensor("bias");
  if (x.rank() == 2 && weight.rank() == 2 && at::isFloatingType(x.dtype))
    return op("Gemm", {x, weight, bias}, {{"transB", 1}});
  const Term result = multiply(
      x, weight.rank() == 2 ? Operand{permute(weight, {1, 0}), {weight.size(1), weight.size(0)}}
                            : weight);
  return bias ? result + bias : result;
}

/// Returns the product of the two tensor arguments from `position` on.
Term product_of_arguments(Call& c, size_t position) {
  const auto& formals = c.node().op->schema().arguments();
  return multiply(c.tensor(formals[position].name()), c.tensor(formals[position + 1].name()));
}

Results add_product(Call& c) {
  Term result = product_of_arguments(c, 1);
  if (c.name() == "addbmm") result = reduce("ReduceSum", result, {0}, false);
  if (!c.is("alpha", 1)) result = result * c.term("alpha", result.dtype);
  const Term added = c.term("self", result.dtype);
  if (c.is("beta", 0)) return result;
  return result + (c.is("beta", 1) ? added : added * c.term("beta", result.dtype));
}

Results sum_products(Call& c) {
  c.ignore({"path"});
  std::string equation = c.text("equation");
  std::erase(equation, ' ');
  const std::vector<Operand> operands = c.tensors("tensors");
  const std::vector<Term> terms(operands.begin(), operands.end());
  return c.builder().node("Einsum", terms, {{"equation", equation}}, {&terms[0].dtype, 1});
}

/// Returns (x - mean) / deviation over the axes.
Term standardize(const Term& x, const Axes& axes, double epsilon) {
  const Term centered = x - reduce("ReduceMean", x, axes, true);
  return centered / op("Sqrt", {reduce("ReduceMean", centered * centered, axes, true) + epsilon});
}

/// Applies the arguments `weight` and `bias`, which have an element for each channel.
Term scale_channels(Call& c, Term x, int64_t rank) {
  const Axes spatial = axes_between(1, rank - 1);
  if (c.has("weight")) x = x * unsqueeze(c.term("weight", x.dtype), spatial);
  return c.has("bias") ? x + unsqueeze(c.term("bias", x.dtype), spatial) : x;
}

Term given_or_filled(Call& c, std::string_view name, double value, const Sizes& sizes) {
  return c.has(name) ? c.term(name, c.dtype()) : filled(c.builder(), value, c.dtype(), sizes);
}

Results normalize_channels(Call& c) {
  const Operand x = c.self();
  const double epsilon = c.real("eps");
  c.ignore({"momentum"});
  const Term weight = given_or_filled(c, "weight", 1, {x.size(1)});
  const Term bias = given_or_filled(c, "bias", 0, {x.size(1)});
  if (c.flag("use_input_stats"))
    return op("InstanceNormalization", {x, weight, bias}, {{"epsilon", epsilon}});
  if (!c.flag("training")) {
    return op("BatchNormalization",
              {x, weight, bias, c.term("running_mean", x.dtype), c.term("running_var", x.dtype)},
              {{"epsilon", epsilon}});
  }
  Axes axes = axes_between(1, x.rank());
  axes[0] = 0;
  return scale_channels(c, standardize(x, axes, epsilon), x.rank());
}

Results normalize_groups(Call& c) {
  c.ignore({"N", "C", "HxW"});
  const Operand x = c.self();
  const Formula groups = c.size(c.has("group") ? "group" : "num_groups");
  const Term grouped =
      reshape(x, {x.size(0), groups, product(x.sizes_between(1, x.rank())) / groups});
  const Term normalized = op("InstanceNormalization",
                             {grouped, filled(c.builder(), 1, x.dtype, {groups}),
                              filled(c.builder(), 0, x.dtype, {groups})},
                             {{"epsilon", c.real("eps")}});
  return scale_channels(c, reshape(normalized, x.sizes), x.rank());
}

Results normalize_layer(Call& c) {
  const Sizes sizes = c.sizes("normalized_shape");
  return op("LayerNormalization",
            {c.self(), given_or_filled(c, "weight", 1, sizes), c.term("bias", c.dtype())},
            {{"axis", -std::ssize(sizes)}, {"epsilon", c.real("eps")}});
}

/// ONNX Runtime fuses these nodes.
Results normalize_by_rms(Call& c) {
  const Term x = c.term("input", at::toOpMathType(c.dtype()));
  const double usual = x.dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                              : std::numeric_limits<float>::epsilon();
  const Axes axes = axes_between(-std::ssize(c.sizes("normalized_shape")), 0);
  const Term mean = reduce("ReduceMean", op("Pow", {x, 2}), axes, true);
  const Term result = x / op("Sqrt", {mean + (c.has("eps") ? c.real("eps") : usual)});
  return c.has("weight") ? result * c.term("weight", x.dtype) : result;
}

Term limit_norms(const Term& x, const Axes& axes, double order, double limit) {
  constexpr double kEpsilon = 1e-7;
  const Term norms = vector_norm(x, order, axes, /*keeps_axes=*/true);
  return where(less(limit, norms), x * (limit / (norms + kEpsilon)), x);
}

Results measure_distances(Call& c) {
  c.ignore({"compute_mode"});
  const Term gaps = unsqueeze(c.tensor("x1"), {-2}) - unsqueeze(c.tensor("x2"), {-3});
  return vector_norm(gaps, c.real("p"), {-1}, /*keeps_axes=*/false);
}

Results cross(Call& c) {
  const int64_t axis = c.self().axis(c.integer("dim"));
  const auto turned = [&](std::string_view name, int64_t by) {
    return gather(c.tensor(name), axis, c.builder().list({by, (by + 1) % 3, (by + 2) % 3}));
  };
  return turned("self", 1) * turned("other", 2) - turned("self", 2) * turned("other", 1);
}

}  // namespace

std::vector<Rule> layer_rules() {
  return {
      {"linear", linear},
      {"matmul mm bmm mv dot vdot", [](Call& c) { return product_of_arguments(c, 0); }},
      {"addmm addmv addbmm baddbmm", add_product},
      {"einsum", sum_products},
      {"bilinear",
       [](Call& c) {
         const Term result = op("Einsum", {c.self(), c.tensor("weight"), c.tensor("input2")},
                                {{"equation", "...i,oij,...j->...o"}});
         return c.has("bias") ? result + c.tensor("bias") : result;
       }},
      {"linalg_cross", cross},
      {"cdist", measure_distances},

      {"batch_norm native_batch_norm instance_norm", normalize_channels},
      {"group_norm native_group_norm", normalize_groups},
      {"layer_norm native_layer_norm", normalize_layer},
      {"rms_norm", normalize_by_rms},
      {"_weight_norm",
       [](Call& c) {
         const Operand v = c.tensor("v");
         Axes axes = axes_between(0, v.rank());
         std::erase(axes, c.integer("dim"));
         return v * (c.tensor("g") / vector_norm(v, 2, axes, true));
       }},
      {"renorm",
       [](Call& c) {
         const Operand x = c.self();
         Axes axes = axes_between(0, x.rank());
         std::erase(axes, x.axis(c.integer("dim")));
         return limit_norms(x, axes, c.real("p"), c.real("maxnorm"));
       }},
      {"embedding_renorm",
       [](Call& c) {
         const Term rows = flatten(c.term("indices", at::kLong));
         const Term limited =
             limit_norms(gather(c.self(), 0, rows), {1}, c.real("norm_type"), c.real("max_norm"));
         return op("ScatterND", {c.self(), unsqueeze(rows, {1}), limited});
       }},
  };
}

}  // namespace blockgraph::detail::lowering
