#pragma once

#include "blockgraph/blocks/invocation.h"
#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph {

namespace detail {

/// All of a pipeline that does not depend on its function's types.
class BLOCKGRAPH_API PipelineRunner {
 public:
  enum class Kind : uint8_t { kPrepare, kStep, kForward };

  PipelineRunner(const Block& root, PipelineOptions options);
  PipelineRunner(const PipelineRunner&) = delete;
  PipelineRunner& operator=(const PipelineRunner&) = delete;
  ~PipelineRunner();

  Outcome run(Kind kind, const Invocation& call);
  Part part() const;
  std::vector<at::Tensor> parameters() const;
  Timeline timeline() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// Runs function(module, args...) on micro-batches, cut by the blocks' stages. The function runs
/// lazily once for each micro-batch, and the stages then run its ops. With several processes, each
/// makes the same calls; a tensor that a process's stages do not read may be lazy there.
template <class Module, class Function>
class Pipeline {
 public:
  /// Adds the gradient of the mean loss to each grad(), and returns that loss on every rank. The
  /// function returns a micro-batch's mean, which counts by its share of the samples. If any stage
  /// fails, this throws on every rank, with gradients and buffers as they were.
  template <class... Args>
  at::Tensor step(Args&&... args) const {
    static_assert(std::convertible_to<detail::ResultOf<Function, Module, Args...>, at::Tensor>,
                  "step needs a function that returns the loss as a tensor");
    return call(Kind::kStep, std::forward<Args>(args)...);
  }

  /// Returns the function's result for the whole batch on every rank, without gradients. Tensors
  /// are joined along the split dimension, and scalars are averaged.
  template <class... Args>
  auto forward(Args&&... args) const {
    return call(Kind::kForward, std::forward<Args>(args)...);
  }

  /// Traces and checks all that a step would, and runs nothing. Tensors may be lazy, and the model
  /// deferred. It leaves the model as `Net::trace` does.
  template <class... Args>
  void prepare(Args&&... args) const {
    const auto bound = bind<Args...>();
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    runner_->run(
        Kind::kPrepare,
        detail::make_invocation<detail::ResultOf<Function, Module, Args...>, detail::Held<Args>...>(
            &bound, held));
  }

  /// Returns the tensors of this process's stages, to materialize, load or save. Call `prepare`,
  /// `step` or `forward` first, since only a trace shows which stage reads which tensor.
  Part part() const { return runner_->part(); }
  /// Returns the parameters of this process's stages, for the optimizer. With ranks, call
  /// `prepare`, `step` or `forward` first. With threads, these are all the parameters.
  std::vector<at::Tensor> parameters() const { return runner_->parameters(); }

  /// Returns the measured timeline of the last step or forward, with the stages of every rank. The
  /// pipeline needs the option `timeline`.
  Timeline timeline() const { return runner_->timeline(); }

 private:
  template <class>
  friend class Net;
  using Kind = detail::PipelineRunner::Kind;

  Pipeline(const Block& root, std::shared_ptr<Module> module, Function function,
           PipelineOptions options)
      : module_(std::move(module)),
        function_(std::make_shared<Function>(std::move(function))),
        runner_(std::make_shared<detail::PipelineRunner>(root, std::move(options))) {}

  template <class... Args>
  auto bind() const {
    using Result = detail::ResultOf<Function, Module, Args...>;
    return std::function<Result(detail::Held<Args> & ...)>(
        [this](auto&... held) { return detail::call_on(*function_, *module_, held...); });
  }

  template <class... Args>
  auto call(Kind kind, Args&&... args) const {
    struct {
      detail::Outcome call(const detail::Invocation& call) const { return runner.run(kind, call); }
      detail::PipelineRunner& runner;
      Kind kind;
    } const caller{*runner_, kind};
    const auto bound = bind<Args...>();
    return detail::call_through<detail::ResultOf<Function, Module, Args...>>(
        caller, &bound, std::forward<Args>(args)...);
  }

  std::shared_ptr<Module> module_;
  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::PipelineRunner> runner_;
};

}  // namespace blockgraph
