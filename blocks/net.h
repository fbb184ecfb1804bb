#pragma once

#include <torch/nn/module.h>

#include "blockgraph/blocks/pipeline.h"
#include "blockgraph/blocks/traced.h"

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

}  // namespace detail

/// The root block of a wrapped model. Copies share the blocks and the cache of traces.
template <class Module>
class Net : public Block {
 public:
  explicit Net(std::shared_ptr<Module> module)
      : Block(module),
        module_(std::move(module)),
        cache_(std::make_shared<detail::TraceCache>(*this)) {}

  /// Records forward(args...) without computing it. Tensors may be real or lazy.
  template <class... Args>
  auto trace(Args&&... args) const {
    return trace_with(detail::Forward(), std::forward<Args>(args)...);
  }

  /// Records function(module, args...). The result keeps `function` and may call it again, so what
  /// it captures by reference has to outlive the replays.
  template <class Function, class... Args>
  auto trace_with(Function function, Args&&... args) const {
    using Result = detail::ResultOf<Function, Module, Args...>;
    const std::function<Result(detail::Held<Args> & ...)> bound =
        [kept = std::make_shared<Function>(std::move(function)), module = module_](auto&... held) {
          return detail::call_on(*kept, *module, held...);
        };
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    const auto call = detail::make_invocation<Result, detail::Held<Args>...>(&bound, held);
    constexpr bool kIsForward = std::same_as<Function, detail::Forward>;
    return Traced<Result>(std::make_shared<detail::TraceCache>(*this, call, !kIsForward),
                          std::make_shared<const std::any>(bound));
  }

  /// Replays forward(args...), after tracing it if no cached trace fits the call.
  template <class... Args>
  auto operator()(Args&&... args) const {
    using Result = detail::ResultOf<const detail::Forward, Module, Args...>;
    const std::function<Result(detail::Held<Args> & ...)> bound = [this](auto&... held) {
      const detail::Forward forward;
      return detail::call_on(forward, *module_, held...);
    };
    return detail::call_through<Result>(*cache_, &bound, std::forward<Args>(args)...);
  }

  /// Runs function(module, args...) by the blocks' stages. The result keeps `function`.
  template <class Function>
  Pipeline<Module, Function> pipeline(Function function, PipelineOptions options = {}) const {
    return {*this, module_, std::move(function), std::move(options)};
  }

  /// How many traces `operator()` holds. Past the capacity, 16 at first, the least recently used
  /// goes.
  size_t cache_size() const { return cache_->size(); }
  void set_cache_capacity(size_t capacity) const { cache_->set_capacity(capacity); }

 private:
  std::shared_ptr<Module> module_;
  std::shared_ptr<detail::TraceCache> cache_;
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
