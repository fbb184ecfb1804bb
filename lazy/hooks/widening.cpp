#include "blockgraph/lazy/hooks/widening.h"

#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

bool has_16_bits(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
}

bool has_any(const auto& values, const auto& is_wanted) {
  bool found = false;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found |= is_wanted(tensor); });
  return found;
}

/// Rounds what an op reads to the `dtype` of the tensor that it writes to, as most such ops demand.
void narrow_operands(Stack& stack, const Effects& effects, at::ScalarType dtype) {
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) {
      const auto is_it = [&](const at::Tensor& written) { return written.is_same(tensor); };
      return tensor.scalar_type() == at::kFloat && std::ranges::none_of(effects.written, is_it)
                 ? tensor.to(dtype)
                 : tensor;
    });
  }
}

bool is_declared_view(const c10::OperatorHandle& op, const Stack& stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  for (size_t i = 0; i < formals.size(); ++i) {
    if (formals[i].alias_info() != nullptr && has_any(stack[i], has_16_bits)) return true;
  }
  return false;
}

}  // namespace

bool has_float32(const Stack& stack) {
  return has_any(stack,
                 [](const at::Tensor& tensor) { return tensor.scalar_type() == at::kFloat; });
}

void run_widened(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) {
  if (!has_any(stack, has_16_bits) || is_set_data(op)) return run();
  const OpFacts facts = facts_of(op);
  Effects effects;
  note_effects(op, stack, effects);
  if (const auto written = std::ranges::find_if(effects.written, has_16_bits);
      written != effects.written.end()) {
    if (facts.is_aten() && !is_elementwise(op))
      narrow_operands(stack, effects, written->scalar_type());
    return run();
  }
  if (const auto dtype = op.schema().argumentIndexWithName("dtype");
      dtype && facts.has(Fact::kTakesOptions)) {
    if (stack[*dtype].isNone()) stack[*dtype] = at::kFloat;
    return run();
  }
  if (is_declared_view(op, stack) || (facts.has(Fact::kMayReturnInput) && !effects.random))
    return run();

  Stack given = stack;
  c10::SmallVector<at::Tensor, 4> copies;
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) {
      return has_16_bits(tensor) ? copies.emplace_back(tensor.to(at::kFloat)) : tensor;
    });
  }
  run();
  // Some ops return a view although their schema does not say so, as `unsafe_chunk` does.
  const auto is_of_a_copy = [&](const at::Tensor& result) {
    return std::ranges::any_of(copies,
                               [&](const at::Tensor& copy) { return share_memory(copy, result); });
  };
  if (effects.random || !effects.written.empty() || !has_any(stack, is_of_a_copy)) return;
  stack = std::move(given);
  run();
}

}  // namespace blockgraph::detail
