#pragma once

#include <filesystem>

#include "blockgraph/blocks/invocation.h"
#include "blockgraph/blocks/part.h"
#include "blockgraph/blocks/planning.h"
#include "blockgraph/blocks/summary.h"
#include "blockgraph/blocks/traced_function.h"
#include "blockgraph/lazy/draw/activation_options.h"
#include "blockgraph/lazy/passes/editor.h"

namespace blockgraph {

/// Names tensors for `Traced::with_outputs`: a value of the trace's graph, or the path of a block
/// for all its outputs.
using Tap = std::variant<std::string, Value>;

namespace detail {
struct TracedAccess;
}

/// All of a trace that does not depend on its result type. Copies share the trace.
class BLOCKGRAPH_API TracedGraph {
 public:
  /// Returns the graph. With named dimensions, it is the one at their largest values, and it shows
  /// their expressions.
  const Graph& graph() const { return traced_->described(); }
  /// Returns a table with a row for each module, `depth` levels down, under the present config.
  Summary summary(std::optional<int> depth = std::nullopt) const;
  /// Returns the tensors that a stage reads under the present config. A tensor that no op reads
  /// belongs to the stage of the tensor registered before it.
  Part stage(int id) const;

  /// Returns the largest value of a named dimension for which the summary's peak memory is within
  /// `bytes`: that of training, or of inference if no result needs a gradient. Other dimensions
  /// have the values in `others`, or else their largest. Throws if not even the smallest value
  /// fits.
  int64_t largest_to_fit(const std::string& dim, int64_t bytes, DimValues others = {}) const;

  /// Chooses the blocks to checkpoint so that the summary's peak training memory is within `bytes`
  /// with the least recomputation. The choice replaces the blocks that were checkpointed, and an
  /// explicit false stays. If no choice fits, this throws with the smallest feasible budget and
  /// changes nothing. `multiply_adds_per_byte` describes the device, as in `StageOptions`.
  CheckpointReport checkpoint_to_fit(int64_t bytes,
                                     double multiply_adds_per_byte = kCpuMultiplyAddsPerByte) const;
  /// Replaces every stage_id so that `stages` stages take about the same time.
  StageReport balance_stages(int stages, const StageOptions& options = {}) const;
  /// Divides the devices into stages and replicas, and chooses sharding and checkpointing, for the
  /// shortest predicted step that fits. This replaces the blocks' config, but for an explicit
  /// false. If nothing fits, it throws and changes nothing.
  TrainingPlan plan_training(const TrainingOptions& options) const;
  /// Predicts the load and memory of the stages as they are set. Throws if a pipeline could not run
  /// them.
  StageReport stage_report(const StageOptions& options = {}) const;
  /// Predicts the timeline of one step of the stages as they are set.
  Timeline timeline(const StageOptions& options = {}) const;

  /// Times each node on real arguments, as the best of three runs. The model stays as it is.
  template <class... Args>
  Profile profile(Args&&... args) const {
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    return measure({detail::leaves_of(held), typeid(void), nullptr});
  }

  /// Traces forward on real arguments and draws its values, one PNG for each sample: "a.png" gives
  /// "a-0.png" and so on. Returns the paths. It leaves the model as a trace does.
  template <class... Args>
  std::vector<std::filesystem::path> draw_activations(const std::filesystem::path& file,
                                                      const ActivationOptions& options,
                                                      Args&&... args) const {
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    return draw_activations_of({detail::leaves_of(held), typeid(void), nullptr}, file, options);
  }

 protected:
  explicit TracedGraph(detail::TracedFunction::Pointer erased) : traced_(std::move(erased)) {}
  detail::TracedFunction::Pointer edited(std::function<void(GraphEditor&)> edit) const;
  detail::TracedFunction::Pointer tapped(std::vector<Tap> taps) const;
  detail::TracedFunction::Pointer traced_;

 private:
  friend struct detail::TracedAccess;
  Profile measure(const detail::Invocation& call) const;
  std::vector<std::filesystem::path> draw_activations_of(const detail::Invocation& call,
                                                         const std::filesystem::path& file,
                                                         const ActivationOptions& options) const;
  /// Returns the size of the parameters and buffers that no op reads.
  int64_t unread_bytes() const;
};

/// A traced function of a model, called like that function.
template <class Result>
class Traced : public TracedGraph {
 public:
  /// Runs forward with the blocks' config applied, as the Net does. Throws, with nothing changed,
  /// for another shape, dtype, device or constant than was traced. After `transform`, forward runs
  /// lazily and the edited graph computes the results. Only an optimized trace never runs forward.
  template <class... Args>
  Result operator()(Args&&... args) const {
    return call(*traced_, std::forward<Args>(args)...);
  }

  /// Runs the graph and then eager on these arguments, and throws an error that names the first
  /// node whose results differ. An edited or optimized graph must also give eager's results up to
  /// rounding. The model stays as it is, unless forward changes C++ state; then this counts as a
  /// call.
  template <class... Args>
  void verify(Args&&... args) const {
    if constexpr ((detail::NarrowInteger<Args> || ...)) {
      if (takes_widened<Args...>()) return verify(detail::widen(std::forward<Args>(args))...);
    }
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    traced_->verify(
        detail::make_invocation<Result, detail::Held<Args>...>(function_for<Args...>(), held));
  }

  /// Traces again with these values for the named dimensions, and any others at their largest. The
  /// result has fixed shapes, and the same edits.
  Traced at(const DimValues& values) const { return {traced_->at(values, "at"), function_}; }

  /// Returns the same function with its graph edited. `edit` is kept, and is applied again whenever
  /// a call gives another graph.
  Traced transform(std::function<void(GraphEditor&)> edit) const {
    return {edited(std::move(edit)), function_};
  }

  /// Returns a function that is called like this one, and gives a pair of the result and the tapped
  /// tensors, each with its autograd history. A value is given as it was when made, and a block's
  /// outputs as they leave it. If the result is void, it gives those tensors alone.
  auto with_outputs(std::vector<Tap> taps) const {
    return [traced = Traced(tapped(std::move(taps)), function_)]<class... Args>(Args&&... args) {
      struct {
        detail::Outcome call(const detail::Invocation& invocation) {
          detail::Outcome outcome = erased.call(invocation);
          extras = std::move(outcome.extras);
          return outcome;
        }
        const detail::TracedFunction& erased;
        std::vector<at::Tensor> extras;
      } runner{*traced.traced_, {}};
      if constexpr (std::is_void_v<Result>) {
        traced.call(runner, std::forward<Args>(args)...);
        return std::move(runner.extras);
      } else {
        Result result = traced.call(runner, std::forward<Args>(args)...);
        return std::pair(std::move(result), std::move(runner.extras));
      }
    };
  }

 private:
  template <class Module>
  friend class Net;
  template <class Other>
  friend Traced<Other> optimize_for_inference(const Traced<Other>& traced);

  Traced(detail::TracedFunction::Pointer erased, std::shared_ptr<const std::any> function)
      : TracedGraph(std::move(erased)), function_(std::move(function)) {}

  /// Returns the traced function, or null if the arguments have other types than the traced ones.
  template <class... Args>
  auto function_for() const {
    return std::any_cast<std::function<Result(detail::Held<Args> & ...)>>(function_.get());
  }

  template <class... Args>
  bool takes_widened() const {
    return function_for<detail::Widened<Args>...>() != nullptr;
  }

  template <class... Args>
  Result call(auto& runner, Args&&... args) const {
    if constexpr ((detail::NarrowInteger<Args> || ...)) {
      if (takes_widened<Args...>()) return call(runner, detail::widen(std::forward<Args>(args))...);
    }
    return detail::call_through<Result>(runner, function_for<Args...>(),
                                        std::forward<Args>(args)...);
  }

  std::shared_ptr<const std::any> function_;
};

/// Freezes a trace as a faster function for its shapes, without gradients, on a snapshot of the
/// parameters. It folds constants and batch norms, and runs on the kernels of the overload for a
/// Net. Results differ from eager's by rounding. Throws for a trace that trains or has named
/// dimensions, and if forward changes members or does not give the traced graph when it runs lazily
/// again.
template <class Result>
Traced<Result> optimize_for_inference(const Traced<Result>& traced) {
  return {traced.traced_->optimized(), traced.function_};
}

}  // namespace blockgraph
