#include "blockgraph/lazy/defer/conversion.h"

#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"

namespace blockgraph::detail {
namespace {

/// Answers `to` on a deferred tensor with one over a converted copy of its whole storage.
bool convert(const c10::OperatorHandle& op, Stack& stack) {
  if (!facts_of(op).is("to")) return false;
  const at::Tensor self = stack[0].toTensor();
  const LazyState* state = lazy_state(self);
  if (state == nullptr || !state->recipe) return false;
  at::ScalarType dtype = self.scalar_type();
  at::Device device = self.device();
  for (size_t i = 1; i < stack.size(); ++i) {
    const std::string& name = op.schema().arguments()[i].name();
    if (stack[i].isNone()) continue;
    if (name == "dtype") dtype = stack[i].toScalarType();
    if (name == "device") device = resolved(stack[i].toDevice());
    if (name == "other" ||
        (name == "memory_format" && stack[i].toMemoryFormat() != at::MemoryFormat::Preserve))
      return false;
  }
  if (dtype == self.scalar_type() && device == self.device()) return false;

  Recipe& recipe = *state->recipe;
  Recipe::Entry entry = recipe.storages.at(state->recipe_storage);
  entry.tensors.clear();
  entry.conversions.push_back({self.scalar_type(), dtype, device});
  const at::Storage storage = make_lazy_storage(
      self.storage().nbytes() / self.itemsize() * c10::elementSize(dtype), device);
  poison(storage, kDeferred);
  at::Tensor result = over_storage(make_lazy(self.sizes(), self.strides(), dtype, device), storage);
  result.unsafeGetTensorImpl()->set_storage_offset(self.storage_offset());
  entry.tensors.emplace_back(result.getIntrusivePtr());
  LazyState& converted = *lazy_state(storage);
  converted.recipe = state->recipe;
  converted.recipe_storage = recipe.graph.writers.size() + recipe.storages.size();
  recipe.storages[converted.recipe_storage] = std::move(entry);
  let_convert(result);
  const bool has_history =
      self.requires_grad() && at::GradMode::is_enabled() && result.is_floating_point();
  stack = {with_grad_like(result, {has_history, /*leaf=*/false})};
  return true;
}

}  // namespace

void let_convert(const at::Tensor& deferred) {
  set_fallback_sink(&convert);
  add_upper_key(*deferred.unsafeGetTensorImpl());
}

}  // namespace blockgraph::detail
