#pragma once

#include "blockgraph/lazy/fast/operands.h"
#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/inference/pending.h"
#include "blockgraph/lazy/inference/weight_store.h"

// Turns calls of ops into pending values.
namespace blockgraph::detail {

/// The obstacle of an op that gains only where it follows one of these kernels.
inline constexpr std::string_view kNothingToJoin = "its input comes from libtorch";

/// The most terms that a sum in a smaller precision may have, so that integers cannot overflow.
inline constexpr int64_t kMostTerms = 65536;

struct OpContext {
  using Value = PendingValue::Ptr;

  PendingTensors& pending;
  WeightStore& weights;
  const c10::OperatorHandle& op;
  const Stack& arguments;
  /// The op's position in the call's log.
  size_t number = 0;
  /// What products and convolutions compute in. It is float32 where the processor has no
  /// instructions for the block's precision.
  at::ScalarType precision = at::kFloat;
  /// Why the op is left to libtorch, as a clause.
  std::string_view obstacle = "no kernel takes these arguments";
  /// The op's results after the first.
  c10::SmallVector<at::Tensor, 2> more;

  /// Returns an undefined tensor for None.
  const at::Tensor& tensor(size_t position) const;
  /// Whether it is a float32 tensor on the CPU, with some elements and nothing special about it.
  /// That includes a matrix which has no data since the store holds a smaller one.
  static bool is_float(const at::Tensor& tensor);
  /// Whether kernels can read `tensor`. If not, this sets the obstacle.
  bool can_read(const at::Tensor& tensor);
  /// The same, for a tensor that must have these `sizes` unless it is undefined.
  bool can_read_optional(const at::Tensor& tensor, at::IntArrayRef sizes);
  at::Tensor decline(std::string_view why) { return obstacle = why, at::Tensor(); }

  /// Returns a value that this `kernel` computes.
  Value make(const char* name, at::IntArrayRef sizes, PendingValue::Inputs inputs,
             PendingValue::Kernel kernel,
             PendingValue::Kind kind = PendingValue::Kind::kKernel) const;
  /// Returns `input` after one more step.
  Value after(Value input, const kernels::Step& step, Value operand = nullptr) const;
  /// Returns `input` after a step with one number of `tensor` for each index of dimension `dim`. If
  /// `tensor` is undefined, there is no step.
  Value after_per_channel(Value input, int64_t dim, kernels::Step::Kind kind,
                          const at::Tensor& tensor) const;
  /// Returns the op's result, which has these `strides`, or by default contiguous ones. If the op
  /// works in place, that is its first argument, which must be pending.
  at::Tensor emit(const Value& value, at::IntArrayRef strides = {}) const;
};

/// Returns the op's result, or an undefined tensor to leave the op to libtorch. That includes every
/// call with invalid arguments, so that the error is eager's.
using OpRule = at::Tensor (*)(OpContext& context);

/// Returns null for an op that always runs in libtorch.
OpRule rule_for(const c10::OperatorHandle& op);

struct NamedRule {
  KnownOp op;
  const char* overload;
  OpRule rule;
};
/// Linear layers, matrix products and attention.
std::span<const NamedRule> product_rules();
/// Convolutions and pooling.
std::span<const NamedRule> window_rules();
/// Norms over rows, softmax, means and `cat`.
std::span<const NamedRule> row_rules();
std::span<const NamedRule> recurrent_rules();
/// The elementwise ops that can follow any of those in one kernel.
std::span<const NamedRule> step_rules();

/// Returns the strides of a tensor in this `format`, or none if that is the contiguous one.
at::DimVector strides_in(at::MemoryFormat format, at::IntArrayRef sizes);

}  // namespace blockgraph::detail
