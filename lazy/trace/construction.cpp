#include "blockgraph/lazy/trace/construction.h"

#include <c10/util/ScopeExit.h>

#include <list>

#include "blockgraph/lazy/defer/recipe.h"
#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/graph/slice.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/lazy_storage.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/lazy/trace/recorder.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/root_scope.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Records a constructor. Unlike forward, that runs once, so what it does to real tensors is done
/// at once, and what it reads of them is copied.
class ConstructionRecorder : public Recorder {
 public:
  using Recorder::Recorder;

  void on_op(const c10::OperatorHandle& op, Stack& stack) override {
    if (!acts_on_real_tensors(op, stack)) return Recorder::on_op(op, stack);
    const bool set_data = is_set_data(op);
    for (c10::IValue& argument : stack) {
      if (set_data && &argument == &stack.front()) continue;
      replace_tensors(argument, [&](const at::Tensor& tensor) {
        if (!is_lazy(tensor)) return tensor;
        at::Tensor real = evaluate(read(tensor));
        if (set_data) tensor.unsafeGetTensorImpl()->shallow_copy_from(real.getIntrusivePtr());
        return real;
      });
    }
    const RealOps real;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.settle();
    for (const c10::IValue& argument : stack) {
      if (argument.isGenerator()) draws.settle(argument.toGenerator());
    }
    op.callBoxed(stack);
  }

  at::Tensor evaluate(ValueId value) override {
    const RealOps real;
    std::list<GeneratorGuard> generators;
    for (const at::Generator& generator : draws.generators()) generators.emplace_back(generator);
    return run_construction(graph, draws, slice(graph, {&value, 1}), {&value, 1}).front().detach();
  }

  DrawLog draws;

 protected:
  void recorded(NodeId node, const Effects& effects) override {
    if (!effects.random) return;
    const RealOps real;
    const at::Generator generator = generator_of(graph, graph[node]);
    draws.add(node, generator, effects.draws);
    if (effects.draws) return;
    // Only running the op tells how many numbers it draws.
    std::list<GeneratorGuard> others;
    for (const at::Generator& other : draws.generators()) {
      if (other != generator) others.emplace_back(other);
    }
    run_construction(graph, draws, slice(graph, {}, {&node, 1}), {});
  }

  at::Tensor adopt_outside(const at::Tensor& tensor) override {
    TORCH_CHECK(!is_lazy(tensor),
                "it uses a lazy tensor from elsewhere. Materialize that first, or "
                "construct both in one defer.");
    const RealOps real;
    return add_literal(has_lazy_form(tensor) ? copy_with_storage(tensor) : tensor.clone());
  }

 private:
  static bool acts_on_real_tensors(const c10::OperatorHandle& op, const Stack& stack) {
    bool any_real = false;
    bool any_lazy = false;
    bool writes_real = false;
    for (size_t i = 0; i < stack.size(); ++i) {
      for_each_tensor(stack[i], [&](const at::Tensor& tensor) {
        (is_lazy(tensor) ? any_lazy : any_real) = true;
        writes_real |= !is_lazy(tensor) && op.schema().is_mutable({c10::SchemaArgType::input, i});
      });
    }
    return any_real && (!any_lazy || writes_real || is_set_data(op));
  }
};

}  // namespace

void record_construction(c10::function_ref<const void*()> construct) {
  if (dynamic_cast<ConstructionRecorder*>(Recorder::current()) != nullptr) {
    construct();
    return;
  }
  if (is_lazy_mode()) fail("defer: this thread is tracing. Construct the model before the trace.");
  const auto recipe = std::make_shared<Recipe>();
  const ModelTensors none;
  ConstructionRecorder recorder(__builtin_frame_address(0), nullptr, none);
  const auto settle = c10::make_scope_exit([&] { recorder.draws.settle(); });
  try {
    const RootScope lazy(nullptr, current_scope(), RootScope::Ops::kLazy);
    const Interception interception(recorder);
    recipe->root = construct();
  } catch (const NeedsData& need) {
    fail("defer: the constructor {} Or construct this module outside defer.", need.what());
  } catch (const c10::Error& error) {
    if (!is_data_access(error)) throw;
    fail(
        "defer: the constructor takes the data pointer of a tensor that an op computes. Use tensor "
        "ops or item(), or construct this module outside defer.");
  }
  recorder.draws.settle();
  if (recorder.draws.was_bypassed()) {
    fail(
        "defer: the constructor draws from a generator without an op. Use torch::randint and "
        "item(), or construct this module outside defer.");
  }

  const std::vector<at::Tensor> alive = recorder.bindings.alive();
  // By storage, since make_variable may leave the model with a copy that no op has seen.
  for (const auto& [storage, value] : recorder.bindings.live_storages()) {
    recorder.host_memory.catch_up(recorder, value);
    LazyState* state = lazy_state(storage);
    state->recipe = recipe;
    state->recipe_storage = recorder.graph[value].storage;
    recipe->storages[state->recipe_storage].value = value;
    poison(storage,
           "this tensor was deferred: it has a shape and no data. Call blockgraph::materialize "
           "or blockgraph::load_weights on the wrapped model first, or do this inside defer.");
  }
  for (const at::Tensor& tensor : alive) {
    recipe->storages[lazy_state(tensor)->recipe_storage].tensors.emplace_back(
        tensor.getIntrusivePtr());
  }
  if (const auto& refusal = recorder.refusal()) fail("defer: the constructor {}", refusal->text);
  log(LogLevel::kPhases, "deferred {} tensors, made by {} ops", recipe->storages.size(),
      recorder.graph.nodes.size());
  recipe->graph = std::move(recorder.graph);
  recipe->draws = recorder.draws;
}

}  // namespace blockgraph::detail
