#pragma once

#include "blockgraph/blocks/erased_call.h"

// Erases the types of a call, and restores them on its outcome.
namespace blockgraph::detail {

/// A plain struct that the traced function could change.
template <class Argument, class T = std::remove_reference_t<Argument>>
concept MutableStruct = std::is_class_v<T> && std::is_aggregate_v<T> && std::copyable<T>;

/// How a trace holds an argument: a copy with lazy tensors in it, or, if tracing can neither see
/// into it nor safely copy it, the caller's own object.
template <class Argument, class T = std::decay_t<Argument>>
struct Holding {
  using Type = std::conditional_t<std::same_as<T, at::Tensor> || HasParts<T> || Comparable<T> ||
                                      std::is_scalar_v<T> || MutableStruct<Argument>,
                                  T, std::remove_reference_t<Argument>&>;
};
template <class Argument, class T>
struct Holding<Argument, c10::ArrayRef<T>> {
  using Type = std::vector<T>;
};
/// A named dimension is held as an integer.
template <class Argument>
struct Holding<Argument, Dim> {
  using Type = int64_t;
};
template <class Argument>
using Held = Holding<Argument>::Type;

template <class Argument>
Held<Argument> hold(Argument& argument) {
  if constexpr (std::convertible_to<Argument&, Held<Argument>>) {
    return argument;
  } else if constexpr (std::same_as<std::decay_t<Argument>, Dim>) {
    return argument.max();
  } else {
    return argument.vec();
  }
}

/// Where a named dimension is an argument, all integers are taken as int64_t. A later call can then
/// give any type of integer for it.
template <class Argument, class T = std::decay_t<Argument>>
concept NarrowInteger = std::integral<T> && !std::same_as<T, bool> && !std::same_as<T, int64_t>;
template <class Argument>
using Widened = std::conditional_t<NarrowInteger<Argument>, int64_t, Argument>;

template <class Argument>
decltype(auto) widen(Argument&& argument) {
  if constexpr (NarrowInteger<Argument>) {
    return static_cast<int64_t>(argument);
  } else {
    return std::forward<Argument>(argument);
  }
}

/// Passes lvalues, so that a change to an argument shows, unless only rvalues fit.
template <class Function, class Module, class... Args>
auto call_on(Function& function, Module& module, Args&... args) {
  if constexpr (std::invocable<Function&, Module&, Args&...>) {
    return std::invoke(function, module, args...);
  } else {
    static_assert(
        std::invocable<Function&, Module&, Args...>,
        "blockgraph: these arguments do not fit. forward must be a method of the wrapped type, and "
        "any other function must take that type first, as in [](NetImpl& model, torch::Tensor x).");
    return std::invoke(function, module, Args(args)...);
  }
}

template <class Function, class Module, class... Args>
using ResultOf = decltype(call_on(std::declval<Function&>(), std::declval<Module&>(),
                                  std::declval<Held<Args>&>()...));

inline std::string argument_name(size_t index) { return "argument " + std::to_string(index); }

template <class... Args>
Leaves leaves_of(std::tuple<Args...>& arguments) {
  Leaves leaves;
  size_t index = 0;
  const auto add = [&]<class T>(T& argument) {
    leaves.add(argument_name(index++), argument);
    leaves.ends.push_back(leaves.tensors.size());
  };
  std::apply([&](auto&... each) { (add(each), ...); }, arguments);
  return leaves;
}

/// Moves the tensors of `value` to `tensors`, and keeps the rest.
template <class T>
std::shared_ptr<const void> hollow_out(T value, std::vector<at::Tensor>& tensors) {
  visit_tensors(
      value, [&](at::Tensor& tensor) { tensors.push_back(std::exchange(tensor, placeholder())); });
  return std::make_shared<const T>(std::move(value));
}

template <class Result, class... Args>
Outcome run_with(const std::function<Result(Args&...)>& function, std::tuple<Args...> arguments,
                 std::span<at::Tensor> tensors) {
  fill_tensors(arguments, tensors);
  const Leaves before = leaves_of(arguments);
  Outcome outcome;
  if constexpr (std::is_void_v<Result>) {
    std::apply(function, arguments);
  } else {
    Result result = std::apply(function, arguments);
    Leaves leaves;
    leaves.add("output", result);
    outcome.names = std::move(leaves.names);
    outcome.constants = std::move(leaves.constants);
    outcome.result = hollow_out(std::move(result), outcome.tensors);
  }
  if (note_changes(before, leaves_of(arguments), outcome))
    outcome.arguments = hollow_out(std::move(arguments), outcome.tensors);
  return outcome;
}

/// `function` may be null. It and `arguments` must outlive the result.
template <class Result, class... Args>
Invocation make_invocation(const std::function<Result(Args&...)>* function,
                           std::tuple<Args...>& arguments) {
  Invocation call{leaves_of(arguments), typeid(function), nullptr};
  if (function == nullptr) return call;
  call.run = [function, &arguments](std::vector<at::Tensor> tensors) {
    return run_with<Result, Args...>(*function, arguments, tensors);
  };
  return call;
}

/// `function` holds a std::function for the held arguments.
template <class Result, class... Args>
Example make_example(std::shared_ptr<const std::any> function, bool captures, Args&&... args) {
  using Arguments = std::tuple<Held<Args>...>;
  const auto held = std::make_shared<Arguments>(hold(args)...);
  const auto invoke = [function = std::move(function), held](std::span<const int64_t> values) {
    const auto own = std::make_shared<Arguments>(*held);
    [[maybe_unused]] auto next = values.begin();
    [[maybe_unused]] const auto set = [&]<class T>(T* /*type*/, auto& place) {
      if constexpr (std::same_as<T, Dim>) place = *next++;
    };
    std::apply(
        [&](auto&... places) { (set(static_cast<std::decay_t<Args>*>(nullptr), places), ...); },
        *own);
    Invocation call = make_invocation<Result, Held<Args>...>(
        std::any_cast<std::function<Result(Held<Args> & ...)>>(function.get()), *own);
    call.run = [function, own, run = call.run](std::vector<at::Tensor> tensors) {
      return run(std::move(tensors));
    };
    return call;
  };
  std::vector<NamedInteger> integers;
  [[maybe_unused]] size_t index = 0;
  [[maybe_unused]] const auto note = [&]<class T>(const T& argument) {
    if constexpr (std::same_as<T, Dim>) integers.push_back({argument, argument_name(index)});
    ++index;
  };
  (note(args), ...);
  return {invoke, std::move(integers),
          [held](std::span<at::Tensor> tensors) { fill_tensors(*held, tensors); }, captures};
}

template <class Argument, class Changed>
void write_back(std::remove_reference_t<Argument>& argument, Changed& changed) {
  if constexpr (std::is_lvalue_reference_v<Argument> && std::same_as<Argument, Held<Argument>&> &&
                !std::is_reference_v<Held<Argument>> && std::is_move_assignable_v<Changed>) {
    argument = std::move(changed);
  }
}

/// `run` gets a tuple of the held arguments, and returns the call's Outcome.
template <class Result, class... Args>
Result call_on_held(const auto& run, Args&&... args) {
  using Arguments = std::tuple<Held<Args>...>;
  Arguments held(hold(args)...);
  Outcome outcome = run(held);
  std::span<at::Tensor> tensors = outcome.tensors;
  const auto update_arguments = [&] {
    if (!outcome.arguments) return;
    Arguments changed = *static_cast<const Arguments*>(outcome.arguments.get());
    fill_tensors(changed, tensors);
    std::apply([&](auto&... each) { (write_back<Args>(args, each), ...); }, changed);
  };
  if constexpr (std::is_void_v<Result>) {
    update_arguments();
  } else {
    Result result = *static_cast<const Result*>(outcome.result.get());
    fill_tensors(result, tensors);
    update_arguments();
    return result;
  }
}

/// `runner.call` turns an Invocation into an Outcome.
template <class Result, class... Args>
Result call_through(auto& runner, const std::function<Result(Held<Args>&...)>* function,
                    Args&&... args) {
  const auto run = [&](std::tuple<Held<Args>...>& held) {
    return runner.call(make_invocation<Result, Held<Args>...>(function, held));
  };
  return call_on_held<Result>(run, std::forward<Args>(args)...);
}

}  // namespace blockgraph::detail
