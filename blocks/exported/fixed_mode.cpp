#include "blockgraph/blocks/exported/fixed_mode.h"

#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::inline exported {

void FixedMode::see(const c10::FunctionSchema& op,
                    c10::function_ref<std::optional<c10::IValue>(size_t)> constant_at) {
  if (!op.name().starts_with("aten::")) return;
  std::optional<bool> trains;
  draws_ |= op.name().starts_with("aten::bernoulli") || op.name().starts_with("aten::rand");
  if (op.name() == "aten::_native_batch_norm_legit_no_training") trains = false;
  bool has_statistics = op.name().find("norm") == std::string::npos;
  for (size_t position = 0; const c10::Argument& formal : op.arguments()) {
    const std::string& name = formal.name();
    const std::optional<c10::IValue> value = constant_at(position++);
    if (name == "running_mean") has_statistics = !value || !value->isNone();
    if (!value) continue;
    if (value->isBool() && (name == "train" || name == "training" || name == "use_input_stats"))
      trains = value->toBool();
    if (name == "p" && value->isDouble() && value->toDouble() == 0) return;
    if (name == "dropout_p" && value->isDouble() && value->toDouble() > 0) trains = true;
  }
  // A norm without running statistics uses the batch's in both modes.
  if (!trains || !has_statistics) return;
  (*trains ? training_op_ : evaluating_op_) = op.name();
  updates_statistics_ |= *trains && op.name().find("norm") != std::string::npos;
  training_ = !training_op_.empty();
}

void FixedMode::set(bool training) {
  const std::string_view asked = training ? "train" : "eval";
  const std::string& shown_by = training_op_.empty() ? evaluating_op_ : training_op_;
  if (!shown_by.empty() && training != training_) {
    fail(
        "{0}: this model was {1} in {2} mode, which is built into ops such as {3}. In Python, call "
        "{0}() before it is {1}. Inside a model of your own, call {0}() on the other modules.{4}",
        asked, verb_, training ? "eval" : "train", shown_by,
        training ? " If only those layers were frozen, leave this call out." : "");
  }
  training_ = training;
  const bool may_still_draw = draws_ && !training;
  if ((training_op_.empty() != evaluating_op_.empty() && !may_still_draw) ||
      has_warned_.test_and_set())
    return;
  log(LogLevel::kWarnings, "{}: this changes no op, since the model runs as it was {}. {}", asked,
      verb_,
      may_still_draw     ? "It goes on drawing random numbers."
      : shown_by.empty() ? "Its ops do not show in which mode that was."
                         : "Some of its layers were in eval mode then, and stay so.");
}

}  // namespace blockgraph::detail::inline exported
