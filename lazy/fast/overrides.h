#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "blockgraph/lazy/fast/operands.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"

// Puts blockgraph's kernels in the place of libtorch's, wherever FastKernels are on. An override
// has the parameters of its op, and returns nothing to leave the op to libtorch. It does so for all
// invalid arguments too, so that the error is eager's.
namespace blockgraph::detail {

using OptionalTensor = std::optional<at::Tensor>;
using TwoTensors = std::tuple<at::Tensor, at::Tensor>;
using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

inline at::Tensor empty_floats(at::IntArrayRef sizes) {
  return at::Tensor(at::detail::empty_cpu(sizes, at::kFloat));
}
/// These return null for an undefined tensor.
inline const float* floats_in(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<float>() : nullptr;
}
inline float* room_in(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.mutable_data_ptr<float>() : nullptr;
}

/// Returns a tensor in bfloat16 as floats, and any other as it is.
inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 ? tensor.to(at::kFloat) : tensor;
}

inline bool is_contiguous_float(const at::Tensor& tensor) {
  return is_plain_float(tensor) && tensor.is_contiguous();
}
/// Whether `tensor` is undefined, or contiguous floats of these `sizes`.
inline bool is_absent_or(const at::Tensor& tensor, at::IntArrayRef sizes) {
  return !tensor.defined() || (is_contiguous_float(tensor) && tensor.sizes() == sizes);
}

inline bool makes_node(const at::Tensor& argument) {
  return argument.defined() && argument.requires_grad();
}
inline bool makes_node(const OptionalTensor& argument) { return argument && makes_node(*argument); }
inline bool makes_node(const auto& /*argument*/) { return false; }

template <class Op, auto kOverride, class Schema = Op::schema>
struct Override;

// NOLINTBEGIN(performance-unnecessary-value-param): a kernel has exactly its op's parameters.
template <class Op, auto kOverride, class Result, class... Args>
struct Override<Op, kOverride, Result(Args...)> {
  /// Stands in for a kernel below autograd, whose graph thus stays libtorch's own.
  static Result as_kernel(c10::DispatchKeySet keys, Args... args) {
    keys = keys &
           c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
    if (keys.highestPriorityTypeId() == c10::DispatchKey::CPU && FastKernels::are_on()) {
      if (c10::GradMode::is_enabled() && (makes_node(args) || ...))
        FastKernels::extend_to_last_node();
      if (std::optional<Result> result = kOverride(args...)) return *std::move(result);
    }
    return Op::redispatch(keys, args...);
  }

  /// Stands in for an op that libtorch composes of others, and so makes its own nodes.
  template <auto kComposite>
  static Result as_composite(c10::DispatchKeySet keys, Args... args) {
    if (!keys.has(kLowerKey) && FastKernels::are_on() &&
        !at::autocast::is_autocast_enabled(at::kCPU)) {
      if (std::optional<Result> result = kOverride(args...)) return *std::move(result);
    }
    return kComposite(args...);
  }

  static std::string name() {
    const std::string overload = Op::overload_name;
    return Op::name + (overload.empty() ? "" : "." + overload);
  }
};
// NOLINTEND(performance-unnecessary-value-param)

/// The `library` must be for BackendSelect, which every op passes on its way to the CPU's kernel,
/// and on which libtorch has kernels only for factories.
template <class Op, auto kOverride>
void override_kernel(torch::Library& library) {
  using Own = Override<Op, kOverride>;
  library.impl(Own::name().c_str(), TORCH_FN(Own::as_kernel));
}

/// The `library` must be for AutogradCPU.
template <class Op, auto kOverride, auto kComposite>
void override_composite(torch::Library& library) {
  using Own = Override<Op, kOverride>;
  library.impl(Own::name().c_str(), TORCH_FN(Own::template as_composite<kComposite>));
}

}  // namespace blockgraph::detail
