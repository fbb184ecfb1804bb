#include "blockgraph/lazy/trace/reads.h"

#include <algorithm>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/shapes/probe.h"
#include "blockgraph/lazy/shapes/stand_ins.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/history.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

at::Tensor evaluate_for(Recorder& recorder, std::string_view action, const at::Tensor& lazy) {
  try {
    return recorder.evaluate(recorder.read(lazy));
  } catch (const NeedsData& cause) {
    throw NeedsData(
        fmt::format("{} {}. Trace with real tensors, use torch::where, or compute the value before "
                    "the call and pass it in.",
                    action, cause.what()));
  }
}

bool only_reads_indices(const c10::OperatorHandle& op) {
  return facts_of(op).has(Fact::kSizedByIndices) ||
         (facts_of(op).is("repeat_interleave") &&
          op.operator_name().overload_name == "self_Tensor");
}

/// MultiheadAttention compares its inputs only to share one projection between equal ones.
bool is_attentions_comparison(const Recorder& recorder) {
  const CallStack stack = recorder.call_stack();
  return runs_in(stack, "torch::nn::MultiheadAttentionImpl", "forward") ||
         runs_in(stack, "torch::nn::functional::detail", "multi_head_attention_forward") ||
         runs_in(stack, "torch::nn::functional", "multi_head_attention_forward");
}

}  // namespace

std::string needs_values(const c10::OperatorHandle& op) {
  const std::string_view name = short_op(op.operator_name().name);
  if (facts_of(op).is("set_")) {
    return "calls set_, which cannot be traced. Use copy_, or in place of torch::load, "
           "blockgraph::load_weights afterwards.";
  }
  if (facts_of(op).has(Fact::kGivesOpaque)) {
    return fmt::format(
        "calls {}, whose result is of a kind that cannot be lazy. Trace with real tensors, or call "
        "net(...).",
        name);
  }
  return fmt::format(
      "calls {}, whose result has a shape that depends on a tensor's values, which this trace does "
      "not have. Trace with real tensors, or call net(...). {}",
      name,
      facts_of(op).is("one_hot") ? "Pass the number of classes to avoid both."
      : facts_of(op).is("repeat_interleave")
          ? "Pass output_size to avoid both."
          : "Keep the shape fixed, with a mask and torch::where, to avoid both.");
}

bool is_read(const c10::OperatorHandle& op) {
  const auto& results = op.schema().returns();
  return results.size() == 1 && results[0].type()->str().find("Tensor") == std::string::npos &&
         !op.schema().is_mutable();
}

RunOnValues run_on_values(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  if (facts_of(op).is("set_")) throw NeedsData(needs_values(op));
  RunOnValues run;
  note_effects(op, stack, run.effects);
  std::vector<at::Tensor> values;
  for_each_tensor(stack, [&](const at::Tensor& lazy) {
    const bool needed = !only_reads_indices(op) || (!values.empty() && !lazy.is_floating_point());
    const bool can_be_zeros =
        !needed && has_lazy_form(lazy) && lazy.storage().nbytes() <= kMaxProbeBytes;
    at::Tensor& value = values.emplace_back();
    if (can_be_zeros) return;
    try {
      value = recorder.evaluate(recorder.read(lazy));
    } catch (const NeedsData&) {
      throw NeedsData(needs_values(op));
    }
    if (!has_lazy_form(value)) return;
    const RealOps real;
    value = over_storage(value, value.storage());
    if (op.schema().is_mutable() || !is_aten(op)) value = copy_with_storage(value);
    value = with_grad_like(value, GradFlags::of(lazy));
  });
  const RealOps real;
  std::optional<GeneratorGuard> generator;
  if (run.effects.random)
    generator.emplace(at::globalContext().defaultGenerator(result_device(op, stack)));
  try {
    const auto kernel = [&](Stack& own) {
      op.callBoxed(own);
      if (facts_of(op).has(Fact::kGivesLengths)) run.lengths = own.back().toTensor();
    };
    run_on_stand_ins(op, stack, StandIns::kZeros, kernel, values);
  } catch (const NeedsData&) {
    throw NeedsData(needs_values(op));
  }
  return run;
}

void answer_read(Recorder& recorder, const c10::OperatorHandle& op, Stack& stack) {
  NodeData guard{
      .kind = NodeData::Kind::kGuard, .op = op, .modes = Modes::current(), .read = "reads a value"};
  for_each_tensor(stack, [&](const at::Tensor& tensor) { recorder.read(tensor); });
  guard.arguments = describe_arguments(recorder.bindings, stack);

  std::optional<bool> assumed;
  if (facts_of(op).is("equal")) {
    const bool is_one = stack[0].toTensor().is_same(stack[1].toTensor());
    const bool fits = stack[0].toTensor().sizes().equals(stack[1].toTensor().sizes());
    const bool in_attention = fits && is_attentions_comparison(recorder);
    // Only NaN makes a tensor unequal to itself, and attention then computes the same in more
    // steps.
    if (!fits || (is_one && in_attention)) {
      stack = {fits};
      return;
    }
    if (recorder.assume_unequal && (is_one || in_attention)) assumed = is_one;
    guard.read = "gets an answer from equal()";
  }
  if (assumed) {
    guard.assumed = true;
    stack = {*assumed};
  } else {
    const std::string action = fmt::format("calls {}() on", short_op(op.operator_name().name));
    for (c10::IValue& argument : stack) {
      replace_tensors(argument,
                      [&](const at::Tensor& lazy) { return evaluate_for(recorder, action, lazy); });
    }
    const RealOps real;
    op.callBoxed(stack);
  }
  guard.expected = stack.front();
  recorder.emit(std::move(guard));
}

bool is_printing(Recorder& recorder, const c10::OperatorHandle& op) {
  return facts_of(op).is("to") && runs_in(recorder.call_stack(), "at", "print");
}

at::Tensor read_for_printing(Recorder& recorder, const c10::OperatorHandle& op,
                             const Stack& arguments) {
  const at::Tensor& lazy = arguments[0].toTensor();
  at::Tensor value = evaluate_for(recorder, "prints", lazy);
  Stack stack = arguments;
  {
    const RealOps real;
    value = value.clone();
    stack[0] = value;
    op.callBoxed(stack);
    stack[0] = stack[0].toTensor().clone(at::MemoryFormat::Contiguous);
  }
  // Unlike equal, allclose can take NaN for itself.
  NodeData guard =
      aten_node("allclose", "", {recorder.read(lazy), recorder.read(recorder.add_literal(value))},
                {0.0, 0.0, true});
  guard.kind = NodeData::Kind::kGuard;
  guard.expected = true;
  guard.read = "prints a tensor";
  recorder.emit(std::move(guard));
  return stack[0].toTensor();
}

bool continues_printing(const at::Tensor& printed, const c10::OperatorHandle& op, Stack& stack) {
  if (stack.empty() || !stack[0].isTensor() || !same_storage(printed, stack[0].toTensor()))
    return false;
  const RealOps real;
  op.callBoxed(stack);
  return true;
}

}  // namespace blockgraph::detail
