#include "blockgraph/lazy/onnx/terms.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "blockgraph/lazy/onnx/operators.h"

namespace blockgraph::detail::lowering {
namespace {

const Term& first_term(Inputs inputs) {
  const auto* found = std::ranges::find_if(inputs, [](const Input& input) {
    const auto* term = std::get_if<Term>(&input.value);
    return term != nullptr && *term;
  });
  TORCH_INTERNAL_ASSERT(found != inputs.end());
  return std::get<Term>(found->value);
}

std::vector<Term> resolve(Inputs inputs) {
  const Term& first = first_term(inputs);
  std::vector<Term> terms;
  for (const Input& input : inputs) {
    if (const auto* number = std::get_if<at::Scalar>(&input.value)) {
      terms.push_back(first.builder->constant(*number, first.dtype));
    } else if (const auto* formula = std::get_if<Formula>(&input.value)) {
      terms.push_back(first.builder->scalar(*formula, first.dtype));
    } else if (const auto* list = std::get_if<Sizes>(&input.value)) {
      terms.push_back(first.builder->list(*list));
    } else {
      terms.push_back(std::get<Term>(input.value));
    }
  }
  while (!terms.back()) terms.pop_back();
  return terms;
}

bool are_booleans(const Input& a, const Input& b) { return first_term({a, b}).dtype == at::kBool; }

}  // namespace

std::vector<Term> ops_as(const std::vector<at::ScalarType>& dtypes, std::string_view type,
                         Inputs inputs, const OnnxAttributes& attributes) {
  return add_operator(type, resolve(inputs), attributes, dtypes);
}

Term op_as(at::ScalarType dtype, std::string_view type, Inputs inputs,
           const OnnxAttributes& attributes) {
  return ops_as({dtype}, type, inputs, attributes)[0];
}

Term op(std::string_view type, Inputs inputs, const OnnxAttributes& attributes) {
  return op_as(first_term(inputs).dtype, type, inputs, attributes);
}

Term operator+(const Input& a, const Input& b) {
  return op(are_booleans(a, b) ? "Or" : "Add", {a, b});
}
Term operator-(const Input& a, const Input& b) { return op("Sub", {a, b}); }
Term operator*(const Input& a, const Input& b) {
  return op(are_booleans(a, b) ? "And" : "Mul", {a, b});
}
Term operator/(const Input& a, const Input& b) { return op("Div", {a, b}); }
Term operator&(const Term& a, const Term& b) { return op("And", {a, b}); }
Term operator|(const Term& a, const Term& b) { return op("Or", {a, b}); }
Term operator-(const Term& x) { return op("Neg", {x}); }
Term operator~(const Term& x) { return op("Not", {x}); }

Term less(const Input& a, const Input& b) {
  if (!are_booleans(a, b)) return op_as(at::kBool, "Less", {a, b});
  const std::vector<Term> terms = resolve({a, b});
  return ~terms[0] & terms[1];
}

Term equal(const Input& a, const Input& b) { return op_as(at::kBool, "Equal", {a, b}); }

Term where(const Term& condition, const Input& a, const Input& b) {
  const std::vector<Term> terms = resolve({a, b});
  // ONNX Runtime has no Where for booleans.
  if (are_booleans(a, b)) return (condition & terms[0]) | (~condition & terms[1]);
  return op_as(terms[0].dtype, "Where", {condition, terms[0], terms[1]});
}

// ONNX Runtime 1.24 compares only the lower halves of two int64 in Max, Min and Clip.
Term maximum(const Input& a, const Input& b) {
  if (first_term({a, b}).dtype == at::kLong) return where(less(a, b), b, a);
  return op(are_booleans(a, b) ? "Or" : "Max", {a, b});
}
Term minimum(const Input& a, const Input& b) {
  if (first_term({a, b}).dtype == at::kLong) return where(less(b, a), b, a);
  return op(are_booleans(a, b) ? "And" : "Min", {a, b});
}

at::ScalarType widened(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
}

Term cast(const Term& x, at::ScalarType dtype) {
  if (!x || x.dtype == dtype) return x;
  if (is_complex(x)) {
    const auto [real, imaginary] = x.builder->parts(x);
    if (dtype == at::kBool) return cast(real, dtype) | cast(imaginary, dtype);
    if (!at::isComplexType(dtype)) return cast(real, dtype);
    const at::ScalarType part = c10::toRealValueType(dtype);
    return x.builder->complex(cast(real, part), cast(imaginary, part));
  }
  if (at::isComplexType(dtype)) {
    const Term real = cast(x, c10::toRealValueType(dtype));
    return x.builder->complex(real,
                              op("Expand", {x.builder->constant(0, real.dtype), shape_of(x)}));
  }
  // OpenVINO's Cast gives false for NaN and for the lowest integer.
  if (dtype == at::kBool) return ~equal(x, 0);
  // A conversion that loses nothing is undone by going back to its source.
  const auto [maker, source] = x.builder->maker(x);
  if (maker == "Cast" && source.dtype == dtype && at::promote_types(dtype, x.dtype) == x.dtype &&
      is_real(source) == is_real(x))
    return source;
  return x.builder->node("Cast", {&x, 1}, {{"to", onnx_element_type(dtype)}}, {&dtype, 1})[0];
}

Term from_pairs(const Term& x, int64_t rank) {
  return x.builder->complex(gather(x, rank, x.builder->scalar(0)),
                            gather(x, rank, x.builder->scalar(1)));
}

Term to_pairs(const Term& x, int64_t rank) {
  const auto [real, imaginary] = x.builder->parts(x);
  return concat({unsqueeze(real, {rank}), unsqueeze(imaginary, {rank})}, rank);
}

Term shape_of(const Term& x) { return op_as(at::kLong, "Shape", {x}); }

Term reshape(const Term& x, Sizes sizes) {
  const auto varies = [](const Formula& size) { return !size.constant(); };
  const auto is_unknown = [&](const Formula& size) { return !x.builder->knows(size); };
  // With -1 for the only size that varies, the shape is a constant, which runtimes optimize better.
  if (std::ranges::count(sizes, Formula(0)) == 0) {
    if (std::ranges::count_if(sizes, varies) == 1) std::ranges::replace_if(sizes, varies, -1);
    if (std::ranges::count_if(sizes, is_unknown) == 1)
      std::ranges::replace_if(sizes, is_unknown, -1);
  }
  if (std::ranges::count(sizes, Formula(-1)) > 0) return op("Reshape", {x, sizes});
  return op("Reshape", {x, sizes}, {{"allowzero", 1}});
}

Term flatten(const Term& x) { return op("Reshape", {x, Sizes{-1}}); }

Term squeeze(const Term& x, const Axes& axes) {
  return axes.empty() ? x : op("Squeeze", {x, as_sizes(axes)});
}

Term unsqueeze(const Term& x, const Axes& axes) {
  return axes.empty() ? x : op("Unsqueeze", {x, as_sizes(axes)});
}

Term permute(const Term& x, const Axes& order) {
  return std::ranges::is_sorted(order) ? x : op("Transpose", {x}, {{"perm", order}});
}

Term move_axis(const Term& x, int64_t rank, int64_t from, int64_t to) {
  Axes order = axes_between(0, rank);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Term expand(const Term& x, const Sizes& sizes) {
  // ONNX Runtime removes an Expand from the size 1 to the fixed size 0.
  if (std::ranges::count(sizes, Formula(0)) > 0)
    return cast(x.builder->node("ConstantOfShape", std::array{x.builder->list(sizes)}, {},
                                std::array{at::kFloat})[0],
                x.dtype);
  return sizes.empty() ? x : op("Expand", {x, sizes});
}

Term slice(const Term& x, int64_t axis, const Formula& start, const Formula& end,
           const Formula& step) {
  return op("Slice", {x, Sizes{start}, Sizes{end}, Sizes{axis}, Sizes{step}});
}

Term gather(const Term& x, int64_t axis, const Term& indices) {
  return op("Gather", {x, indices}, {{"axis", axis}});
}

Term overwrite(const Term& x, const Sizes& sizes, const Term& places, const Term& contents) {
  return reshape(op("ScatterElements", {flatten(x), flatten(places), flatten(contents)}), sizes);
}

Term concat(const std::vector<Term>& parts, int64_t axis) {
  if (parts.size() == 1) return parts[0];
  return add_operator("Concat", parts, {{"axis", axis}}, {parts[0].dtype})[0];
}

Term reduce(std::string_view type, const Term& x, const Axes& axes, bool keeps_axes) {
  constexpr int64_t kAxesAreInputs = 18;
  if (axes.empty()) return x;
  if (x.builder->opset() < kAxesAreInputs && type != "ReduceSum")
    return op(type, {x}, {{"axes", axes}, {"keepdims", int64_t{keeps_axes}}});
  return op(type, {x, as_sizes(axes)}, {{"keepdims", int64_t{keeps_axes}}});
}

Term positions_of_true(const Term& mask) {
  return op_as(at::kLong, "NonZero", {cast(mask, at::kBool)});
}

Term arange(const Term& count) { return op("Range", {0, count, 1}); }

Term arange(Builder& builder, const Formula& count) { return arange(builder.scalar(count)); }

Term positions(Builder& builder, const Sizes& sizes) {
  const Term flat = arange(builder, product(sizes));
  return sizes.size() == 1 ? flat : reshape(flat, sizes);
}

Term filled(Builder& builder, const at::Scalar& value, at::ScalarType dtype, const Sizes& sizes) {
  return expand(builder.constant(value, dtype), sizes);
}

Axes axes_between(int64_t first, int64_t end) {
  Axes axes(std::max<int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Formula product(std::span<const Formula> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Formula(1), std::multiplies());
}

}  // namespace blockgraph::detail::lowering
