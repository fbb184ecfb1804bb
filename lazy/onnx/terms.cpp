#include "blockgraph/lazy/onnx/terms.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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
  return first_term(inputs).builder->node(type, resolve(inputs), attributes, dtypes);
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
Term operator-(const Term& x) { return x.dtype == at::kByte ? 0 - x : op("Neg", {x}); }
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

Term maximum(const Input& a, const Input& b) {
  return op(are_booleans(a, b) ? "Or" : "Max", {a, b});
}
Term minimum(const Input& a, const Input& b) {
  return op(are_booleans(a, b) ? "And" : "Min", {a, b});
}

Term truncated_quotient(const Term& a, const Term& b) {
  if (!at::isFloatingType(a.dtype)) return (a - op("Mod", {a, b}, {{"fmod", 1}})) / b;
  const Term quotient = a / b;
  return where(less(quotient, 0), op("Ceil", {quotient}), op("Floor", {quotient}));
}

Term cast(const Term& x, at::ScalarType dtype) {
  return !x || x.dtype == dtype ? x : op_as(dtype, "Cast", {x}, {{"to", onnx_element_type(dtype)}});
}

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
  return parts[0].builder->node("Concat", parts, {{"axis", axis}}, {&parts[0].dtype, 1})[0];
}

Term reduce(std::string_view type, const Term& x, const Axes& axes, bool keeps_axes) {
  return axes.empty() ? x : op(type, {x, as_sizes(axes)}, {{"keepdims", int64_t{keeps_axes}}});
}

Term vector_norm(const Term& x, double order, const Axes& axes, bool keeps_axes) {
  const auto by = [&](std::string_view type, const Term& term) {
    return reduce(type, term, axes, keeps_axes);
  };
  const Term size = op("Abs", {x});
  if (order == 0) return by("ReduceSum", cast(~equal(x, 0), x.dtype));
  if (order == 1 || axes.empty()) return by("ReduceSum", size);
  if (order == 2) return by("ReduceL2", x);
  if (std::isinf(order)) return by(order > 0 ? "ReduceMax" : "ReduceMin", size);
  return op("Pow", {by("ReduceSum", op("Pow", {size, order})), 1 / order});
}

Term arange(Builder& builder, const Formula& count) {
  return op("Range", {0, builder.scalar(count), 1});
}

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
