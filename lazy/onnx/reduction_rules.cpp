// Rules for the ops that reduce or scan along axes.

#include <algorithm>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns the first argument as the op converts it, in the dtype in which it computes. Booleans
/// are counted as integers.
Operand converted(Call& c) {
  const Operand x = c.self().to(c.stored_dtype());
  return x.to(x.dtype == at::kBool ? at::kInt : widened(x.dtype));
}

/// The input of a reduction, and what the arguments `dim` and `keepdim` say. No `dim` means all
/// axes.
struct Reduction {
  Reduction(Call& c, Operand input) : x(std::move(input)) {
    Axes axes;
    for (const int64_t dim : c.integers("dim")) axes.push_back(x.axis(dim));
    if (axes.empty() || x.rank() == 0) axes = axes_between(0, x.rank());
    std::ranges::sort(axes);
    span = x.span(axes, c.flag("keepdim"));
    kept = x.span(axes, true);
  }
  explicit Reduction(Call& c) : Reduction(c, converted(c)) {}

  /// Drops the reduced axes from a reduction over `kept`, unless they are to stay.
  Term finish(const Term& term) const { return span.keeps_axes ? term : squeeze(term, span.axes); }

  Operand x;
  /// A reduction over `kept` broadcasts against `x`.
  Span span, kept;
};

/// libtorch accumulates floats in double for some ops, and so has no overflow on the way.
Operand in_double(const Operand& x) { return is_real(x) ? x.to(at::kDouble) : x; }

Results find_extreme_position(Call& c) {
  const Operand x = c.self().dtype == at::kBool ? c.self().to(at::kInt) : c.self();
  const bool is_max = c.name().ends_with("max");
  const bool keeps = c.flag("keepdim");
  if (c.has("dim") && x.rank() > 0)
    return extreme_position(x, x.axis(c.integer("dim")), is_max, keeps);
  c.ignore({"dim"});
  return reshape(extreme_position(flatten(x), 0, is_max, true), c.result_sizes());
}

Results find_extreme(Call& c) {
  const bool is_max = c.name().ends_with("max");
  if (c.has("other")) {
    const Term a = c.term("self", c.dtype());
    const Term b = c.term("other", c.dtype());
    return is_max ? maximum(a, b) : minimum(a, b);
  }
  const Reduction r(c);
  Results results = extreme_over(r.x, r.span, is_max);
  if (c.results() == 2) results.push_back(find_extreme_position(c)[0]);
  return results;
}

Results find_spread(Call& c) {
  const Reduction r(c, in_double(c.self()));
  const Term mean = mean_over(r.x, r.kept);
  const Term deviation = r.x - mean;
  const Term correction =
      c.has("correction")
          ? c.term("correction", mean.dtype)
          : c.builder().constant(!c.has("unbiased") || c.flag("unbiased"), mean.dtype);
  const Term variance =
      sum_over(deviation * deviation, r.span) / maximum(r.span.count - correction, 0);
  Results results = c.name().starts_with("std") ? op("Sqrt", {variance}) : variance;
  if (c.results() == 2) results.push_back(r.finish(mean));
  return results;
}

Results find_norm(Call& c) {
  const Reduction r(c, is_complex(c.self()) ? c.self() : converted(c));
  const std::string_view name = c.name() == "norm" ? "p" : "ord";
  return norm_over(r.x, c.has(name) ? c.real(name) : 2, r.span);
}

Results log_sum_exp(Call& c) {
  const Reduction r(c);
  const Term most = reduce("ReduceMax", r.x, r.span.axes, true);
  const Term shift = where(is_infinite(most), 0, most);
  return r.finish(op("Log", {sum_over(op("Exp", {r.x - shift}), r.kept)}) + shift);
}

Results count_true(Call& c) {
  const Reduction r(c, c.self().to(at::kBool));
  if (c.name() == "count_nonzero") return sum_over(cast(r.x, at::kLong), r.span);
  // For all and any, an empty list of axes means none.
  if (c.has("dim") && c.integers("dim").empty()) return r.x;
  return c.name() == "all" ? ~any_over(~r.x, r.span) : any_over(r.x, r.span);
}

/// Runs an op along the axis `dim`, which a tensor without dimensions is given for it.
Results along_axis(Call& c, const Operand& x,
                   c10::function_ref<Results(const Operand&, int64_t)> compute) {
  const int64_t axis = x.axis(c.integer("dim"));
  if (x.rank() > 0) return compute(x, axis);
  Results results = compute({unsqueeze(x, {0}), {1}}, 0);
  for (Term& result : results) result = squeeze(result, {0});
  return results;
}

/// Gets the running results of the elements before, and those of the elements from there on.
using Combine = c10::function_ref<Results(const Results& earlier, const Results& later)>;

/// ONNX can accumulate only sums. This combines each element with the one 1, 2, 4 and so on before
/// it, as often as the longest axis needs.
Results scan(Results terms, const Operand& like, int64_t axis, Combine combine) {
  Builder& builder = *like.builder;
  const Term places = arange(builder, like.size(axis));
  const double longest = builder.range_of(like.size(axis)).second;
  for (int64_t distance = 1; static_cast<double>(distance) < longest; distance *= 2) {
    const Term is_first = less(places, distance);
    Results earlier;
    for (const Term& term : terms)
      earlier.push_back(gather(term, axis, where(is_first, places, places - distance)));
    const Results combined = combine(earlier, terms);
    for (size_t i = 0; i < terms.size(); ++i)
      terms[i] = where(unsqueeze(is_first, axes_after(axis, like.rank())), terms[i], combined[i]);
  }
  return terms;
}

Results accumulate(Call& c) {
  return along_axis(c, in_double(converted(c)), [&](const Operand& x, int64_t axis) -> Results {
    if (c.name() == "cumsum") return op("CumSum", {x, c.builder().scalar(axis)});
    return scan(x, x, axis, [&](const Results& a, const Results& b) -> Results {
      return c.name() == "cumprod" ? a[0] * b[0] : log_add_exp(a[0], b[0]);
    });
  });
}

Results multiply_all(Call& c) {
  const Reduction r(c);
  if (is_real(r.x)) return reduce("ReduceProd", r.x, r.span.axes, r.span.keeps_axes);
  return reduce_exactly(r.x, r.span, 1, [](const Operand& x, int64_t axis) {
    return scan(x, x, axis,
                [](const Results& a, const Results& b) -> Results { return a[0] * b[0]; })[0];
  });
}

/// Of equal extremes, and of NaNs, libtorch gives the position of the last.
Results accumulate_extreme(Call& c) {
  return along_axis(c, converted(c), [&](const Operand& x, int64_t axis) {
    const Term places =
        expand(unsqueeze(arange(c.builder(), x.size(axis)), axes_after(axis, x.rank())), x.sizes);
    return scan({x, places}, x, axis, [&](const Results& a, const Results& b) {
      const Term is_beyond = c.name() == "cummax" ? less(b[0], a[0]) : less(a[0], b[0]);
      const Term stays = (is_beyond | is_nan(a[0])) & ~is_nan(b[0]);
      return Results{where(stays, a[0], b[0]), where(stays, a[1], b[1])};
    });
  });
}

Results normalize_exponentials(Call& c) {
  c.ignore({"half_to_float"});
  return along_axis(c, converted(c), [&](const Operand& x, int64_t axis) -> Results {
    if (c.name().ends_with("log_softmax")) return log_softmax(x, axis);
    const Term result = op("Softmax", {x}, {{"axis", axis}});
    if (c.name() != "_safe_softmax") return result;
    return where(any_over(~(is_infinite(x) & less(x, 0)), x.span({axis}, true)), result, 0);
  });
}

Results sum_diagonal(Call& c) {
  const Operand x = converted(c);
  const Formula length = min(x.size(0), x.size(1));
  const Term places = arange(c.builder(), length) * (x.size(1) + 1);
  return total_over({gather(flatten(x), 0, places), {length}}, {{0}, length});
}

}  // namespace

Rules reduction_rules() {
  const Rules sums{
      {"sum",
       [](Call& c) {
         const Reduction r(c);
         return c.self().dtype == at::kBool ? sum_over(r.x, r.span) : total_over(r.x, r.span);
       }},
      {"mean", [](Call& c) { return mean_over(Reduction(c).x, Reduction(c).span); }},
      {"norm linalg_vector_norm", find_norm},
      {"trace", sum_diagonal},
      {"cumsum cumprod logcumsumexp", accumulate},
      {"all any count_nonzero", count_true},
  };
  const Rules others{
      {"prod", multiply_all},
      {"logsumexp", log_sum_exp},
      {"nansum",
       [](Call& c) {
         const Reduction r(c);
         return total_over({where(is_nan(r.x), 0, r.x), r.x.sizes}, r.span);
       }},
      {"max min amax amin", find_extreme},
      {"aminmax",
       [](Call& c) {
         const Reduction r(c);
         return Results{extreme_over(r.x, r.span, false), extreme_over(r.x, r.span, true)};
       }},
      {"argmax argmin", find_extreme_position},
      {"var std var_mean std_mean", find_spread},
      {"cummax cummin", accumulate_extreme},
      {"softmax _softmax _safe_softmax log_softmax _log_softmax", normalize_exponentials},
  };
  return joined({also_complex(sums), others});
}

}  // namespace blockgraph::detail::lowering
