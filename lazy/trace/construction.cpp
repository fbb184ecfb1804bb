#include "blockgraph/lazy/trace/construction.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <cstring>
#include <list>

#include "blockgraph/lazy/defer/conversion.h"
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
#include "blockgraph/scope/platform/throw_site.h"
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
    if (takes_real_memory(op, stack)) make_real(stack[0].toTensor());
    if (!acts_on_real_tensors(op, stack)) return record_and_open(op, stack);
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
  /// The constructor may read or write a tensor of up to this size through a pointer.
  static constexpr size_t kMaxOpenBytes = size_t{64} << 10;
  /// Each costs a jump in the generator's stream.
  static constexpr int kMaxOpenDraws = 64;

  /// As torch::load does with each tensor.
  static bool takes_real_memory(const c10::OperatorHandle& op, const Stack& stack) {
    return facts_of(op).is("set_") && stack.size() > 1 && is_lazy(stack[0].toTensor()) &&
           (stack[1].isStorage() ? lazy_state(stack[1].toStorage()) == nullptr
                                 : !is_lazy(stack[1].toTensor()));
  }

  static void make_real(const at::Tensor& lazy) {
    const RealOps real;
    lazy.unsafeGetTensorImpl()->shallow_copy_from(at::empty({0}, lazy.options()).getIntrusivePtr());
  }

  static bool is_small(const at::Tensor& tensor) {
    return tensor.is_cpu() && has_lazy_form(tensor) && tensor.storage().nbytes() <= kMaxOpenBytes;
  }

  /// The arguments with real copies for their lazy tensors, if those are all small and known.
  std::optional<Stack> with_values(Stack arguments) {
    const RealOps real;
    bool known = true;
    for (c10::IValue& argument : arguments) {
      replace_tensors(argument, [&](const at::Tensor& tensor) {
        const Bindings::Lazy* lazy = bindings.find_lazy(tensor);
        known &= is_small(tensor) &&
                 (!is_lazy(tensor) || (lazy != nullptr && host_memory.is_open(graph, lazy->value)));
        if (!known || !is_lazy(tensor)) return tensor;
        const at::Tensor bytes =
            at::empty({static_cast<int64_t>(tensor.storage().nbytes())}, at::kByte);
        std::memcpy(bytes.mutable_data_ptr(), tensor.storage().data(), bytes.nbytes());
        return over_storage(tensor, bytes.storage());
      });
    }
    return known ? std::optional(std::move(arguments)) : std::nullopt;
  }

  /// Records an op, and computes its results too if they are small and follow from small tensors.
  void record_and_open(const c10::OperatorHandle& op, Stack& stack) {
    std::optional<Stack> values =
        is_aten(op) && !is_set_data(op) ? with_values(stack) : std::nullopt;
    const size_t nodes = graph.nodes.size();
    Recorder::on_op(op, stack);
    if (!values || graph.nodes.size() == nodes || graph.nodes.back().op != op) return;
    std::vector<at::Tensor> results;
    for_each_tensor(stack, [&](const at::Tensor& result) { results.push_back(result); });
    const auto is_closed = [&](const at::Tensor& result) {
      return is_lazy(result) && !host_memory.is_open(graph, bindings.value_of(result));
    };
    if (!std::ranges::all_of(results, is_small) || std::ranges::none_of(results, is_closed)) return;
    if (graph.nodes.back().random) {
      // Initialisers draw in place, and nobody reads what they give.
      if (op.schema().is_mutable() || ++open_draws_ > kMaxOpenDraws) return;
      values->clear();
      for (const at::Tensor& result : results)
        values->emplace_back(evaluate(bindings.value_of(result)));
    }
    const RealOps real;
    if (!graph.nodes.back().random) op.callBoxed(*values);
    auto result = results.begin();
    for_each_tensor(*values, [&](const at::Tensor& computed) {
      const at::Tensor& lazy = *result++;
      if (is_closed(lazy) && computed.strides() == lazy.strides())
        host_memory.open(graph, bindings.value_of(lazy), lazy.storage(), computed.storage());
    });
  }

  int open_draws_ = 0;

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

/// " (model.cpp:12)" for the user's innermost line on the stack, if that is known.
std::string line_in(const CallStack& stack) {
  std::string text;
  for (const uintptr_t address : stack) {
    for (const Frame& frame : frames_at(address)) {
      if (!frame.library && frame.location.line != 0)
        text = fmt::format(" ({})", short_location(frame.location));
    }
  }
  return text;
}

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
  ThrowSite thrown;
  try {
    const RootScope lazy(nullptr, current_scope(), RootScope::Ops::kLazy);
    const Interception interception(recorder);
    watch_throws(__builtin_frame_address(0), thrown, [&] { recipe->root = construct(); });
  } catch (const NeedsData& need) {
    fail("defer: the constructor{} {} Or construct this module outside defer.",
         line_in(thrown.stack), need.what());
  } catch (const c10::Error& error) {
    if (!is_data_access(error)) throw;
    fail(
        "defer: the constructor{} takes the data pointer of a tensor that is larger than 64 KiB, "
        "or follows from such a one or from an initialiser's draws. Use tensor ops or item(), or "
        "construct this module outside defer.",
        line_in(thrown.stack));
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
    poison(storage, kDeferred);
  }
  for (const at::Tensor& tensor : alive) {
    let_convert(tensor);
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
