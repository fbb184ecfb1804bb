#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <string_view>
#include <vector>

#include "blockgraph/lazy/shapes/shape_rule.h"

namespace blockgraph::detail {

using Arguments = at::ArrayRef<c10::IValue>;
using Tensors = std::vector<at::Tensor>;

/// The user's rule for `op`, else a built-in one that applies to `arguments`, else null.
std::shared_ptr<const ShapeRule> find_rule(const c10::OperatorHandle& op, Arguments arguments);

/// The built-in rules. They are kept out of the dispatcher's Meta key, where they would collide
/// with Python's.
///
/// The rule of an op that libtorch composes from others runs above autograd and autocast, so it has
/// to get its results by calling ops that treat both as the composite does. The rule of a
/// functional op also serves its out= variant.
struct RuleTable {
  using Condition = bool (*)(Arguments);
  struct Entry {
    /// The op's name without "aten::", and with its overload after a dot.
    std::string_view op;
    ShapeRule rule;
    /// Says whether the rule applies to a call. If it is null, the rule always does.
    Condition applies;
  };

  void add(std::initializer_list<std::string_view> ops, const ShapeRule& rule,
           Condition applies = nullptr) {
    for (const std::string_view op : ops) entries.push_back({op, rule, applies});
  }

  std::vector<Entry> entries;
};

/// The condition of a rule that follows the CPU's kernel where other devices' differ.
inline bool on_cpu(Arguments arguments) { return arguments[0].toTensor().is_cpu(); }

/// Undefined for None.
inline at::Tensor tensor_or_none(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::Tensor();
}

/// The `count` values of an argument for which a single one may stand.
at::DimVector one_per_dimension(const c10::IValue& value, int64_t count, std::string_view name);

/// Throws as the kernels do that read `other` with the dtype of `tensor`.
void check_same_dtype(const at::Tensor& tensor, const at::Tensor& other);

/// What a TensorIterator would allocate for the tensors among `operands`.
at::Tensor elementwise(Arguments operands, at::ScalarType dtype);

/// The result of an aten op that is tagged pointwise. An `out` is not among the arguments.
at::Tensor pointwise_result(const c10::OperatorHandle& op, Arguments arguments);

/// All the rules that the functions below add.
RuleTable built_in_rules();
void add_cuda_rules(RuleTable& rules);
void add_layer_rules(RuleTable& rules);
void add_loss_rules(RuleTable& rules);
void add_pointwise_rules(RuleTable& rules);
void add_spatial_rules(RuleTable& rules);
void add_spectral_rules(RuleTable& rules);
void add_tensor_rules(RuleTable& rules);

}  // namespace blockgraph::detail
