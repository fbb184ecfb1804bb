#include "blockgraph/blocks/named_dims.h"

#include <algorithm>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns what `lazy_tensor` was given for this tensor, or null if that named no dimension.
const NamedShape* named_shape_of(const at::Tensor& tensor) {
  const LazyState* state = lazy_state(tensor);
  return state != nullptr ? state->named.get() : nullptr;
}

}  // namespace

std::shared_ptr<const NamedDims> NamedDims::of(const Example& example, const Leaves& arguments) {
  NamedDims named;
  for (size_t t = 0; t < arguments.tensors.size(); ++t) {
    const at::Tensor& tensor = arguments.tensors[t];
    const NamedShape* shape = named_shape_of(tensor);
    if (shape == nullptr) continue;
    if (!tensor.sizes().equals(shape->type.sizes) ||
        !tensor.strides().equals(shape->type.strides)) {
      fail(
          "trace: {} is a view of a tensor with named dimensions, and so has lost them. Give "
          "lazy_tensor the sizes of the view, or take the view inside the traced function.",
          arguments.names[t]);
    }
    for (size_t axis = 0; axis < shape->sizes.size(); ++axis) {
      if (const auto* dim = std::get_if<Dim>(&shape->sizes[axis].value))
        named.sizes_.push_back({named.add(*dim), t, axis});
    }
  }
  for (const NamedInteger& integer : example.integers) named.add(integer.dim);
  if (named.dims_.empty()) return nullptr;
  named.example_ = example;
  return std::make_shared<const NamedDims>(std::move(named));
}

size_t NamedDims::add(const Dim& dim) {
  const size_t position = std::ranges::find(dims_, dim.name(), &Dim::name) - dims_.begin();
  if (position == dims_.size()) dims_.push_back(dim);
  if (dims_[position] != dim) {
    fail("trace: one dimension named {} goes {}, and another {}. Rename one, or use one for both.",
         dim.name(), range_text(dims_[position]), range_text(dim));
  }
  return position;
}

bool NamedDims::is_named(std::string_view constant) const {
  return std::ranges::count(example_.integers, constant, &NamedInteger::name) > 0;
}

size_t NamedDims::position_of(std::string_view name, std::string_view operation) const {
  const auto found = std::ranges::find(dims_, name, &Dim::name);
  if (found == dims_.end()) {
    fail("{}: this trace has no dimension named {:?}. It has {}.", operation, name,
         fmt::join(dims_ | ranges::views::transform(&Dim::name), ", "));
  }
  return found - dims_.begin();
}

Point NamedDims::point_of(const Leaves& arguments) const {
  Point point(dims_.size());
  std::vector<const std::string*> first_uses(dims_.size());
  const auto take = [&](size_t d, int64_t value, const std::string& argument) {
    const Dim& dim = dims_[d];
    if (first_uses[d] != nullptr && value != point[d]) {
      fail(
          "replay: {} is {} in {}, but {} in {}. Trace with two dimensions if they may differ, or "
          "call net(...).",
          dim.name(), point[d], *first_uses[d], value, argument);
    }
    if (!dim.contains(value)) {
      fail("replay: {} is {} in {}, but was traced {}. Trace with a wider range, or call net(...).",
           dim.name(), value, argument, range_text(dim));
    }
    point[d] = value;
    first_uses[d] = &argument;
  };
  for (const Use& use : sizes_)
    take(use.dim, arguments.tensors[use.tensor].sizes()[use.axis], arguments.names[use.tensor]);
  for (const NamedInteger& integer : example_.integers) {
    const auto given = std::ranges::find(arguments.constants, integer.name, &Constant::name);
    const auto* value =
        given != arguments.constants.end() ? std::any_cast<int64_t>(&given->value) : nullptr;
    if (value == nullptr)
      fail("replay: {} stands for {}, and so must be an integer.", integer.name,
           integer.dim.name());
    take(position_of(integer.dim.name(), "replay"), *value, integer.name);
  }
  return point;
}

Point NamedDims::point_of(const DimValues& values, std::string_view operation) const {
  Point point = largest_point(dims_);
  for (const auto& [name, value] : values) {
    const size_t d = position_of(name, operation);
    if (!dims_[d].contains(value))
      fail("{}: {} is {}, but was traced {}.", operation, name, value, range_text(dims_[d]));
    point[d] = value;
  }
  return point;
}

Invocation NamedDims::call_at(const Point& point) const {
  for (const NamedInteger& integer : example_.integers)
    *integer.value = point[position_of(integer.dim.name(), "trace")];
  Invocation call = example_.invoke();
  // A tensor that was given twice stays one tensor.
  std::unordered_map<const at::TensorImpl*, at::Tensor> made;
  for (at::Tensor& tensor : call.arguments.tensors) {
    const NamedShape* shape = named_shape_of(tensor);
    if (shape == nullptr) continue;
    at::Tensor& sized = made[tensor.unsafeGetTensorImpl()];
    if (!sized.defined()) {
      at::DimVector sizes(tensor.sizes());
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (const auto* dim = std::get_if<Dim>(&shape->sizes[axis].value))
          sizes[axis] = point[position_of(dim->name(), "trace")];
      }
      sized = lazy_tensor(sizes, shape->options.requires_grad(tensor.requires_grad()));
    }
    tensor = sized;
  }
  return call;
}

}  // namespace blockgraph::detail
