#pragma once

#include "blockgraph/blocks/loss.h"
#include "blockgraph/blocks/pipeline_runner.h"

namespace blockgraph {

/// Runs function(module, args...) once for each micro-batch. Without stages it runs for real, as in
/// `Net::call_with`. With stages it runs lazily, and the stages then run its ops.
///
/// With several processes, each makes the same calls; a tensor that a process's stages do not read
/// may be lazy there. With replicas, each passes its own share of the batch, and "the whole batch"
/// is all shares together.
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

  /// Finds which tensors this process holds, shards those that are to be, and runs nothing. With
  /// stages, it traces and checks all that a step would. Tensors may be lazy, and the model
  /// deferred. It leaves the model as `Net::trace` does.
  template <class... Args>
  void prepare(Args&&... args) const {
    const auto bound = bind<Args...>();
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    runner_->run(detail::make_pipeline_call(Kind::kPrepare, kReturnsLoss<Args...>, &bound, held));
  }

  /// Returns the tensors of this process's stages, to materialize, load or save. Call `prepare`,
  /// `step` or `forward` first, since only a trace shows which stage reads which tensor.
  Part part() const { return runner_->part(); }
  /// Returns the parameters of this process's stages, for the optimizer. With ranks, call
  /// `prepare`, `step` or `forward` first. With threads, these are all the parameters. For a
  /// sharded parameter it has this replica's rows.
  std::vector<at::Tensor> parameters() const { return named_parameters().values(); }
  /// Returns the same parameters by their paths, as for groups with and without weight decay.
  torch::OrderedDict<std::string, at::Tensor> named_parameters() const {
    return runner_->named_parameters();
  }

  /// Returns the metrics of the last call's `Loss`, summed over the whole batch.
  std::map<std::string, at::Tensor> metrics() const { return runner_->metrics(); }

  /// Scales the gradients so that the norm of the whole model's is at most `max_norm`, and returns
  /// the norm that they had. If that is not finite, they stay as they are. Every rank has to call
  /// this.
  double clip_grad_norm(double max_norm) const {
    return runner_->clip_grad_norm(max_norm, nullptr);
  }
  /// Does the same for the gradients of a subset. Each rank passes those of its `parameters()` that
  /// belong to it, which may be none. With an infinite `max_norm`, this only measures.
  double clip_grad_norm(double max_norm, const std::vector<at::Tensor>& subset) const {
    return runner_->clip_grad_norm(max_norm, &subset);
  }
  /// Whether no gradient on any rank has an infinity or a NaN, and the last step has not dropped
  /// its gradients for one. Every rank has to call this.
  bool has_finite_gradients() const { return runner_->has_finite_gradients(); }
  /// Returns the factor by which the next step scales its loss in backward, if a block has the
  /// precision float16. The gradients that a step leaves are never scaled.
  double loss_scale() const { return runner_->loss_scale(); }

  /// Makes the model whole on every rank, for as long as the result lives, so that it can be
  /// called, traced, served, exported or saved. Training goes on after that. With a `filter`, only
  /// the parameters and buffers that it accepts are gathered. Every rank has to call this.
  Gathered gather(const std::function<bool(const Block& tensor)>& filter = nullptr) const {
    return runner_->gather(filter);
  }

  /// Saves the weights, `state`, and each rank's generators and `values`. Every rank has to call
  /// this with the same folder. Whichever is killed, and whenever, the folder holds the earlier
  /// checkpoint or the new one.
  void save(const std::filesystem::path& folder, const TrainingState& state,
            const SavedValues& values = {}) const {
    runner_->save(folder, state, values);
  }
  /// Saves a run whose state is one optimizer.
  template <std::derived_from<torch::optim::Optimizer> Optimizer>
  void save(const std::filesystem::path& folder, const Optimizer& optimizer,
            const SavedValues& values = {}) const {
    save(folder, {.optimizers = {optimizer}}, values);
  }
  /// Loads what `save` has written under any stages, replicas and sharding, and returns this rank's
  /// values. If that does not fit on some rank, this throws on all of them, with nothing changed.
  SavedValues load(const std::filesystem::path& folder, const TrainingState& state) const {
    return runner_->load(folder, state);
  }
  /// Loads a run whose state is one optimizer.
  template <std::derived_from<torch::optim::Optimizer> Optimizer>
  SavedValues load(const std::filesystem::path& folder, Optimizer& optimizer) const {
    return load(folder, {.optimizers = {optimizer}});
  }

  /// Returns the measured timeline of the last step or forward, with all stages of this replica.
  /// The pipeline needs the option `timeline`.
  Timeline timeline() const { return runner_->timeline(); }

 private:
  template <class>
  friend class Net;
  using Kind = detail::PipelineCall::Kind;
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
    const auto bound = bind<Args...>();
    const auto run = [&](auto& held) {
      return runner_->run(detail::make_pipeline_call(kind, kReturnsLoss<Args...>, &bound, held));
    };
    return detail::call_on_held<detail::ResultOf<Function, Module, Args...>>(
        run, std::forward<Args>(args)...);
  }

  std::shared_ptr<Module> module_;
  std::shared_ptr<Function> function_;
  std::shared_ptr<detail::PipelineRunner> runner_;
};

}  // namespace blockgraph
