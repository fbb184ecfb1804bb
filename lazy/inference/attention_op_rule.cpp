#include <ATen/Context.h>
#include <ATen/ops/where.h>

#include <cmath>

#include "blockgraph/lazy/inference/op_rules.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"

namespace blockgraph::detail {
namespace {

kernels::Attention::Operand operand_of(const at::Tensor& tensor) {
  kernels::Attention::Operand operand{tensor.const_data_ptr<float>()};
  std::ranges::copy(tensor.strides(), operand.strides.begin());
  return operand;
}

/// `mask` as numbers to add to scores of these `sizes`, or an undefined tensor if it does not fit.
at::Tensor additive(const at::Tensor& mask, at::IntArrayRef sizes) {
  if (!mask.is_cpu() || mask.layout() != at::kStrided || mask.is_nested() || mask.dim() < 2 ||
      mask.dim() == 3 || !at::is_expandable_to(mask.sizes(), sizes))
    return {};
  const at::Tensor numbers =
      mask.scalar_type() == at::kBool ? at::where(mask, 0.0, -INFINITY) : mask;
  return is_plain(numbers) ? numbers.expand(sizes) : at::Tensor();
}

}  // namespace

at::Tensor attention_rule(OpContext& c) {
  // With fewer queries, most lanes of a vector would be idle.
  constexpr int64_t kLeastQueries = 4;
  const at::Tensor& query = c.tensor(0);
  const at::Tensor& key = c.tensor(1);
  const at::Tensor& value = c.tensor(2);
  for (const at::Tensor* each : {&query, &key, &value}) {
    if (!is_plain(*each) || each->dim() != 4 || each->stride(3) != 1 ||
        each->size(0) != query.size(0) || each->size(3) != query.size(3) ||
        each->key_set().has(kUpperKey))
      return {};
  }
  kernels::Attention attention{query.size(0), query.size(1), query.size(2),
                               key.size(2),   query.size(3), query.size(1) / key.size(1)};
  attention.causal = c.arguments[5].toBool();
  // Eager's result has its heads side by side if it takes its flash kernel on such a query.
  const bool side_by_side = at::globalContext().userEnabledFlashSDP() && attention.heads > 1 &&
                            query.stride(1) == attention.width &&
                            query.stride(2) > query.stride(1) &&
                            query.stride(0) >= query.stride(2) * attention.queries;
  if (!side_by_side || attention.queries < kLeastQueries || key.sizes() != value.sizes() ||
      attention.group * key.size(1) != attention.heads ||
      (attention.group > 1 && !c.arguments[7].toBool()) || c.arguments[4].toDouble() != 0 ||
      (attention.causal && c.tensor(3).defined()))
    return {};
  at::Tensor mask;
  if (c.tensor(3).defined()) {
    mask = additive(c.tensor(3),
                    {attention.batch, attention.heads, attention.queries, attention.keys});
    if (!mask.defined()) return {};
    attention.mask = operand_of(mask);
  }
  attention.scale = static_cast<float>(
      c.arguments[6].toOptional<double>().value_or(1 / std::sqrt(attention.width)));
  attention.query = operand_of(query);
  attention.key = operand_of(key);
  attention.value = operand_of(value);

  const at::Tensor result =
      c.pending.empty({attention.batch, attention.queries, attention.heads, attention.width});
  if (!kernels::attend(attention, result.mutable_data_ptr<float>())) return {};
  return result.transpose_(1, 2);
}

}  // namespace blockgraph::detail
