// Rules for the ops that write at the positions that a tensor holds.

#include <algorithm>

#include "blockgraph/lazy/onnx/indexing.h"

namespace blockgraph::detail::lowering {
namespace {

Axes inverse(const Axes& order) {
  Axes axes(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) axes[order[i]] = i;
  return axes;
}

/// Engines combine neither booleans nor numbers of 16 bits.
Term combinable(const Term& x) { return x.dtype == at::kBool ? cast(x, at::kInt) : wide(x); }

Results put_at_indices(Call& c) {
  const Operand x = c.self();
  const Operand values = c.tensor("values").to(x.dtype);
  const bool adds = c.flag("accumulate");
  c.ignore({"unsafe"});
  const std::vector<Operand> indices = c.tensors("indices");
  const Operand& mask = indices.back();
  const auto is_given = [](const Operand& index) { return bool(index); };
  if (std::ranges::count_if(indices, is_given) == 1 && mask && mask.dtype == at::kBool &&
      product(values.sizes) == 1) {
    const int64_t after = x.rank() - (std::ssize(indices) - 1) - mask.rank();
    const Term value = reshape(values, {});
    return where(unsqueeze(mask, axes_between(-after, 0)), adds ? x + value : value, x);
  }
  const Indexing indexing(c);
  const Axes order = indexing.result_order();
  // The values may have more axes than what they replace, if those have the size 1.
  const Term trimmed = squeeze(values, axes_between(0, values.rank() - std::ssize(order)));
  const Term updates = permute(op("Expand", {trimmed, shape_of(indexing.read())}), inverse(order));
  const Term rows = permute(x, indexing.order);
  const Term result =
      adds ? op("ScatterND", {combinable(rows), indexing.tuples, combinable(updates)},
                {{"reduction", "add"}})
           : op("ScatterND", {rows, indexing.tuples, updates});
  return permute(result, inverse(indexing.order));
}

/// Writes `updates` into `x`, in the way that the op's name or its argument `reduce` says.
Term scatter_as_asked(Call& c, const Operand& x, int64_t axis, const Term& places,
                      const Term& updates) {
  static const std::map<std::string, std::string> names{
      {"add", "add"},  {"sum", "add"},  {"mean", "add"}, {"multiply", "mul"},
      {"prod", "mul"}, {"amax", "max"}, {"amin", "min"}};
  const auto scatter = [&](const Term& into, const Term& from, const std::string& how) {
    return op("ScatterElements", {into, places, from}, {{"axis", axis}, {"reduction", how}});
  };
  if (!c.has("reduce") && !c.name().ends_with("_add")) return scatter(x, updates, "none");
  const std::string asked = c.has("reduce") ? c.text("reduce") : "add";
  const std::string& how = names.at(asked);
  const bool includes_self = !c.has("include_self") || c.flag("include_self");
  const Term from = combinable(updates);
  const auto like_updates = [&](int64_t number, at::ScalarType dtype) {
    return op("Expand", {c.builder().constant(number, dtype), shape_of(places)});
  };
  Term start = combinable(x);
  // Any one of the updates is as good a start for an extreme as none.
  const bool is_extreme = how == "max" || how == "min";
  if (!includes_self)
    start =
        scatter(start, is_extreme ? from : like_updates(how == "mul" ? 1 : 0, from.dtype), "none");
  const Term result = scatter(start, from, how);
  const auto count = [&](const Term& counted) {
    return scatter(filled(c.builder(), 0, at::kInt, x.sizes), counted, "add");
  };
  if (is_extreme && is_real(x))
    return where(less(0, count(cast(is_nan(from), at::kInt))) | is_nan(start), std::nan(""),
                 result);
  if (asked != "mean") return result;
  const Term counts = count(like_updates(1, at::kInt));
  const Term divisor = cast(includes_self ? counts + 1 : maximum(counts, 1), result.dtype);
  if (!at::isIntegralType(result.dtype, /*includeBool=*/true)) return result / divisor;
  return divide_with_remainder(result, divisor, /*floors=*/true).quotient;
}

Results scatter(Call& c) {
  const Operand x = with_an_axis(c.self());
  const Operand index = with_an_axis(as_indices(c));
  Term updates;
  if (c.has("src")) {
    const Operand source = with_an_axis(c.tensor("src"));
    updates = source.sizes == index.sizes ? Term(source)
                                          : op("Slice", {source, Sizes(x.rank(), 0), index.sizes});
  } else {
    updates = expand(c.term("value", x.dtype), index.sizes);
  }
  return shaped_as_result(c, scatter_as_asked(c, x, x.axis(c.integer("dim")), index, updates));
}

/// Writes whole slices along an axis, as index_copy does.
Results scatter_slices(Call& c) {
  const Operand x = with_an_axis(c.self());
  const int64_t axis = x.axis(c.integer("dim"));
  const Operand index = with_an_axis(as_indices(c));
  Sizes sizes = x.sizes;
  sizes[axis] = index.size(0);
  Term updates = c.term(c.has("source") ? "source" : "value", x.dtype);
  if (c.has("alpha") && !c.is("alpha", 1))
    updates = wide(updates) * c.term("alpha", widened(x.dtype));
  const Term places = expand(unsqueeze(index, axes_after(axis, x.rank())), sizes);
  return shaped_as_result(c, scatter_as_asked(c, x, axis, places, expand(updates, sizes)));
}

Results scatter_by_mask(Call& c) {
  const Sizes sizes = c.result_sizes();
  const Term mask = flatten(expand(c.term("mask", at::kBool), sizes));
  // The count of the mask so far is a position in the source, after an element that is put first.
  const Term counts = op("CumSum", {cast(mask, at::kLong), c.builder().scalar(0)});
  const Term source =
      concat({filled(c.builder(), 0, c.dtype(), {1}), flatten(c.tensor("source"))}, 0);
  return reshape(where(mask, gather(source, 0, counts), flatten(expand(c.self(), sizes))), sizes);
}

Results put_at_positions(Call& c) {
  const Term x = flatten(c.self());
  const Term places = flatten(as_indices(c));
  const Term source = flatten(c.tensor("source"));
  return reshape(c.flag("accumulate")
                     ? op("ScatterElements", {combinable(x), places, combinable(source)},
                          {{"reduction", "add"}})
                     : op("ScatterElements", {x, places, source}),
                 c.result_sizes());
}

}  // namespace

Rules scatter_rules() {
  return keeping_dtype(also_complex({
      {"index_put _index_put_impl _unsafe_index_put", put_at_indices},
      {"index_copy index_add index_fill index_reduce", scatter_slices},
      {"scatter scatter_add scatter_reduce", scatter},
      {"masked_scatter", scatter_by_mask},
      {"put", put_at_positions},
  }));
}

}  // namespace blockgraph::detail::lowering
