#pragma once

#include <filesystem>

#include "blockgraph/blocks/invocation.h"
#include "blockgraph/blocks/loss.h"
#include "blockgraph/blocks/part.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace torch::optim {
class Optimizer;
}

namespace blockgraph {

/// Your own values in a checkpoint, such as the step: integers, doubles, bools, strings and
/// tensors.
using SavedValues = std::map<std::string, c10::IValue>;

/// Whether `Pipeline::save` has completed in this folder. Throws if it holds other weights.
BLOCKGRAPH_API bool has_checkpoint(const std::filesystem::path& folder);

namespace detail {

/// All of a pipeline that does not depend on its function's types.
class BLOCKGRAPH_API PipelineRunner {
 public:
  enum class Kind : uint8_t { kPrepare, kStep, kForward };

  PipelineRunner(const Block& root, PipelineOptions options);
  PipelineRunner(const PipelineRunner&) = delete;
  PipelineRunner& operator=(const PipelineRunner&) = delete;
  ~PipelineRunner();

  Outcome run(Kind kind, const Invocation& call, bool returns_loss);
  Part part() const;
  std::vector<at::Tensor> parameters() const;
  Timeline timeline() const;
  std::map<std::string, at::Tensor> metrics() const;
  double clip_grad_norm(double max_norm);
  bool has_finite_gradients();
  void save(const std::filesystem::path& folder, const torch::optim::Optimizer& optimizer,
            const SavedValues& values);
  SavedValues load(const std::filesystem::path& folder, torch::optim::Optimizer& optimizer);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// Runs function(module, args...) on micro-batches, cut by the blocks' stages. The function runs
/// lazily once for each micro-batch, and the stages then run its ops. With several processes, each
/// makes the same calls; a tensor that a process's stages do not read may be lazy there. With
/// replicas, each passes its own share of the batch, and "the whole batch" is all shares together.
template <class Module, class Function>
class Pipeline {
 public:
  /// Adds the gradient of the mean loss to each grad(), and returns that loss on every rank. The
  /// function returns a `Loss`, or a micro-batch's mean, which counts by its share of the samples.
  /// If any stage fails, this throws on every rank, with gradients and buffers as they were.
  template <class... Args>
  at::Tensor step(Args&&... args) const {
    static_assert(kReturnsLoss<Args...> ||
                      std::convertible_to<detail::ResultOf<Function, Module, Args...>, at::Tensor>,
                  "step needs a function that returns the loss as a tensor or as a bg::Loss");
    auto loss = call(Kind::kStep, std::forward<Args>(args)...);
    if constexpr (kReturnsLoss<Args...>) {
      return loss.sum.div(loss.count.to(loss.sum.device()));
    } else {
      return loss;
    }
  }

  /// Returns the function's result for the whole batch on every rank, without gradients. Tensors
  /// are joined along the split dimension, and scalars are averaged. All parts of a `Loss` are
  /// summed. With replicas, a joined tensor has this replica's samples.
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
            &bound, held),
        kReturnsLoss<Args...>);
  }

  /// Returns the tensors of this process's stages, to materialize, load or save. Call `prepare`,
  /// `step` or `forward` first, since only a trace shows which stage reads which tensor.
  Part part() const { return runner_->part(); }
  /// Returns the parameters of this process's stages, for the optimizer. With ranks, call
  /// `prepare`, `step` or `forward` first. With threads, these are all the parameters. For a
  /// sharded parameter it has this replica's rows.
  std::vector<at::Tensor> parameters() const { return runner_->parameters(); }

  /// Returns the metrics of the last call's `Loss`, summed over the whole batch.
  std::map<std::string, at::Tensor> metrics() const { return runner_->metrics(); }

  /// Scales the gradients so that the norm of the whole model's is at most `max_norm`, and returns
  /// the norm that they had. If that is not finite, they stay as they are. Every rank has to call
  /// this.
  double clip_grad_norm(double max_norm) const { return runner_->clip_grad_norm(max_norm); }
  /// Whether no gradient on any rank has an infinity or a NaN. Every rank has to call this.
  bool has_finite_gradients() const { return runner_->has_finite_gradients(); }

  /// Saves the weights, the optimizer's state and learning rates, the CPU generator and rank 0's
  /// `values`. Every rank has to call this with the same folder. Whichever is killed, and whenever,
  /// the folder holds the earlier checkpoint or the new one.
  void save(const std::filesystem::path& folder, const torch::optim::Optimizer& optimizer,
            const SavedValues& values = {}) const {
    runner_->save(folder, optimizer, values);
  }
  /// Loads what `save` has written under any stages, replicas and sharding, and returns its values.
  /// If that does not fit on some rank, this throws on all of them, with nothing changed.
  SavedValues load(const std::filesystem::path& folder, torch::optim::Optimizer& optimizer) const {
    return runner_->load(folder, optimizer);
  }

  /// Returns the measured timeline of the last step or forward, with all stages of this replica.
  /// The pipeline needs the option `timeline`.
  Timeline timeline() const { return runner_->timeline(); }

 private:
  template <class>
  friend class Net;
  using Kind = detail::PipelineRunner::Kind;
  template <class... Args>
  static constexpr bool kReturnsLoss =
      std::same_as<detail::ResultOf<Function, Module, Args...>, Loss>;

  Pipeline(const Block& root, std::shared_ptr<Module> module, Function function,
           PipelineOptions options)
      : module_(std::move(module)),
        function_(std::make_shared<Function>(std::move(function))),
        runner_(std::make_shared<detail::PipelineRunner>(root, std::move(options))) {}

  template <class... Args>
  auto bind() const {
    using Result = detail::ResultOf<Function, Module, Args...>;
    return std::function<Result(detail::Held<Args> & ...)>([this](auto&... held) {
      if constexpr (kReturnsLoss<Args...>) {
        Loss loss = detail::call_on(*function_, *module_, held...);
        detail::require_well_formed(loss);
        return loss;
      } else {
        return detail::call_on(*function_, *module_, held...);
      }
    });
  }

  template <class... Args>
  auto call(Kind kind, Args&&... args) const {
    struct {
      detail::Outcome call(const detail::Invocation& call) const {
        return runner.run(kind, call, returns_loss);
      }
      detail::PipelineRunner& runner;
      Kind kind;
      bool returns_loss;
    } const caller{*runner_, kind, kReturnsLoss<Args...>};
    const auto bound = bind<Args...>();
    return detail::call_through<detail::ResultOf<Function, Module, Args...>>(
        caller, &bound, std::forward<Args>(args)...);
  }

  std::shared_ptr<Module> module_;
  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::PipelineRunner> runner_;
};

}  // namespace blockgraph
