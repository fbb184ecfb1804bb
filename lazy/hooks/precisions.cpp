#include "blockgraph/lazy/hooks/precisions.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "blockgraph/lazy/hooks/widening.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local Precisions* innermost_precisions = nullptr;
thread_local bool is_serving = false;

constexpr auto kNoAutocast = at::ScalarType::Undefined;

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
  const Precisions* outer = innermost_precisions;
  const bool follows_outer =
      outer != nullptr && outer->is_mixed_ && modes.autocast == outer->between_ops_;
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
  is_mixed_ = is_mixed;
  follows_outer_ = follows_outer;
  narrows_ = is_mixed && std::ranges::any_of(table->precisions, [](const auto& precision) {
               return precision == at::kBFloat16 || precision == at::kHalf;
             });
}

Precisions::~Precisions() {
  if (!modes_) return;
  innermost_precisions = outer_;
  // The casts would go stale at the next optimizer step.
  if (cached_ != of_caller_) at::autocast::clear_cache();
}

Precisions::Autocast Precisions::autocast_for(std::optional<at::ScalarType> precision) const {
  if (!precision) return follows_outer_ ? outer_->of_op_ : of_caller_;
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
  of_op_ = autocast_for(precision);
  // The op belongs to another wrapped model, which has precisions of its own.
  if (innermost_precisions != this) return run();
  Modes modes = Modes::current();
  for (size_t i = 0; i < of_op_.size(); ++i) {
    if (modes.autocast[i] == between_ops_[i]) modes.autocast[i] = of_op_[i];
  }
  prepare_cache(modes.autocast);
  const ModesGuard guard(modes);
  const auto restore = c10::make_scope_exit(
      [this, was = std::exchange(current_, precision.value_or(at::kFloat))] { current_ = was; });
  const bool is_in_float32 =
      modes.autocast == of_op_ && modes.autocast_on(result_device(op, stack)) == kNoAutocast;
  // A model's own 16-bit weights give no reason to widen a block that has no precision.
  if (is_in_float32 && (precision || narrows_ || has_float32(stack)))
    return run_widened(op, stack, run);
  run();
}

at::ScalarType Precisions::current() {
  return innermost_precisions != nullptr ? innermost_precisions->current_ : at::kFloat;
}

Precisions::Serving::Serving() : was_serving_(std::exchange(is_serving, true)) {}
Precisions::Serving::~Serving() { is_serving = was_serving_; }

}  // namespace blockgraph::detail
