#pragma once

#include "blockgraph/lazy/onnx/terms.h"

// Functions that ONNX lacks, or that engines compute with less care than libtorch. These keep their
// relative accuracy for tiny and huge arguments, and treat infinities and NaN as libtorch does.
namespace blockgraph::detail::lowering {

Term absolute(const Term& x);
Term is_nan(const Term& x);
Term is_infinite(const Term& x);
/// Is also true for -0.0.
Term sign_bit(const Term& x);
Term truncated(const Term& x);

Term exp_minus_one(const Term& x);
Term log_one_plus(const Term& x);
/// Is log(1 + exp(x)).
Term soft_plus(const Term& x);
Term logistic(const Term& x);
Term log_add_exp(const Term& a, const Term& b);
Term error_function(const Term& x);
Term complementary_error(const Term& x);
Term hypotenuse(const Term& a, const Term& b);
Term arc_tangent(const Term& y, const Term& x);

struct Division {
  Term quotient, remainder;
};
/// Rounds the quotient towards zero, or with `floors` downwards. Integers stay exact.
Division divide_with_remainder(const Term& a, const Term& b, bool floors);

/// Some axes of a tensor, over which to reduce it.
struct Span {
  Axes axes;
  /// The number of elements that go into each result.
  Formula count;
  bool keeps_axes = false;
};

Term sum_over(const Term& x, const Span& span);
Term mean_over(const Term& x, const Span& span);
/// Returns the largest or the smallest element, which is NaN if any is.
Term extreme_over(const Term& x, const Span& span, bool largest);
Term any_over(const Term& mask, const Span& span);
Term log_softmax(const Term& x, int64_t axis);
Term norm_over(const Term& x, double order, const Span& span);
/// Returns the position of the first such element along `axis`.
Term extreme_position(const Term& x, int64_t axis, bool largest, bool keeps_axis);

}  // namespace blockgraph::detail::lowering
