#include "blockgraph/lazy/shapes/dispatch.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/shapes/infer.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/shards.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

thread_local OpSink* current_sink = nullptr;
thread_local LiveSink* live_sink = nullptr;
std::atomic<bool (*)(const c10::OperatorHandle&, Stack&)> fallback_sink = nullptr;
/// This points to the effects of the outermost op while it runs, and is otherwise null.
thread_local Effects* current_effects = nullptr;

/// The arguments of `op`, off the top of a stack that its caller may share with others.
Stack pop_arguments(const c10::OperatorHandle& op, Stack& stack) {
  const auto first = stack.end() - std::ssize(op.schema().arguments());
  Stack arguments(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
  stack.erase(first, stack.end());
  return arguments;
}

template <class Call>
void with_own_stack(const c10::OperatorHandle& op, Stack& stack, Call call) {
  if (stack.size() == op.schema().arguments().size()) return call(stack);
  Stack own = pop_arguments(op, stack);
  call(own);
  stack.insert(stack.end(), own.begin(), own.end());
}

void lower_kernel(const c10::OperatorHandle& op, Stack* stack) {
  with_own_stack(op, *stack, [&](Stack& own) { infer(op, own, *current_effects); });
}

/// A CompositeExplicit kernel outranks a fallback on the lower key, so each op gets a kernel of its
/// own there, when it is first seen. That covers ops loaded later, too.
void cover(const c10::OperatorHandle& op) {
  thread_local std::unordered_set<c10::OperatorHandle> known_here;
  if (known_here.contains(op)) return;
  static std::mutex mutex;
  static auto* const covered =
      new std::unordered_map<c10::OperatorHandle, c10::RegistrationHandleRAII>;
  const std::scoped_lock lock(mutex);
  if (!covered->contains(op) && !decomposes(op)) {
    covered->emplace(op, c10::Dispatcher::singleton().registerImpl(
                             op.operator_name(), kLowerKey,
                             c10::KernelFunction::makeFromBoxedFunction<&lower_kernel>(),
                             std::nullopt, nullptr, "blockgraph"));
  }
  known_here.insert(op);
}

c10::DispatchKeySet below_upper(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kUpperKey);
}

void descend(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  cover(op);
  if (infer_from_above(op, stack, *current_effects)) return;
  op.redispatchBoxed(below_upper(keys), &stack);
}

/// Throws unless the op would itself round a `weight` that is gathered in this `dtype`.
void require_rounding(const c10::OperatorHandle& op, const at::Tensor& weight,
                      at::ScalarType dtype) {
  const OpFacts facts = facts_of(op);
  const bool is_lowered = facts.is("linear") || facts.is("matmul") || facts.is("mm") ||
                          facts.is("addmm") || facts.has(Fact::kConvolution);
  if (facts.has(Fact::kTakesOptions) ||
      (is_lowered && Modes::current().autocast_on(weight.device()) == dtype))
    return;
  fail(
      "it needs all digits of a sharded weight that is gathered in {}. Set "
      "precision(torch::kFloat32) on the block of that weight itself.",
      precision_name(dtype));
}

/// Gives the sharded parameters among an op's arguments their data, for as long as it lives.
class OpenedParameters {
 public:
  OpenedParameters() = default;
  OpenedParameters(const OpenedParameters&) = delete;
  OpenedParameters& operator=(const OpenedParameters&) = delete;
  ~OpenedParameters() {
    for (OnDemand* memory : opened_) memory->close();
  }

  /// An op that `is_for_sink` comes by again, once it is in the precision of its block.
  void open(const c10::OperatorHandle& op, const Stack& stack, bool is_for_sink) {
    const std::vector<c10::Argument>& formals = op.schema().arguments();
    for (size_t i = 0; i < formals.size(); ++i) {
      for_each_tensor(stack[stack.size() - formals.size() + i], [&](const at::Tensor& tensor) {
        // Asking the tensor itself for its storage would compute a pending one.
        const at::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
        OnDemand* memory =
            tensor.key_set().has(kUpperKey) && storage ? OnDemand::of(storage) : nullptr;
        if (memory == nullptr) return;
        const c10::AliasInfo* alias = formals[i].alias_info();
        if (facts_of(op).has(Fact::kSetsAutogradFlag)) return;
        if ((alias != nullptr && alias->isWrite()) || (i == 0 && is_set_data(op)))
          fail(
              "it writes to a sharded parameter. Set sharded(false) on that before the first "
              "call.");
        if (memory->rounded_to && alias == nullptr && !is_for_sink)
          require_rounding(op, tensor, *memory->rounded_to);
        memory->open();
        opened_.push_back(memory);
      });
    }
  }

 private:
  c10::SmallVector<OnDemand*, 4> opened_;
};

/// Carries out `zero_` on the lazy gradient of a sharded parameter, by zeroing its shard's.
bool zero_shard_gradient(const c10::OperatorHandle& op, const Stack& stack) {
  const LazyState* state = facts_of(op).is("zero_") ? lazy_state(stack[0].toTensor()) : nullptr;
  if (state == nullptr || !state->mark) return false;
  const at::Tensor& shard = state->mark->shard;
  if (shard.defined() && shard.grad().defined()) shard.grad().zero_();
  return true;
}

void upper_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  // A deferred tensor brings the key along, also where the live sink is not to see the op.
  const bool is_for_sink = current_sink == nullptr && live_sink != nullptr &&
                           c10::impl::tls_is_dispatch_key_included(kUpperKey);
  OpenedParameters parameters;
  if (current_sink == nullptr) parameters.open(op, *stack, is_for_sink);
  if (substitute_generator(op, *stack)) return op.redispatchBoxed(below_upper(keys), stack);
  if (is_for_sink) {
    return with_own_stack(op, *stack, [&](Stack& own) {
      live_sink->on_op(op, own, [&] { op.redispatchBoxed(below_upper(keys), &own); });
    });
  }
  // A thread that only inherited the keys, through at::launch for one, computes for real.
  if (current_sink == nullptr) {
    const RealOps real;
    return with_own_stack(op, *stack, [&](Stack& own) {
      // This gives a pending tensor its data, which the caller of the op may go on to take.
      for_each_tensor(own, [](const at::Tensor& tensor) { tensor.has_storage(); });
      const auto sink = fallback_sink.load();
      if (!zero_shard_gradient(op, own) && (sink == nullptr || !sink(op, own))) op.callBoxed(own);
    });
  }
  with_own_stack(op, *stack, [&](Stack& own) {
    current_effects == nullptr ? current_sink->on_op(op, own) : descend(op, keys, own);
  });
}

}  // namespace

void claim_upper_key() {
  static const auto* const registration = [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kUpperKey)) {
      fail(
          "blockgraph sees a model's ops through libtorch's dispatch key {}, but another library "
          "in this process holds that key, such as torchdistx or a second copy of blockgraph. Load "
          "only one of them.",
          c10::toString(kUpperKey));
    }
    return new c10::RegistrationHandleRAII(dispatcher.registerFallback(
        kUpperKey, c10::KernelFunction::makeFromBoxedFunction<&upper_kernel>(), "blockgraph"));
  }();
  static_cast<void>(registration);
}

Interception::Interception(OpSink& sink) : outer_(current_sink), keys_(kBothKeys) {
  claim_upper_key();
  current_sink = &sink;
  if (outer_ == nullptr) session_.emplace();
}

Interception::~Interception() { current_sink = outer_; }

LiveInterception::LiveInterception(LiveSink& sink)
    : outer_(std::exchange(live_sink, &sink)),
      was_started_(c10::impl::tls_is_dispatch_key_included(kUpperKey)) {}

LiveInterception::~LiveInterception() {
  live_sink = outer_;
  c10::impl::tls_set_dispatch_key_included(kUpperKey, was_started_);
}

void LiveInterception::start() {
  claim_upper_key();
  c10::impl::tls_set_dispatch_key_included(kUpperKey, true);
}

LiveSink* LiveInterception::current() { return live_sink; }

void set_fallback_sink(bool (*sink)(const c10::OperatorHandle&, Stack&)) { fallback_sink = sink; }

Effects run_lazily(const c10::OperatorHandle& op, Stack& stack) {
  Effects effects;
  // Autocast's cache would keep lazy tensors beyond the trace.
  const bool cached = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
  current_effects = &effects;
  const auto restore = c10::make_scope_exit([&] {
    current_effects = nullptr;
    at::autocast::set_autocast_cache_enabled(cached);
  });
  op.callBoxed(stack);  // Anew, since the stand-ins may have other keys than the arguments had.
  // Autograd's kernel does all of this op, so it never gets to where effects are noted.
  if (facts_of(op).is("detach_")) effects.written = {stack[0].toTensor()};
  return effects;
}

}  // namespace blockgraph::detail
