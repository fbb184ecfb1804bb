#pragma once

#include "blockgraph/blocks/invocation.h"
#include "blockgraph/blocks/part.h"
#include "blockgraph/blocks/planning.h"
#include "blockgraph/blocks/summary.h"

namespace blockgraph {

/// All of a trace that does not depend on its result type. Copies share the trace.
class BLOCKGRAPH_API TracedGraph {
 public:
  const Graph& graph() const { return cache_->graph(); }
  /// A row for each module, `depth` levels down, under the present config.
  Summary summary(std::optional<int> depth = std::nullopt) const;
  /// The tensors that a stage reads under the present config. One that no op reads counts to the
  /// stage of the tensor registered before it.
  Part stage(int id) const;

  /// Checkpoints the blocks that bring the summary's peak training memory within `bytes` at the
  /// least recomputation, in place of those that were. An explicit false stays. Throws, with the
  /// smallest feasible budget and nothing changed, if none do.
  CheckpointReport checkpoint_to_fit(int64_t bytes) const;
  /// Replaces every stage_id so that `stages` stages take about the same time.
  StageReport balance_stages(int stages, const StageOptions& options = {}) const;
  /// Of the stages as they are set. Throws if a pipeline could not run them.
  StageReport stage_report(const StageOptions& options = {}) const;

  /// Times each node on real arguments, as the best of three runs. The model stays as it is.
  template <class... Args>
  Profile profile(Args&&... args) const {
    std::tuple<detail::Held<Args>...> held(detail::hold(args)...);
    return measure({detail::leaves_of(held), typeid(void), nullptr});
  }

 protected:
  explicit TracedGraph(std::shared_ptr<detail::TraceCache> cache) : cache_(std::move(cache)) {}
  std::shared_ptr<detail::TraceCache> cache_;

 private:
  Profile measure(const detail::Invocation& call) const;
  /// Of the parameters and buffers that no op reads.
  int64_t unread_bytes() const;
};

/// A traced function of a model, called like that function.
template <class Result>
class Traced : public TracedGraph {
 public:
  /// Replays on the model's live tensors, with autograd. Throws, with nothing changed, for another
  /// shape, dtype, device, constant or train/eval mode than was traced. Other strides, grad modes
  /// and autocast settings get a trace of their own on first use.
  template <class... Args>
  Result operator()(Args&&... args) const {
    const auto* function =
        std::any_cast<std::function<Result(detail::Held<Args> & ...)>>(function_.get());
    return detail::call_through<Result>(*cache_, function, std::forward<Args>(args)...);
  }

 private:
  template <class Module>
  friend class Net;
  Traced(std::shared_ptr<detail::TraceCache> cache, std::any function)
      : TracedGraph(std::move(cache)),
        function_(std::make_shared<const std::any>(std::move(function))) {}

  std::shared_ptr<const std::any> function_;
};

}  // namespace blockgraph
