#include "blockgraph/lazy/shapes/dispatch.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/shapes/infer.h"

namespace blockgraph::detail {
namespace {

constexpr auto kUpper = c10::DispatchKey::DeferredInit;
constexpr auto kLower = c10::DispatchKey::CustomRNGKeyId;
constexpr c10::DispatchKeySet kBoth({kUpper, kLower});

thread_local OpSink* current_sink = nullptr;
thread_local LiveSink* live_sink = nullptr;
thread_local uint64_t session = 0;
/// Set while an outermost op runs.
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
                             op.operator_name(), kLower,
                             c10::KernelFunction::makeFromBoxedFunction<&lower_kernel>(),
                             std::nullopt, nullptr, "blockgraph"));
  }
  known_here.insert(op);
}

c10::DispatchKeySet below_upper(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kUpper);
}

void descend(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack& stack) {
  cover(op);
  if (infer_from_above(op, stack, *current_effects)) return;
  op.redispatchBoxed(below_upper(keys), &stack);
}

void upper_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (substitute_generator(op, *stack)) return op.redispatchBoxed(below_upper(keys), stack);
  if (current_sink == nullptr && live_sink != nullptr) {
    return with_own_stack(op, *stack, [&](Stack& own) {
      live_sink->on_op(op, own, [&] { op.redispatchBoxed(below_upper(keys), &own); });
    });
  }
  // A thread that only inherited the keys, through at::launch for one, computes for real.
  if (current_sink == nullptr) {
    const RealOps real;
    return op.callBoxed(stack);
  }
  with_own_stack(op, *stack, [&](Stack& own) {
    current_effects == nullptr ? current_sink->on_op(op, own) : descend(op, keys, own);
  });
}

}  // namespace

#pragma GCC diagnostic ignored "-Wpedantic"  // The macro uses __COUNTER__.
TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&upper_kernel>());
}

Interception::Interception(OpSink& sink)
    : outer_(std::exchange(current_sink, &sink)), keys_(kBoth) {
  static std::atomic<uint64_t> sessions = 0;
  if (outer_ == nullptr) session = ++sessions;
}

Interception::~Interception() {
  current_sink = outer_;
  if (outer_ == nullptr) session = 0;
}

LiveInterception::LiveInterception(LiveSink& sink)
    : outer_(std::exchange(live_sink, &sink)),
      was_started_(c10::impl::tls_is_dispatch_key_included(kUpper)) {}

LiveInterception::~LiveInterception() {
  live_sink = outer_;
  c10::impl::tls_set_dispatch_key_included(kUpper, was_started_);
}

void LiveInterception::start() { c10::impl::tls_set_dispatch_key_included(kUpper, true); }

LiveSink* LiveInterception::current() { return live_sink; }

UnseenOps::UnseenOps() : was_started_(c10::impl::tls_is_dispatch_key_included(kUpper)) {
  c10::impl::tls_set_dispatch_key_included(kUpper, false);
}

UnseenOps::~UnseenOps() { c10::impl::tls_set_dispatch_key_included(kUpper, was_started_); }

RealOps::RealOps() : keys_(kBoth) {}

uint64_t current_session() { return session; }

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
  if (op.operator_name().name == "aten::detach_") effects.written = {stack[0].toTensor()};
  return effects;
}

std::vector<Argument> describe_arguments(const Stack& arguments,
                                         c10::function_ref<ValueId(const at::Tensor&)> value_of) {
  const auto id_of = [&](const c10::IValue& item) {
    return item.isTensor() && item.toTensor().defined() ? value_of(item.toTensor()) : kNoValue;
  };
  std::vector<Argument> described(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    if (value.isTensor() && value.toTensor().defined()) {
      described[i] = {.kind = Argument::Kind::kTensor, .values = {id_of(value)}};
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      described[i].kind =
          value.isTensorList() ? Argument::Kind::kTensorList : Argument::Kind::kOptionalTensorList;
      for (const c10::IValue& item : value.toListRef()) described[i].values.push_back(id_of(item));
    } else {
      described[i].constant = value;
    }
  }
  return described;
}

NodeData aten_node(const char* name, const char* overload, std::initializer_list<ValueId> values,
                   std::initializer_list<c10::IValue> constants) {
  NodeData node{.op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload),
                .modes = Modes::current(),
                .implied = true};
  node.modes.grad = false;
  for (const ValueId value : values) {
    node.arguments.push_back({.kind = Argument::Kind::kTensor, .values = {value}});
  }
  for (const c10::IValue& constant : constants) node.arguments.push_back({.constant = constant});
  return node;
}

at::Device result_device(const c10::OperatorHandle& op, const Stack& stack) {
  const auto position = op.schema().argumentIndexWithName("device");
  if (position && stack[*position].isDevice()) return stack[*position].toDevice();
  at::Device device = at::kCPU;
  for_each_tensor(stack, [&](const at::Tensor& tensor) {
    if (device.is_cpu()) device = tensor.device();
  });
  return device;
}

void replace_tensors(c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = visit(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();  // The caller may still hold the original.
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      replace_tensors(item, visit);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

void for_each_tensor(at::ArrayRef<c10::IValue> values,
                     c10::function_ref<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

}  // namespace blockgraph::detail
