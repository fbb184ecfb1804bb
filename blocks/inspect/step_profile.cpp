#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <ranges>

#include "blockgraph/blocks/inspect/step_observer.h"
#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {
namespace {

class Timing : public StepObserver {
 public:
  Timing() {
    around_recomputation = [step = std::weak_ptr(self_)](c10::function_ref<void()> work) {
      const std::shared_ptr<Timing*> timing = step.lock();
      if (!timing || !(*timing)->running_) return work();
      (*timing)->recompute(work);
    };
  }

  /// Returns the times, with each recomputation spread over its region as forward's time was.
  std::vector<StepTimes> finish() && {
    for (const BlockCall& region :
         checkpoint_regions(graph_, all_nodes(graph_)) | std::views::reverse) {
      const auto nodes = std::span(times_).subspan(region.begin, region.end - region.begin);
      double forward = 0;
      double recomputation = 0;
      for (const StepTimes& node : nodes) forward += node.forward;
      for (auto each = asked_.lower_bound(region.begin); each != asked_.lower_bound(region.end);
           each = asked_.erase(each))
        recomputation += each->second;
      for (StepTimes& node : nodes)
        node.recomputation += recomputation * node.forward / std::max(forward, 1e-12);
    }
    for (const auto& [node, seconds] : asked_) times_[node].recomputation += seconds;
    return std::move(times_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Returns the seconds since the last call, once the devices have done their work.
  double lap() {
    for (const at::Device device : devices_)
      c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
    const Clock::time_point now = Clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

  void around_op(size_t /*node*/, const c10::OperatorHandle& op, const Stack& stack,
                 c10::function_ref<void()> run) override {
    if (const at::Device device = result_device(op, stack); !device.is_cpu() && !device.is_meta())
      devices_.insert(device);
    lap();
    run();
    times_.push_back({lap()});
  }

  void before_backward(size_t node, const torch::autograd::Node& /*function*/,
                       Gradients /*given*/) override {
    running_ = node;
    lap();
  }

  void recompute(c10::function_ref<void()> work) {
    const size_t node = *running_;
    times_[node].backward += lap();
    work();
    asked_[node] += lap();
  }

  void after_backward(size_t node, Gradients /*given*/, Gradients /*computed*/) override {
    times_[node].backward += lap();
    running_.reset();
  }

  /// Checkpointed regions can outlive the step, and hold this weakly.
  std::shared_ptr<Timing*> self_ = std::make_shared<Timing*>(this);
  std::vector<StepTimes> times_;
  /// The seconds of recomputation that the backward of each node has asked for.
  std::map<size_t, double> asked_;
  std::optional<size_t> running_;
  std::unordered_set<at::Device> devices_;
  Clock::time_point start_;
};

}  // namespace

Profile profile_of(const StepCall& call) {
  Timing timing;
  Graph graph = GraphAccess::make(GraphData(timing.run(call)));
  return Profile::of_step(std::move(graph), std::move(timing).finish());
}

}  // namespace blockgraph::detail
