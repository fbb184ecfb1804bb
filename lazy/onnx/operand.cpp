#include "blockgraph/lazy/onnx/operand.h"

#include <algorithm>

namespace blockgraph::detail::lowering {

Term reduce_exactly(Operand x, const Span& span, int64_t neutral, Accumulate accumulate) {
  for (const int64_t axis : span.axes) {
    Sizes sizes = x.sizes;
    sizes[axis] = 1;
    if (x.builder->may_be_zero(x.size(axis))) {
      x.sizes[axis] = x.size(axis) + 1;
      x = {concat({x, filled(*x.builder, neutral, x.dtype, sizes)}, axis), x.sizes};
    }
    x = {slice(accumulate(x, axis), axis, -1, std::numeric_limits<int32_t>::max()), sizes};
  }
  return span.keeps_axes ? Term(x) : squeeze(x, span.axes);
}

Term total_over(const Operand& x, const Span& span) {
  if (is_real(x) || is_complex(x)) return sum_over(x, span);
  return reduce_exactly(x, span, 0, [](const Operand& terms, int64_t axis) {
    return op("CumSum", {terms, terms.builder->scalar(axis)});
  });
}

// ONNX Runtime gives a wrong product of a transpose and a vector, does not broadcast the left
// factor to an empty batch, and stops the process or writes nothing for empty matrices. So a side
// that may be empty gets a line of zeros.
Term matrix_product(Operand a, Operand b) {
  const Axes row = a.rank() == 1 ? Axes{-2} : Axes{};
  const Axes column = b.rank() == 1 ? Axes{-1} : Axes{};
  if (!row.empty()) a = {unsqueeze(a, row), {1, a.size(0)}};
  if (!column.empty()) b = {unsqueeze(b, column), {b.size(0), 1}};
  const int64_t more_terms{a.builder->may_be_zero(a.size(-1))};
  const int64_t more_columns{b.rank() > 2 && a.builder->may_be_zero(b.size(-1))};
  const int64_t more_rows{b.rank() > 2 && a.builder->may_be_zero(a.size(-2))};
  const auto with_zeros = [](const Operand& x, int64_t rows, int64_t columns) {
    Sizes extra(2 * x.rank() - 2, 0);
    extra.insert(extra.end(), {rows, columns});
    return padded(x, extra, "constant", {});
  };
  Term left = with_zeros(a, more_rows, more_terms);
  Sizes batch = b.sizes_between(0, b.rank() - 2);
  if (a.builder->may_be_zero(product(batch)) && a.sizes_between(0, a.rank() - 2) != batch) {
    batch.insert(batch.end(), {1, 1});
    left = op("Expand", {left, batch});
  }
  Term result = op("MatMul", {left, with_zeros(b, more_terms, more_columns)});
  if (more_rows > 0) result = slice(result, -2, 0, -1);
  return squeeze(squeeze(more_columns == 0 ? result : slice(result, -1, 0, -1), row), column);
}

// ONNX Runtime's TopK stops the process if there is no row. So an axis that may be empty gets one
// more.
Term top_positions(const Operand& x, int64_t axis, const Formula& count, bool largest) {
  Sizes extra(2 * x.rank(), 0);
  for (int64_t other = 0; other < x.rank(); ++other)
    extra[x.rank() + other] = int64_t{other != axis && x.builder->may_be_zero(x.size(other))};
  Term places =
      ops_as({x.dtype, at::kLong}, "TopK", {padded(x, extra, "constant", {}), Sizes{count}},
             {{"axis", axis}, {"largest", int64_t{largest}}})[1];
  for (int64_t other = 0; other < x.rank(); ++other) {
    if (extra[x.rank() + other] == 1) places = slice(places, other, 0, -1);
  }
  return places;
}

Term padded(const Operand& x, const Sizes& amounts, std::string_view mode, const Term& value) {
  Builder& builder = *x.builder;
  if (std::ranges::count(amounts, Formula(0)) == std::ssize(amounts)) return x;
  const bool is_constant = mode.starts_with("cons");
  const bool reflects = mode.starts_with("refl");
  const bool wraps = mode.starts_with("circ");
  const auto may_crop = [&](const Formula& amount) { return builder.range_of(amount).first < 0; };
  if (!wraps && std::ranges::none_of(amounts, may_crop))
    return op("Pad", {x, amounts, value},
              {{"mode", is_constant ? "constant"
                        : reflects  ? "reflect"
                                    : "edge"}});
  // Engines differ in what a negative amount does, and older ones do not wrap.
  Term result = x;
  Sizes added = amounts;
  for (Formula& amount : added) amount = max(amount, 0);
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const Formula& before = amounts[axis];
    const Formula& after = amounts[axis + x.rank()];
    if (before == 0 && after == 0) continue;
    const Formula start = max(0 - before, 0);
    const Formula end = x.size(axis) + min(after, 0);
    const Formula last = x.size(axis) - 1;
    const Term wanted = arange(builder, x.size(axis) + before + after) - before;
    if (is_constant) {
      result = slice(result, axis, start, end);
    } else if (wraps) {
      result = gather(result, axis, op("Mod", {wanted - start, max(end - start, 1)}) + start);
    } else {
      result = gather(
          result, axis,
          reflects ? last - absolute(last - absolute(wanted)) : maximum(minimum(wanted, last), 0));
    }
  }
  return is_constant ? padded({result, x.sizes}, added, mode, value) : result;
}

}  // namespace blockgraph::detail::lowering
