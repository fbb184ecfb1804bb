#include "blockgraph/lazy/inference/engine.h"

#include <ATen/autocast_mode.h>

#include "blockgraph/lazy/hooks/precisions.h"
#include "blockgraph/lazy/inference/op_rules.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr std::string_view kNoKernel = "there is no kernel for it";

/// Whether the op can only return views of its arguments, and so needs no data.
bool only_views(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const OpFacts facts = facts_of(op);
  return !schema.is_mutable() && !schema.returns().empty() &&
         schema.returns()[0].alias_info() != nullptr && !facts.has(Fact::kMayReturnInput) &&
         !facts.has(Fact::kReshapes);
}

}  // namespace

at::ScalarType Engine::usable(at::ScalarType precision) {
  using Element = kernels::Matrix::Element;
  if (precision != at::kBFloat16 && precision != at::kChar) return at::kFloat;
  if (kernels::can_multiply(precision == at::kChar ? Element::kQuads : Element::kPairs))
    return precision;
  note(fmt::format(
           "the kernels have no {} instructions for this processor, so they compute in float32.",
           precision_name(precision)),
       LogLevel::kWarnings);
  return at::kFloat;
}

void Engine::note(const std::string& reason, LogLevel level) {
  const std::scoped_lock lock(mutex_);
  if (noted_.insert(reason).second) log(level, "optimize_for_inference: {}", reason);
}

void Engine::run(c10::function_ref<void()> body) {
  struct Sink : LiveSink {
    explicit Sink(Engine& engine) : call(engine) {}
    void on_op(const c10::OperatorHandle& op, Stack& stack,
               c10::function_ref<void()> /*descend*/) override {
      call.on_op(op, stack, kNone, {});
    }
    Call call;
  } sink(*this);
  const LiveInterception interception(sink);
  LiveInterception::start();
  body();
  sink.call.finish();
}

Engine::Call::Call(Engine& engine, KernelLog* log) : engine_(engine), log_(log) {
  if (const std::scoped_lock lock(engine.mutex_); !engine.idle_arenas_.empty()) {
    arena_ = std::move(engine.idle_arenas_.back());
    engine.idle_arenas_.pop_back();
  }
  if (!arena_) arena_ = std::make_shared<Arena>();
  arena_->begin_call();
  pending_ = std::make_shared<PendingTensors>(arena_, log);
}

Engine::Call::~Call() {
  // After an exception, members may hold pending tensors.
  try {
    finish();
  } catch (const std::exception& error) {
    log(LogLevel::kWarnings, "optimize_for_inference: a result is still to be computed: {}",
        error.what());
  }
  pending_->computer.log = nullptr;
  const std::scoped_lock lock(engine_.mutex_);
  engine_.idle_arenas_.push_back(std::move(arena_));
}

void Engine::Call::finish() { pending_->expose_all(); }

bool Engine::Call::prepare(const c10::OperatorHandle& op, Stack& stack) {
  for_each_tensor(stack, &PendingTensors::expose);
  const WeightStore& store = engine_.weights;
  if (!store.holds_any() || op.schema().is_mutable()) return true;
  bool any_held = false;
  for_each_tensor(stack,
                  [&](const at::Tensor& tensor) { any_held |= store.held(tensor) != nullptr; });
  if (!any_held || only_views(op)) return true;
  if (facts_of(op).is("embedding")) {
    const at::Tensor& table = stack[0].toTensor();
    const SmallMatrix* matrix = store.held(table);
    if (matrix != nullptr && table.sizes() == matrix->values.sizes() && table.is_contiguous()) {
      stack = {matrix->rows(stack[1].toTensor())};
      return false;
    }
  }
  engine_.note(
      fmt::format("{} reads a matrix that is stored smaller, and widens it on each call. Name its "
                  "block in full_precision.",
                  op.operator_name().name));
  for (c10::IValue& argument : stack) {
    replace_tensors(argument, [&](const at::Tensor& tensor) {
      const SmallMatrix* matrix = store.held(tensor);
      return matrix != nullptr ? over_storage(tensor, matrix->rows().storage()) : tensor;
    });
  }
  return true;
}

std::optional<std::string_view> Engine::Call::try_rule(const c10::OperatorHandle& op, Stack& stack,
                                                       size_t number) {
  const OpRule rule = rule_for(op);
  if (rule == nullptr) return kNoKernel;
  if (at::GradMode::is_enabled() || at::autocast::is_autocast_enabled(at::kCPU))
    return "gradients or autocast are enabled";
  if (op.schema().is_mutable() && !c10::InferenceMode::is_enabled() &&
      stack[0].toTensor().defined() && stack[0].toTensor().is_inference())
    return "it writes to an inference tensor";
  OpContext context{*pending_, engine_.weights, op,
                    stack,     number,          engine_.usable(Precisions::current())};
  const std::scoped_lock lock(pending_->mutex);
  at::Tensor result = rule(context);
  if (!result.defined()) return context.obstacle;
  stack.clear();
  stack.emplace_back(std::move(result));
  for (at::Tensor& more : context.more) stack.emplace_back(std::move(more));
  return std::nullopt;
}

void Engine::Call::on_op(const c10::OperatorHandle& op, Stack& stack, int /*number*/, Run /*run*/) {
  const RealOps real;
  const size_t number = log_ != nullptr ? log_->entries.size() : 0;
  if (log_ != nullptr) log_->entries.push_back({op});
  const KernelLog::Timer timer(log_, number, "not needed");
  const std::optional<std::string_view> obstacle = try_rule(op, stack, number);
  if (!obstacle) return;
  if (log_ != nullptr)
    log_->entries[number].kernel =
        only_views(op) ? "view" : fmt::format("libtorch, since {}", *obstacle);
  if (obstacle->data() != kNoKernel.data() && logs(LogLevel::kPhases))
    engine_.note(fmt::format("{} runs in libtorch, since {}.", op.operator_name().name, *obstacle));
  if (prepare(op, stack)) op.callBoxed(stack);
}

}  // namespace blockgraph::detail
