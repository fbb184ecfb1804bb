#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/inference/weight_store.h"

// Turns calls of ops into pending values.
namespace blockgraph::detail {

struct OpContext {
  PendingTensors& pending;
  WeightStore& weights;
  const c10::OperatorHandle& op;
  const Stack& arguments;
  /// Why a product is left to libtorch, as a clause.
  std::string_view obstacle;

  /// An undefined tensor for None.
  const at::Tensor& tensor(size_t position) const;
  /// Whether `tensor` has no data, since the store holds a smaller matrix in its place.
  bool is_held(const at::Tensor& tensor) const {
    return !pending.value_of(tensor) && weights.held(tensor) != nullptr;
  }
};

/// Returns the op's result, or an undefined tensor to leave the op to libtorch. That includes every
/// call with invalid arguments, so that the error is eager's.
using OpRule = at::Tensor (*)(OpContext& context);

/// Null for an op that always runs in libtorch.
OpRule rule_for(const c10::OperatorHandle& op);

/// Whether it is an ordinary float32 tensor on the CPU, with some elements.
bool is_plain(const at::Tensor& tensor);

struct NamedRule {
  KnownOp op;
  const char* overload;
  OpRule rule;
};
at::Tensor attention_rule(OpContext& c);
/// Linear layers, convolutions and pooling.
std::span<const NamedRule> layer_rules();
/// The elementwise ops that can follow those in one kernel.
std::span<const NamedRule> step_rules();

/// `input` after one more step.
PendingValue::Ptr after_step(PendingValue::Ptr input, kernels::Step step,
                             std::vector<float> constants = {});
/// The elements of a plain tensor.
std::vector<float> floats_of(const at::Tensor& tensor);

}  // namespace blockgraph::detail
