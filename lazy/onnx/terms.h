#pragma once

#include "blockgraph/lazy/onnx/builder.h"

// Writes ONNX graphs as expressions. Each function adds nodes to the builder of its first term.
namespace blockgraph::detail::lowering {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// An input of a node. A number or a formula becomes a scalar with the dtype of the first term
/// beside it, and a list of formulas becomes a vector of int64.
struct Input {
  // NOLINTBEGIN(google-explicit-constructor): a braced list mixes them.
  Input(const Term& term) : value(term) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Input(Number number) : value(std::in_place_type<at::Scalar>, number) {}
  Input(const Formula& formula) : value(formula) {}
  Input(const Sizes& list) : value(list) {}
  // NOLINTEND(google-explicit-constructor)
  std::variant<Term, at::Scalar, Formula, Sizes> value;
};
using Inputs = std::initializer_list<Input>;

/// Adds a node with one output, which has the dtype of the first term among `inputs`.
Term op(std::string_view type, Inputs inputs, const OnnxAttributes& attributes = {});
Term op_as(at::ScalarType dtype, std::string_view type, Inputs inputs,
           const OnnxAttributes& attributes = {});
/// Adds a node with an output of each of `dtypes`.
std::vector<Term> ops_as(const std::vector<at::ScalarType>& dtypes, std::string_view type,
                         Inputs inputs, const OnnxAttributes& attributes = {});

// On booleans, + and * are "or" and "and", as in libtorch.
Term operator+(const Input& a, const Input& b);
Term operator-(const Input& a, const Input& b);
Term operator*(const Input& a, const Input& b);
Term operator/(const Input& a, const Input& b);
Term operator&(const Term& a, const Term& b);
Term operator|(const Term& a, const Term& b);
Term operator-(const Term& x);
Term operator~(const Term& x);

Term less(const Input& a, const Input& b);
Term equal(const Input& a, const Input& b);
/// One of `a` and `b` must be a term.
Term where(const Term& condition, const Input& a, const Input& b);
Term maximum(const Input& a, const Input& b);
Term minimum(const Input& a, const Input& b);
Term cast(const Term& x, at::ScalarType dtype);
/// Returns float for the dtypes of 16 bits, in which libtorch stores numbers but does not compute.
at::ScalarType widened(at::ScalarType dtype);
inline Term wide(const Term& x) { return cast(x, widened(x.dtype)); }
inline bool is_real(const Term& x) { return at::isFloatingType(x.dtype); }
inline bool is_complex(const Term& x) { return at::isComplexType(x.dtype); }

/// These turn a last axis of two reals into `rank` axes of complex numbers, and back.
Term from_pairs(const Term& x, int64_t rank);
Term to_pairs(const Term& x, int64_t rank);

/// Returns the sizes that `x` has when the file runs.
Term shape_of(const Term& x);
Term reshape(const Term& x, Sizes sizes);
Term flatten(const Term& x);
Term squeeze(const Term& x, const Axes& axes);
Term unsqueeze(const Term& x, const Axes& axes);
Term permute(const Term& x, const Axes& order);
/// Moves one axis of a tensor with `rank` of them.
Term move_axis(const Term& x, int64_t rank, int64_t from, int64_t to);
Term expand(const Term& x, const Sizes& sizes);
Term slice(const Term& x, int64_t axis, const Formula& start, const Formula& end,
           const Formula& step = 1);
Term gather(const Term& x, int64_t axis, const Term& indices);
/// Returns `x`, which has `sizes`, with `contents` at the row-major positions `places`.
Term overwrite(const Term& x, const Sizes& sizes, const Term& places, const Term& contents);
Term concat(const std::vector<Term>& parts, int64_t axis);
/// Applies a reduction such as "ReduceSum". Over no axes, it returns `x`.
Term reduce(std::string_view type, const Term& x, const Axes& axes, bool keeps_axes);
/// Returns the positions of the true elements, as [axes of the mask, their number].
Term positions_of_true(const Term& mask);

/// Returns the numbers from 0 up to `count`, as int64.
Term arange(Builder& builder, const Formula& count);
Term arange(const Term& count);
/// Returns a tensor of these sizes in which each element is its own row-major position.
Term positions(Builder& builder, const Sizes& sizes);
Term filled(Builder& builder, const at::Scalar& value, at::ScalarType dtype, const Sizes& sizes);

/// Returns the numbers from `first` up to `end`.
Axes axes_between(int64_t first, int64_t end);
Formula product(std::span<const Formula> sizes);
/// Returns the axes that make a vector broadcast along `axis` of a tensor with `rank` axes.
inline Axes axes_after(int64_t axis, int64_t rank) { return axes_between(1, rank - axis); }
inline Sizes as_sizes(const Axes& numbers) { return {numbers.begin(), numbers.end()}; }

}  // namespace blockgraph::detail::lowering
