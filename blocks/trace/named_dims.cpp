#include "blockgraph/blocks/trace/named_dims.h"

#include <algorithm>
#include <range/v3/view/transform.hpp>

#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Returns what `lazy_tensor` was given for this tensor, or null if that named no dimension.
const NamedShape* named_shape_of(const at::Tensor& tensor) {
  const LazyState* state = lazy_state(tensor);
  return state != nullptr ? state->named.get() : nullptr;
}

/// Returns tensors like these without a history, which are lazy unless it `keeps_data`. One that is
/// there twice stays one tensor, and one that has no lazy form stays as it is.
std::vector<at::Tensor> twins_of(const std::vector<at::Tensor>& originals, bool keeps_data) {
  const RealOps real;
  std::unordered_map<const at::TensorImpl*, at::Tensor> made;
  std::vector<at::Tensor> tensors = originals;
  for (at::Tensor& tensor : tensors) {
    if (!has_lazy_form(tensor)) continue;
    at::Tensor& twin = made[tensor.unsafeGetTensorImpl()];
    if (!twin.defined()) {
      twin = with_grad_like(
          keeps_data ? over_storage(tensor, tensor.storage()) : lazy_like(tensor, tensor.device()),
          GradFlags::of(tensor));
      if (!keeps_data) lazy_state(twin)->session = 0;
    }
    tensor = twin;
  }
  return tensors;
}

}  // namespace

std::shared_ptr<const NamedDims> NamedDims::of(const Example& example) {
  const Leaves arguments = example.invoke(std::vector<int64_t>(example.integers.size())).arguments;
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
  named.check_bounds();
  named.example_ = example;
  return std::make_shared<const NamedDims>(std::move(named));
}

void NamedDims::release_tensors(bool keeps_data) const {
  std::vector<at::Tensor> twins = twins_of(example_.invoke({}).arguments.tensors, keeps_data);
  example_.set_tensors(twins);
}

std::shared_ptr<const NamedDims> NamedDims::fixed_at(const Point& point) const {
  NamedDims fixed;
  fixed.example_.invoke = [named = *this, point](auto /*integers*/) {
    return named.call_at(point);
  };
  fixed.example_.captures = captures();
  return std::make_shared<const NamedDims>(std::move(fixed));
}

size_t NamedDims::add(const Dim& dim) {
  const size_t position = std::ranges::find(dims_, dim.name(), &Dim::name) - dims_.begin();
  if (position == dims_.size()) dims_.push_back(dim);
  Dim& known = dims_[position];
  if (range_text(known) != range_text(dim)) {
    fail("trace: one dimension named {} goes {}, and another {}. Rename one, or use one for both.",
         dim.name(), range_text(known), range_text(dim));
  }
  for (const DimBound& bound : dim.bounds()) known = known.where(bound);
  return position;
}

void NamedDims::check_bounds() const {
  for (const Dim& dim : dims_) {
    for (const DimBound& bound : dim.bounds()) {
      for (const DimSum::Product& product : bound.sum.products()) {
        for (const std::string& name : product.names)
          position_of(name, fmt::format("trace: {} cannot be checked", bound_text(bound)));
      }
    }
  }
  if (const DimBound* bound = broken_bound(dims_, smallest_point(dims_))) {
    fail("trace: {} does not hold even for {}. Raise its limit, or lower the ranges.",
         bound_text(*bound), point_text(dims_, smallest_point(dims_)));
  }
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
          "traced: {} is {} in {}, but {} in {}. Trace with two dimensions if they may differ, or "
          "call net(...).",
          dim.name(), point[d], *first_uses[d], value, argument);
    }
    if (!dim.contains(value)) {
      fail("traced: {} is {} in {}, but was traced {}. Trace with a wider range, or call net(...).",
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
      fail("traced: {} stands for {}, and so must be an integer.", integer.name,
           integer.dim.name());
    take(position_of(integer.dim.name(), "traced"), *value, integer.name);
  }
  if (const DimBound* bound = broken_bound(dims_, point)) {
    fail(
        "traced: the call has {}, but was traced for {}. Trace with a higher limit, or call "
        "net(...).",
        point_text(dims_, point), bound_text(*bound));
  }
  return point;
}

Point NamedDims::point_of(const DimValues& values, std::string_view operation) const {
  Point point = smallest_point(dims_);
  for (const auto& [name, value] : values) {
    const size_t d = position_of(name, operation);
    if (!dims_[d].contains(value))
      fail("{}: {} is {}, but was traced {}.", operation, name, value, range_text(dims_[d]));
    point[d] = value;
  }
  if (const DimBound* bound = broken_bound(dims_, point))
    fail("{}: this was traced for {}, which {} breaks.", operation, bound_text(*bound),
         point_text(dims_, point));
  for (size_t d = 0; d < dims_.size(); ++d) {
    if (!values.contains(dims_[d].name())) point[d] = highest_value(dims_, point, d);
  }
  return point;
}

Invocation NamedDims::call_at(const Point& point, bool all_lazy) const {
  std::vector<int64_t> integers;
  for (const NamedInteger& integer : example_.integers)
    integers.push_back(point[position_of(integer.dim.name(), "trace")]);
  Invocation call = example_.invoke(integers);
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
  if (all_lazy) call.arguments.tensors = twins_of(call.arguments.tensors, /*keeps_data=*/false);
  return call;
}

}  // namespace blockgraph::detail
