// Rules for the ops that sort or search.

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Returns numbers that are in libtorch's order along `axis`. It puts NaN after infinity, and
/// engines put it anywhere. So where there is one, it takes the place of infinity, and that moves
/// down.
Term sort_keys(const Term& x, int64_t axis) {
  if (!is_real(x)) return x.dtype == at::kBool ? cast(x, at::kInt) : x;
  const double most = x.dtype == at::kDouble ? std::numeric_limits<double>::max()
                                             : std::numeric_limits<float>::max();
  const Term gives_way = any_over(is_nan(x), {{axis}, 0, true}) & less(most, x);
  return where(is_nan(x), kInfinity, where(gives_way, most, x));
}

/// Returns the values and the positions of the first `count` elements in sorted order.
Results sorted(const Operand& x, int64_t dim, const Formula& count, bool descending) {
  if (x.rank() == 0) return {x, x.builder->constant(0, at::kLong)};
  const Term places =
      top_positions({sort_keys(x, x.axis(dim)), x.sizes}, x.axis(dim), count, descending);
  return {op("GatherElements", {x, places}, {{"axis", x.axis(dim)}}), places};
}

Results find_kth(Call& c) {
  const Operand x = c.self();
  const int64_t axis = x.axis(c.integer("dim"));
  const Formula rank = c.size("k");
  Results results = sorted(x, axis, rank, /*descending=*/false);
  c.ignore({"keepdim"});
  for (Term& term : results) {
    if (x.rank() > 0) term = reshape(slice(term, axis, rank - 1, rank), c.result_sizes());
  }
  return results;
}

Results find_median(Call& c) {
  Operand x = c.self();
  const int64_t axis = c.has("dim") ? x.axis(c.integer("dim")) : 0;
  if (!c.has("dim") || x.rank() == 0) x = {flatten(x), {product(x.sizes)}};
  if (!c.has("dim") && is_real(x) && c.builder().may_be_zero(x.size(0))) {
    // The median of nothing is NaN, which sorts last and is counted as no number.
    x = {concat({x, filled(c.builder(), std::nan(""), x.dtype, {1})}, 0), x.sizes};
  }
  c.ignore({"keepdim"});
  const Term numbers = sum_over(cast(~is_nan(x), at::kLong), x.span({axis}, true));
  Term rank = maximum(numbers - 1, 0) / 2;
  if (c.name() == "median") rank = where(less(numbers, x.size(axis)), numbers, rank);
  const Formula count = c.has("dim") || !is_real(x) ? x.size(axis) : max(x.size(axis), 1);
  Results results = sorted(x, axis, count, /*descending=*/false);
  results.resize(c.results());
  for (Term& term : results)
    term = reshape(op("GatherElements", {term, rank}, {{"axis", axis}}), c.result_sizes());
  return results;
}

/// Halves the range in which each value lies, as libtorch does, until that is empty.
Results find_buckets(Call& c) {
  Builder& builder = c.builder();
  const std::string_view list = c.has("boundaries") ? "boundaries" : "sorted_sequence";
  const at::ScalarType dtype = c.promoted({"self", list});
  const Operand boundaries = c.tensor(list).to(dtype).to(widened(dtype));
  const Term values = wide(c.term("self", dtype));
  const bool from_right = c.flag("right") || (c.has("side") && c.text("side") == "right");
  c.ignore({"out_int32"});
  const Formula& length = boundaries.size(-1);
  // One more boundary gives a search that has ended something to read.
  Sizes last = boundaries.sizes;
  last.back() = 1;
  const Term padded =
      concat({boundaries, filled(builder, 0, values.dtype, last)}, boundaries.rank() - 1);
  Term low = filled(builder, 0, at::kLong, c.result_sizes());
  Term high = low + length;
  for (auto width = static_cast<int64_t>(builder.range_of(length).second); width > 0; width /= 2) {
    const Term middle = (low + high) / 2;
    const Term seen = boundaries.rank() == 1
                          ? gather(padded, 0, middle)
                          : op("GatherElements", {padded, middle}, {{"axis", -1}});
    const Term is_reached =
        from_right ? less(values, seen) : less(values, seen) | equal(values, seen);
    const Term goes_up = ~is_reached & less(low, high);
    low = where(goes_up, middle + 1, low);
    high = where(goes_up, high, middle);
  }
  return low;
}

Results find_among(Call& c) {
  c.ignore({"assume_unique"});
  const std::string_view what = c.has("elements") ? "elements" : "element";
  const std::string_view among = c.has("test_elements") ? "test_elements" : "test_element";
  const at::ScalarType dtype = c.promoted({what, among});
  const auto rank = std::ssize(c.result_sizes());
  const Term matches = equal(unsqueeze(c.term(what, dtype), {rank}), flatten(c.term(among, dtype)));
  const Term is_found = any_over(matches, {{rank}});
  return c.flag("invert") ? ~is_found : is_found;
}

}  // namespace

Rules sorting_rules() {
  return {
      {"median nanmedian", find_median},
      {"kthvalue", find_kth},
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
      {"bucketize searchsorted", find_buckets},
      {"isin", find_among},
  };
}

}  // namespace blockgraph::detail::lowering
