#pragma once

#include "blockgraph/lazy/onnx/numerics.h"

namespace blockgraph::detail::lowering {

/// A term with its sizes, as a rule gets a tensor argument.
struct Operand : Term {
  Sizes sizes;

  int64_t rank() const { return std::ssize(sizes); }
  /// Returns the position of an axis that may be counted from the end.
  int64_t axis(int64_t dim) const { return c10::maybe_wrap_dim(dim, rank()); }
  const Formula& size(int64_t dim) const { return sizes[axis(dim)]; }
  /// Returns the sizes of the axes from `first` up to `end`.
  Sizes sizes_between(int64_t first, int64_t end) const {
    return {sizes.begin() + first, sizes.begin() + end};
  }
  Operand to(at::ScalarType type) const { return {cast(*this, type), sizes}; }
  /// Returns some axes of it, which must not be counted from the end.
  Span span(const Axes& axes, bool keeps_axes = false) const {
    Formula count = 1;
    for (const int64_t each : axes) count = count * sizes[each];
    return {axes, count, keeps_axes};
  }
};

/// Returns the running results of `x` along `axis`.
using Accumulate = c10::function_ref<Term(const Operand& x, int64_t axis)>;
/// Reduces as the last of the running results, which begin at `neutral`. Engines' own reductions
/// take integers through floating point, where large ones are rounded and none wraps around.
Term reduce_exactly(Operand x, const Span& span, int64_t neutral, Accumulate accumulate);
/// Is `sum_over`, but exact for all integers.
Term total_over(const Operand& x, const Span& span);

/// Multiplies batches of matrices, and vectors, as libtorch's matmul does.
Term matrix_product(Operand a, Operand b);

/// Returns the positions of the `count` largest or smallest elements along `axis`, in their order.
Term top_positions(const Operand& x, int64_t axis, const Formula& count, bool largest);

/// Pads `x` by `amounts`, which has all beginnings and then all ends, and may be negative. `mode`
/// begins as one of libtorch's does. `value` is for constant padding, and empty for zeros.
Term padded(const Operand& x, const Sizes& amounts, std::string_view mode, const Term& value);

}  // namespace blockgraph::detail::lowering
