#pragma once

#include <torch/nn/module.h>

#include "blockgraph/blocks/live_runner.h"
#include "blockgraph/blocks/pipeline.h"
#include "blockgraph/blocks/precision.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/scope/error.h"

namespace blockgraph {

namespace detail {

/// Calls forward as an expression, which a member pointer could not do for overloads, default
/// arguments and templates.
struct Forward {
  template <class Module, class... Args>
  auto operator()(Module& module, Args&&... args) const
      -> decltype(module.forward(std::forward<Args>(args)...)) {
    return module.forward(std::forward<Args>(args)...);
  }
};

/// Calls function(module, args...) as eager code would. Arguments that do not fit as they are, such
/// as a temporary for a reference, are passed as a trace would hold them.
template <class Function, class Module, class... Args>
auto call_directly(Function& function, Module& module, Args&&... args) {
  if constexpr (std::invocable<Function&, Module&, Args...>) {
    return std::invoke(function, module, std::forward<Args>(args)...);
  } else {
    std::tuple<Held<Args>...> held(hold(args)...);
    return std::apply([&](auto&... each) { return call_on(function, module, each...); }, held);
  }
}

template <class T>
const at::Tensor* if_tensor(const T& argument) {
  if constexpr (std::same_as<T, at::Tensor>) return &argument;
  return nullptr;
}

}  // namespace detail

/// The root block of a wrapped model. Copies share the blocks.
template <class Module>
class Net : public Block {
 public:
  explicit Net(std::shared_ptr<Module> module)
      : Block(module),
        module_(std::move(module)),
        runner_(std::make_shared<detail::LiveRunner>(*this)) {}

  /// Runs forward(args...) for real, with the blocks' config applied. Several threads may do so at
  /// once. An exception comes out as an Error that names the block and the line, with the original
  /// nested in it.
  template <class... Args>
  auto operator()(Args&&... args) const {
    return call_with(detail::Forward(), std::forward<Args>(args)...);
  }

  /// Runs function(module, args...) for real, with the blocks' config applied. Use it for a method
  /// other than forward, or to include the loss.
  template <class Function, class... Args>
  auto call_with(Function&& function, Args&&... args) const {
    const auto call = [&] {
      return detail::call_directly(function, *module_, std::forward<Args>(args)...);
    };
    const std::array<const at::Tensor*, sizeof...(Args)> tensors{detail::if_tensor(args)...};
    const std::type_info& type = typeid(void(std::decay_t<Function>*, std::decay_t<Args> * ...));
    return detail::call_through(call,
                                [&](c10::function_ref<void()> body, detail::ResultTensors results) {
                                  runner_->run(type, tensors, body, results);
                                });
  }

  /// Records forward(args...), and computes only the values that it reads. Tensors may be real or
  /// lazy, and a `Dim` may stand for an integer. With named dimensions, forward runs lazily a few
  /// dozen times. Like torch::load, this needs the model to itself; calls on other threads wait.
  template <class... Args>
  auto trace(Args&&... args) const {
    return trace_with(detail::Forward(), std::forward<Args>(args)...);
  }

  /// Records function(module, args...). The result keeps `function` and may call it again, so what
  /// it captures by reference has to outlive the result.
  template <class Function, class... Args>
  auto trace_with(Function function, Args&&... args) const {
    if constexpr ((std::same_as<std::decay_t<Args>, Dim> || ...) &&
                  (detail::NarrowInteger<Args> || ...)) {
      return trace_with(std::move(function), detail::widen(std::forward<Args>(args))...);
    } else {
      using Result = detail::ResultOf<Function, Module, Args...>;
      const auto bound =
          std::make_shared<const std::any>(std::function<Result(detail::Held<Args> & ...)>(
              [kept = std::make_shared<Function>(std::move(function)), module = module_.get()](
                  auto&... held) { return detail::call_on(*kept, *module, held...); }));
      constexpr bool kCaptures = std::is_class_v<Function> && !std::is_empty_v<Function>;
      return Traced<Result>(
          detail::TracedFunction::trace(
              *this, detail::make_example<Result>(bound, kCaptures, std::forward<Args>(args)...)),
          bound);
    }
  }

  /// Returns a pipeline that runs function(module, args...) by the blocks' stages. The pipeline
  /// keeps `function`.
  template <class Function>
  Pipeline<Module, Function> pipeline(Function function, PipelineOptions options = {}) const {
    return {*this, module_, std::move(function), std::move(options)};
  }

  /// Sets the precision of all blocks to `dtype`, but for those that have to stay in float32 so
  /// that forward(args...) is within `max_error` of its float32 result. It runs forward without
  /// gradients, about once for each layer. If it throws, the precisions are as they were.
  template <class... Args>
  PrecisionReport precision_to_fit(at::ScalarType dtype, double max_error,
                                   const Args&... args) const {
    if (dtype == at::kChar)
      throw Error(
          "precision_to_fit: only an optimized net computes in int8. Call this on "
          "optimize_for_inference(net).");
    return detail::fit_precision_of(*this, *this, dtype, max_error, args...);
  }

  /// Returns the number of kinds of call for which the blocks of the ops are remembered. A kind is
  /// the C++ types of the function and its arguments. No result depends on this cache.
  size_t cache_size() const { return runner_->size(); }
  /// Sets for how many kinds of call the blocks of the ops are remembered, 16 at first. Past that,
  /// the least recently used kind is forgotten.
  void set_cache_capacity(size_t capacity) const { runner_->set_capacity(capacity); }

 private:
  std::shared_ptr<Module> module_;
  std::shared_ptr<detail::LiveRunner> runner_;
};

/// Mirrors a model in a tree of blocks, and leaves the model as it is.
template <std::derived_from<torch::nn::Module> Module>
Net<Module> wrap(std::shared_ptr<Module> module) {
  return Net<Module>(std::move(module));
}

template <class Module>
Net<Module> wrap(const torch::nn::ModuleHolder<Module>& holder) {
  return Net<Module>(holder.is_empty() ? nullptr : holder.ptr());
}

}  // namespace blockgraph
