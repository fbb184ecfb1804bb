// Rules for matrix products and normalizations.

#include <algorithm>

#include "blockgraph/lazy/onnx/einsum.h"
#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// The weight stays as libtorch has it, so that it keeps its name and a tied one is stored once.
/// Runtimes transpose it when they load the file.
Results linear(Call& c) {
  const Operand x = c.self();
  const Operand weight = c.tensor("weight");
  const Operand bias = c.tensor("bias");
  if (x.rank() == 2 && weight.rank() == 2 && is_real(x) && !c.builder().may_be_zero(x.size(1)))
    return op("Gemm", {x, weight, bias}, {{"transB", 1}});
  const Term result = matrix_product(
      x, weight.rank() == 2 ? Operand{permute(weight, {1, 0}), {weight.size(1), weight.size(0)}}
                            : weight);
  return bias ? result + bias : result;
}

/// Returns the product of the two tensor arguments from `position` on.
Term product_of_arguments(Call& c, size_t position) {
  const auto& formals = c.node().op->schema().arguments();
  return matrix_product(c.tensor(formals[position].name()), c.tensor(formals[position + 1].name()));
}

/// Returns beta * self + alpha * `result`. With a beta of 0, libtorch does not read self.
Term add_scaled(Call& c, Term result) {
  if (!c.is("alpha", 1)) result = result * c.term("alpha", result.dtype);
  const Term added = c.term("self", result.dtype);
  if (c.is("beta", 0)) return result;
  return result + (c.is("beta", 1) ? added : added * c.term("beta", result.dtype));
}

Results add_product(Call& c) {
  const Term products = wide(product_of_arguments(c, 1));
  if (c.name() != "addbmm") return add_scaled(c, products);
  const Operand batch{products,
                      {c.tensor("batch1").size(0), c.result_sizes()[0], c.result_sizes()[1]}};
  return add_scaled(c, total_over(batch, batch.span({0})));
}

/// Returns (x - mean) / deviation over the axes.
Term standardize(const Operand& x, const Axes& axes, double epsilon) {
  const Span span = x.span(axes, true);
  const Term centered = x - mean_over(x, span);
  return centered / op("Sqrt", {mean_over(centered * centered, span) + epsilon});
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
  if (c.flag("use_input_stats")) {
    c.ignore({"running_mean", "running_var"});
    return scale_channels(c, standardize(x, axes_between(2, x.rank()), epsilon), x.rank());
  }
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
  const Sizes grouped{x.size(0), groups, product(x.sizes_between(1, x.rank())) / groups};
  const Term normalized = standardize({reshape(x, grouped), grouped}, {2}, c.real("eps"));
  return scale_channels(c, reshape(normalized, x.sizes), x.rank());
}

/// ONNX Runtime 1.24 takes the variance for the mean square less the squared mean, which cancels
/// for numbers far from 0. So it gets them centered.
Results normalize_layer(Call& c) {
  const Operand x = c.self();
  const Sizes sizes = c.sizes("normalized_shape");
  const Term mean =
      mean_over(x, x.span(axes_between(x.rank() - std::ssize(sizes), x.rank()), true));
  return op("LayerNormalization",
            {x - mean, given_or_filled(c, "weight", 1, sizes), c.term("bias", c.dtype())},
            {{"axis", -std::ssize(sizes)}, {"epsilon", c.real("eps")}});
}

/// ONNX Runtime fuses these nodes if they have a Pow, and then computes in float.
Results normalize_by_rms(Call& c) {
  const Operand x = c.self();
  const double usual = x.dtype == at::kDouble ? std::numeric_limits<double>::epsilon()
                                              : std::numeric_limits<float>::epsilon();
  const Axes axes = axes_between(x.rank() - std::ssize(c.sizes("normalized_shape")), x.rank());
  const Term mean =
      mean_over(x.dtype == at::kFloat ? op("Pow", {x, 2}) : x * x, x.span(axes, true));
  const Term result = x / op("Sqrt", {mean + (c.has("eps") ? c.real("eps") : usual)});
  return c.has("weight") ? result * c.term("weight", x.dtype) : result;
}

Term limit_norms(const Operand& x, const Axes& axes, double order, double limit) {
  constexpr double kEpsilon = 1e-7;
  const Term norms = norm_over(x, order, x.span(axes, true));
  return where(less(limit, norms), x * (limit / (norms + kEpsilon)), x);
}

Results measure_distances(Call& c) {
  c.ignore({"compute_mode"});
  const Term gaps = unsqueeze(c.tensor("x1"), {-2}) - unsqueeze(c.tensor("x2"), {-3});
  return norm_over(gaps, c.real("p"), {{std::ssize(c.result_sizes())}, c.tensor("x1").size(-1)});
}

Results cross(Call& c) {
  const int64_t axis = c.self().axis(c.integer("dim"));
  const auto turned = [&](std::string_view name, int64_t by) {
    return gather(c.tensor(name), axis, c.builder().list({by, (by + 1) % 3, (by + 2) % 3}));
  };
  return turned("self", 1) * turned("other", 2) - turned("self", 2) * turned("other", 1);
}

}  // namespace

Rules layer_rules() {
  const Rules products{
      {"linear", linear},
      {"matmul mm bmm mv dot", [](Call& c) { return product_of_arguments(c, 0); }},
      {"addmm addmv addbmm baddbmm", add_product},
      {"einsum",
       [](Call& c) {
         c.ignore({"path"});
         std::vector<Operand> operands = c.tensors("tensors");
         for (Operand& operand : operands) operand = operand.to(c.dtype());
         return sum_products(c.text("equation"), operands);
       }},
  };
  const Rules others{
      {"vdot", [](Call& c) { return product_of_arguments(c, 0); }},
      {"addr",
       [](Call& c) {
         const Term outer = unsqueeze(c.term("vec1", c.dtype()), {1}) * c.term("vec2", c.dtype());
         return add_scaled(c, outer);
       }},
      {"bilinear",
       [](Call& c) {
         const Term result = sum_products("...i,oij,...j->...o",
                                          {c.self(), c.tensor("weight"), c.tensor("input2")});
         return c.has("bias") ? result + c.tensor("bias") : result;
       }},
      {"pdist",
       [](Call& c) {
         const Operand x = c.self();
         const Term rows = arange(c.builder(), x.size(0));
         const Term pairs = gather(x, 0, positions_of_true(less(unsqueeze(rows, {1}), rows)));
         const Term gaps =
             gather(pairs, 0, c.builder().scalar(0)) - gather(pairs, 0, c.builder().scalar(1));
         return norm_over(gaps, c.real("p"), x.span({1}));
       }},
      {"linalg_cross", cross},
      {"cdist _cdist_forward", measure_distances},

      {"batch_norm native_batch_norm instance_norm", normalize_channels},
      {"group_norm native_group_norm", normalize_groups},
      {"layer_norm native_layer_norm", normalize_layer},
      {"rms_norm", normalize_by_rms},
      {"_weight_norm",
       [](Call& c) {
         const Operand v = c.tensor("v");
         Axes axes = axes_between(0, v.rank());
         // Here -1 stands for no axis, and not for the last.
         if (c.integer("dim") != -1) std::erase(axes, v.axis(c.integer("dim")));
         return v * (c.tensor("g") / norm_over(v, 2, v.span(axes, true)));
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
         const Term limited = limit_norms(
             {gather(c.self(), 0, rows), {product(c.tensor("indices").sizes), c.self().size(1)}},
             {1}, c.real("norm_type"), c.real("max_norm"));
         return op("ScatterND", {c.self(), unsqueeze(rows, {1}), limited});
       }},
  };
  return joined({keeping_dtype(also_complex(products)), others});
}

}  // namespace blockgraph::detail::lowering
