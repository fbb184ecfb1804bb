#include "blockgraph/lazy/hooks/precisions.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local Precisions* innermost_precisions = nullptr;
thread_local bool is_serving = false;

constexpr auto kNoAutocast = at::ScalarType::Undefined;

bool has_16_bits(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBFloat16 || tensor.scalar_type() == at::kHalf;
}

/// Gives an op in float32 a float32 copy of each 16-bit tensor that it only reads.
void widen_operands(const c10::OperatorHandle& op, Stack& stack) {
  bool has_any = false;
  for_each_tensor(stack, [&](const at::Tensor& tensor) { has_any |= has_16_bits(tensor); });
  if (!has_any || is_set_data(op) || facts_of(op).has(Fact::kTakesOptions)) return;
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  // A view keeps its dtype, and an op that writes to a 16-bit tensor may need operands like that.
  bool keeps_dtype = false;
  for (size_t i = 0; i < formals.size(); ++i) {
    if (formals[i].alias_info() == nullptr) continue;
    for_each_tensor(stack[i],
                    [&](const at::Tensor& tensor) { keeps_dtype |= has_16_bits(tensor); });
  }
  for (size_t i = 0; i < formals.size() && !keeps_dtype; ++i) {
    replace_tensors(stack[i], [](const at::Tensor& tensor) {
      return has_16_bits(tensor) ? tensor.to(at::kFloat) : tensor;
    });
  }
}

void require_no_grad(const BlockLabel& label) {
  if (label.config->precision() != at::kChar || !c10::GradMode::is_enabled()) return;
  fail(
      "precision: {} computes in int8, which has no gradients. Call optimize_for_inference(net), "
      "or make this call under torch::NoGradGuard.",
      display_path(label.path, label.class_name));
}

}  // namespace

Precisions::Precisions(const ModuleIndex& index, const HookTable* table) {
  const std::optional<at::ScalarType> of_root = index.labels.front()->config->precision();
  const bool is_mixed = table != nullptr && table->mixes_precisions();
  if (!of_root && !is_mixed) return;
  for (size_t b = 0; b < (is_mixed ? index.labels.size() : 1); ++b)
    require_no_grad(*index.labels[b]);
  Modes modes = Modes::current();
  std::ranges::replace(modes.autocast, at::kFloat, kNoAutocast);
  cached_ = of_caller_ = modes.autocast;
  modes.autocast = autocast_for(of_root);
  prepare_cache(modes.autocast);
  // Forward finds autocast on between all ops, if only to float32. So it shows when forward itself
  // turns autocast off, as well as when it turns it on.
  if (is_mixed) std::ranges::replace(modes.autocast, kNoAutocast, at::kFloat);
  between_ops_ = modes.autocast;
  modes_.emplace(modes);
  current_ = of_root.value_or(at::kFloat);
  outer_ = std::exchange(innermost_precisions, this);
}

Precisions::~Precisions() {
  if (!modes_) return;
  innermost_precisions = outer_;
  // The casts would go stale at the next optimizer step.
  if (cached_ != of_caller_) at::autocast::clear_cache();
}

Precisions::Autocast Precisions::autocast_for(std::optional<at::ScalarType> precision) const {
  if (!precision) return of_caller_;
  if (precision == at::kFloat || precision == at::kChar) return {kNoAutocast, kNoAutocast};
  return {is_serving && precision == at::kBFloat16 ? kNoAutocast : *precision, *precision};
}

void Precisions::prepare_cache(const Autocast& autocast) {
  constexpr Autocast kOff{kNoAutocast, kNoAutocast};
  if (autocast == kOff || autocast == cached_) return;
  if (std::exchange(cached_, autocast) != kOff) at::autocast::clear_cache();
}

void Precisions::around(const c10::OperatorHandle& op, Stack& stack,
                        std::optional<at::ScalarType> precision, c10::function_ref<void()> run) {
  // The op belongs to another wrapped model, which has precisions of its own.
  if (innermost_precisions != this) return run();
  Modes modes = Modes::current();
  const Autocast of_block = autocast_for(precision);
  for (size_t i = 0; i < of_block.size(); ++i) {
    if (modes.autocast[i] == between_ops_[i]) modes.autocast[i] = of_block[i];
  }
  prepare_cache(modes.autocast);
  const ModesGuard guard(modes);
  const auto restore = c10::make_scope_exit(
      [this, was = std::exchange(current_, precision.value_or(at::kFloat))] { current_ = was; });
  if (modes.autocast == of_block && modes.autocast_on(result_device(op, stack)) == kNoAutocast)
    widen_operands(op, stack);
  run();
}

at::ScalarType Precisions::current() {
  return innermost_precisions != nullptr ? innermost_precisions->current_ : at::kFloat;
}

Precisions::Serving::Serving() : was_serving_(std::exchange(is_serving, true)) {}
Precisions::Serving::~Serving() { is_serving = was_serving_; }

}  // namespace blockgraph::detail
