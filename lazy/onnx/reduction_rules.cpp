// Rules for the ops that reduce, scan or sort along axes.

#include <algorithm>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// The input of a reduction, and what the arguments `dim` and `keepdim` say. No `dim` means all
/// axes.
struct Reduction {
  Reduction(Call& c, at::ScalarType dtype) : x(c.self().to(dtype)), keeps(c.flag("keepdim")) {
    for (const int64_t dim : c.integers("dim")) axes.push_back(x.axis(dim));
    if (axes.empty() || x.rank() == 0) axes = axes_between(0, x.rank());
    std::ranges::sort(axes);
  }
  /// Booleans are counted as integers.
  explicit Reduction(Call& c) : Reduction(c, c.dtype() == at::kBool ? at::kInt : c.dtype()) {}

  Term by(std::string_view type) const { return by(type, x); }
  Term by(std::string_view type, const Term& term) const { return reduce(type, term, axes, keeps); }
  /// Returns a reduction that broadcasts against `x`.
  Term kept(std::string_view type) const { return reduce(type, x, axes, true); }
  /// Drops the reduced axes from such a one, unless they are to be kept.
  Term finish(const Term& term) const { return keeps ? term : squeeze(term, axes); }
  Formula count() const {
    Formula count = 1;
    for (const int64_t axis : axes) count = count * x.size(axis);
    return count;
  }

  Operand x;
  Axes axes;
  bool keeps;
};

Operand as_numbers(const Operand& x) { return x.dtype == at::kBool ? x.to(at::kInt) : x; }

Results find_extreme_position(Call& c) {
  const Operand x = as_numbers(c.self());
  const std::string_view type = c.name().ends_with("max") ? "ArgMax" : "ArgMin";
  const bool keeps = c.flag("keepdim");
  if (c.has("dim") && x.rank() > 0)
    return op_as(at::kLong, type, {x},
                 {{"axis", x.axis(c.integer("dim"))}, {"keepdims", int64_t{keeps}}});
  c.ignore({"dim"});
  return reshape(op_as(at::kLong, type, {flatten(x)}), c.result_sizes());
}

Results find_extreme(Call& c) {
  const bool is_max = c.name().ends_with("max");
  if (c.has("other")) {
    const Term a = c.term("self", c.dtype());
    const Term b = c.term("other", c.dtype());
    return is_max ? maximum(a, b) : minimum(a, b);
  }
  Results results = Reduction(c).by(is_max ? "ReduceMax" : "ReduceMin");
  if (c.results() == 2) results.push_back(find_extreme_position(c)[0]);
  return results;
}

Results find_spread(Call& c) {
  const Reduction r(c);
  const Term mean = r.kept("ReduceMean");
  const Term deviation = r.x - mean;
  const Term correction =
      c.has("correction")
          ? c.term("correction", mean.dtype)
          : c.builder().constant(!c.has("unbiased") || c.flag("unbiased"), mean.dtype);
  const Term variance =
      r.by("ReduceSum", deviation * deviation) / maximum(r.count() - correction, 0);
  Results results = c.name().starts_with("std") ? op("Sqrt", {variance}) : variance;
  if (c.results() == 2) results.push_back(r.finish(mean));
  return results;
}

Results find_norm(Call& c) {
  const Reduction r(c);
  const std::string_view name = c.name() == "norm" ? "p" : "ord";
  return vector_norm(r.x, c.has(name) ? c.real(name) : 2, r.axes, r.keeps);
}

/// Returns the values and the positions of the first `count` elements in sorted order.
Results sorted(const Operand& x, int64_t dim, const Formula& count, bool descending) {
  if (x.rank() == 0) return {x, x.builder->constant(0, at::kLong)};
  const Term numbers = as_numbers(x);
  return ops_as({numbers.dtype, at::kLong}, "TopK", {numbers, Sizes{count}},
                {{"axis", x.axis(dim)}, {"largest", int64_t{descending}}});
}

/// Returns the value and the position of the element that is the `rank`th smallest, from 1.
Results find_ranked(Call& c, const Operand& x, int64_t dim, const Formula& rank) {
  Results results = sorted(x, dim, rank, /*descending=*/false);
  c.ignore({"keepdim"});
  for (Term& term : results) {
    if (x.rank() > 0) term = reshape(slice(term, x.axis(dim), rank - 1, rank), c.result_sizes());
  }
  results.resize(c.results());
  return results;
}

Results find_median(Call& c) {
  Operand x = c.self();
  if (!c.has("dim")) x = {flatten(x), {product(x.sizes)}};
  const int64_t dim = c.has("dim") ? c.integer("dim") : 0;
  return find_ranked(c, x, dim, x.rank() == 0 ? 1 : (x.size(dim) + 1) / 2);
}

Results count_true(Call& c) {
  const Reduction r(c, at::kBool);
  const bool counts_false = c.name() == "all";
  // For all and any, an empty list of axes means none.
  const bool reduces = c.name() == "count_nonzero" || !c.has("dim") || !c.integers("dim").empty();
  if (!reduces) return r.x;
  const Term count = r.by("ReduceSum", cast(counts_false ? ~r.x : Term(r.x), at::kLong));
  if (c.name() == "count_nonzero") return count;
  return counts_false ? equal(count, 0) : less(0, count);
}

/// Runs an op along the axis `dim`, which a tensor without dimensions is given for it.
Term along_axis(Call& c, c10::function_ref<Term(const Term&, int64_t)> compute) {
  const Operand x = c.self().to(c.dtype());
  const int64_t axis = x.axis(c.integer("dim"));
  return x.rank() > 0 ? compute(x, axis) : squeeze(compute(unsqueeze(x, {0}), 0), {0});
}

}  // namespace

std::vector<Rule> reduction_rules() {
  return {
      {"sum", [](Call& c) { return Reduction(c).by("ReduceSum"); }},
      {"mean", [](Call& c) { return Reduction(c).by("ReduceMean"); }},
      {"prod", [](Call& c) { return Reduction(c).by("ReduceProd"); }},
      {"logsumexp", [](Call& c) { return Reduction(c).by("ReduceLogSumExp"); }},
      {"nansum",
       [](Call& c) {
         const Reduction r(c);
         return r.by("ReduceSum", where(equal(r.x, r.x), r.x, 0));
       }},
      {"max min amax amin", find_extreme},
      {"aminmax",
       [](Call& c) { return Results{Reduction(c).by("ReduceMin"), Reduction(c).by("ReduceMax")}; }},
      {"argmax argmin", find_extreme_position},
      {"all any count_nonzero", count_true},
      {"var std var_mean std_mean", find_spread},
      {"norm linalg_vector_norm", find_norm},
      {"trace",
       [](Call& c) {
         const Operand x = c.self().to(c.dtype());
         const Term places = arange(c.builder(), min(x.size(0), x.size(1))) * (x.size(1) + 1);
         return reduce("ReduceSum", gather(flatten(x), 0, places), {0}, false);
       }},
      {"median", find_median},
      {"kthvalue", [](Call& c) { return find_ranked(c, c.self(), c.integer("dim"), c.size("k")); }},
      {"topk",
       [](Call& c) {
         c.ignore({"sorted"});
         return sorted(c.self(), c.integer("dim"), c.size("k"), c.flag("largest"));
       }},
      {"sort",
       [](Call& c) {
         c.ignore({"stable"});
         const Operand x = c.self();
         const int64_t dim = c.integer("dim");
         return sorted(x, dim, x.rank() == 0 ? 1 : x.size(dim), c.flag("descending"));
       }},
      {"cumsum",
       [](Call& c) {
         return along_axis(c, [&](const Term& x, int64_t axis) {
           return op("CumSum", {x, c.builder().scalar(axis)});
         });
       }},
      {"softmax _softmax _safe_softmax log_softmax _log_softmax",
       [](Call& c) {
         c.ignore({"half_to_float"});
         const std::string_view type = c.name().ends_with("log_softmax") ? "LogSoftmax" : "Softmax";
         return along_axis(c, [&](const Term& x, int64_t axis) {
           const Term result = op(type, {x}, {{"axis", axis}});
           if (c.name() != "_safe_softmax") return result;
           return where(equal(reduce("ReduceMax", x, {axis}, true), -kInfinity), 0, result);
         });
       }},
  };
}

}  // namespace blockgraph::detail::lowering
