// Searches the ways to divide a number of devices into stages and replicas.

#include <algorithm>
#include <numeric>
#include <ostream>

#include "blockgraph/blocks/plan/config_change.h"
#include "blockgraph/blocks/plan/stage_planning.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/planning/budget.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {
namespace {

constexpr int kMaxDevices = 65536;

TrainingOptions checked(const TrainingOptions& options) {
  if (options.devices < 1 || options.devices > kMaxDevices)
    fail("plan_training: devices is {}, and must be from 1 to {}.", options.devices, kMaxDevices);
  if (options.device_bytes < 1)
    fail("plan_training: device_bytes is {}. Set it to the memory of one device.",
         options.device_bytes);
  for (const auto& [name, rate] :
       {std::pair("multiply_adds_per_second", options.multiply_adds_per_second),
        std::pair("link_bytes_per_second", options.link_bytes_per_second)}) {
    if (!std::isfinite(rate) || rate <= 0)
      fail("plan_training: {} is {}, and must be finite and above 0.", name, rate);
  }
  if (!std::isfinite(options.seconds_per_lazy_op) || options.seconds_per_lazy_op < 0)
    fail("plan_training: seconds_per_lazy_op is {}, and must be finite and at least 0.",
         options.seconds_per_lazy_op);
  return options;
}

class LayoutSearch {
 public:
  LayoutSearch(const Block& root, const Graph& graph, const TrainingOptions& options)
      : root_(root),
        options_(checked(options)),
        planner_(root, graph, stage_options({.workers = 1, .replicas = 1})),
        change_(root) {
    change_.clear_checkpoints();
  }

  TrainingPlan run() {
    const std::vector<double> costs = planner_.costs();
    const Balancer balancer(planner_.graph(), change_.modules(), costs);
    const std::vector<CheckpointOption> checkpoints = checkpoint_options(
        planner_.graph(), planner_.memory(), change_.modules(), options_.multiply_adds_per_byte);
    std::optional<Layout> best;
    for (Layout& layout :
         layouts(balancer.most_stages(), std::reduce(costs.begin(), costs.end()))) {
      if (best && layout.seconds >= best->seconds) break;
      layout.stages = balancer.choose(stages_for(layout.workers));
      if (complete(layout, checkpoints) && (!best || layout.seconds < best->seconds))
        best = std::move(layout);
    }
    if (!best) {
      fail(
          "plan_training: no layout fits {} devices of {}. Weights, gradients and the optimizer's "
          "state alone take {} on some device. {}",
          options_.devices, byte_size(options_.device_bytes), byte_size(least_kept_),
          least_kept_ > options_.device_bytes
              ? "Use more devices."
              : "Trace a smaller micro-batch, or use more devices.");
    }
    apply(*best);
    const StageOptions chosen = stage_options(*best);
    TrainingPlan plan{.options = {.micro_batches = chosen.micro_batches,
                                  .schedule = chosen.schedule,
                                  .workers = best->workers,
                                  .replicas = best->replicas},
                      .sharded = best->sharded,
                      .recomputed = best->recomputed,
                      .seconds = best->seconds,
                      .stages = planner_.report(chosen)};
    for (const Scope* block : best->checkpointed) plan.checkpointed.push_back(block->path());
    change_.keep();
    return plan;
  }

 private:
  struct Layout {
    int workers = 1, replicas = 1;
    bool sharded = false;
    /// Until the layout is complete, this is a time that its step cannot beat.
    double seconds = 0;
    double recomputed = 0;
    std::vector<std::pair<const Scope*, int>> stages;
    std::vector<const Scope*> checkpointed;
  };

  int stages_for(int workers) const {
    return options_.schedule == Schedule::kInterleaved1F1B && workers > 1 ? 2 * workers : workers;
  }

  StageOptions stage_options(const Layout& layout) const {
    return {.micro_batches = (options_.micro_batches - 1) / layout.replicas + 1,
            .schedule = options_.schedule,
            .workers = layout.workers,
            .multiply_adds_per_byte = options_.multiply_adds_per_byte,
            .replicas = layout.replicas,
            .optimizer_tensors = options_.optimizer_tensors};
  }

  /// Returns the layouts that use every device, the most promising first. `cost` is that of one
  /// micro-batch.
  std::vector<Layout> layouts(int most_stages, double cost) const {
    std::vector<Layout> all;
    for (int workers = 1; workers <= options_.devices && stages_for(workers) <= most_stages;
         ++workers) {
      Layout layout{workers, options_.devices / workers};
      if (options_.devices % workers != 0 || layout.replicas > options_.micro_batches) continue;
      // The last worker has all its work to do once the first forward has reached it.
      const double forwards_before = (workers - 1) / (3.0 * stages_for(workers));
      layout.seconds =
          cost *
          (static_cast<double>(*stage_options(layout).micro_batches) / workers + forwards_before) /
          options_.multiply_adds_per_second;
      all.push_back(layout);
      layout.sharded = true;
      if (layout.replicas > 1) all.push_back(layout);
    }
    if (all.empty()) {
      fail(
          "plan_training: {} devices cannot all be used, since the model has room for {} stages "
          "and {} micro-batches for as many replicas. Use fewer devices, or more micro-batches.",
          options_.devices, most_stages, options_.micro_batches);
    }
    std::ranges::stable_sort(all, {}, &Layout::seconds);
    return all;
  }

  void apply(const Layout& layout) const {
    change_.set_stages(layout.stages);
    change_.clear_checkpoints();
    for (const Scope* block : layout.checkpointed)
      change_.of(*block).activation_checkpointing(true);
    change_.for_each([](BlockConfig& config) {
      if (config.sharded() == true) config.sharded(std::nullopt);
    });
    if (layout.sharded && !root_.config().sharded()) root_.config().sharded(true);
  }

  /// Chooses the layout's checkpoints and predicts its time. Returns false if it does not fit.
  bool complete(Layout& layout, std::span<const CheckpointOption> checkpoints) {
    apply(layout);
    const PlannedStages stages = planner_.stages(stage_options(layout));
    const int64_t stages_a_worker = std::ssize(stages.memory) / layout.workers;
    const int64_t kept =
        std::ranges::max_element(stages.memory, {}, &StageMemory::kept_bytes)->kept_bytes() *
        stages_a_worker;
    least_kept_ = std::min(least_kept_, kept);
    if (kept > options_.device_bytes) return false;
    for (const StageMemory& stage : stages.memory) {
      const auto blocks =
          checkpoint_stage(stage, checkpoints, options_.device_bytes / stages_a_worker);
      if (!blocks) return false;
      layout.checkpointed.insert(layout.checkpointed.end(), blocks->begin(), blocks->end());
    }
    apply(layout);
    predict_time(layout, stages);
    return true;
  }

  /// Transfers run beside the compute, so a pass takes as long as the slower of the two.
  void predict_time(Layout& layout, const PlannedStages& stages) const {
    auto [times, recomputed] = planner_.costs_of(stages, options_.schedule);
    double forward = 0;
    for (const StageTimes& time : times) forward += time.forward;
    layout.recomputed = std::reduce(recomputed.begin(), recomputed.end()) / std::max(forward, 1.0);

    const double per_sent_byte = options_.multiply_adds_per_second / options_.link_bytes_per_second;
    const double per_shared_byte = per_sent_byte * (layout.replicas - 1) / layout.replicas;
    std::vector<double> crossing(times.size());
    for (const Transfer& transfer : stages.cut.transfers) {
      for (const ValueId value : transfer.values)
        crossing[transfer.from] += planner_.memory().storage_bytes(value) * per_sent_byte;
    }
    std::vector<double> afterwards(layout.workers);
    for (size_t s = 0; s < times.size(); ++s) {
      const StageMemory::Parameters& parameters = stages.memory[s].parameters();
      StageTimes& time = times[s];
      const double gathering = parameters.sharded * per_shared_byte + crossing[s];
      const double scattering = parameters.sharded_trained * per_shared_byte;
      time.forward = std::max(time.forward, gathering);
      time.backward =
          std::max(time.backward, time.weights > 0 ? gathering : gathering + scattering);
      if (time.weights > 0) time.weights = std::max(time.weights, scattering);
      // Whole gradients are summed in two rounds, during the last backward unless that is split.
      const double summing = 2 * parameters.whole_trained * per_shared_byte;
      afterwards[s % layout.workers] +=
          std::max(0.0, summing - (time.weights > 0 ? 0 : time.backward));
      // An update reads the gradient, and reads and writes the parameter and its state.
      const int64_t updated =
          parameters.whole_trained + parameters.sharded_trained / layout.replicas;
      afterwards[s % layout.workers] +=
          updated * (3.0 + 2 * options_.optimizer_tensors) * options_.multiply_adds_per_byte;
    }
    double end = 0;
    for (const TimedAction& action : simulate(stages.timetable, times))
      end = std::max(end, action.end + afterwards[action.stage % layout.workers]);
    // The first micro-batch's transfers up the stages and the last one's back are hidden by
    // nothing.
    layout.seconds = (end + 2 * std::reduce(crossing.begin(), crossing.end())) /
                     options_.multiply_adds_per_second;
    if (times.size() == 1) return;
    layout.seconds += static_cast<double>(planner_.graph().nodes.size()) * stages.micro_batches *
                      options_.seconds_per_lazy_op;
  }

  Block root_;
  TrainingOptions options_;
  StagePlanner planner_;
  ConfigChange change_;
  int64_t least_kept_ = std::numeric_limits<int64_t>::max();
};

}  // namespace
}  // namespace detail

TrainingPlan TracedGraph::plan_training(const TrainingOptions& options) const {
  detail::require_backward("plan_training", detail::GraphAccess::data(traced_->graph()));
  return detail::LayoutSearch(traced_->root(), traced_->graph(), options).run();
}

std::ostream& operator<<(std::ostream& stream, const TrainingPlan& plan) {
  stream << fmt::format(
      "Stages: {}\nReplicas: {}{}\nCheckpointed blocks: {}, which recompute {:.0f}% of forward\n",
      plan.stages.stages.size(), plan.options.replicas,
      plan.sharded ? ", with sharded parameters" : "", plan.checkpointed.size(),
      100 * plan.recomputed);
  return stream << plan.stages
                << fmt::format(
                       "Step: {:.3g} s\nThese figures are predictions, and nothing was measured.\n",
                       plan.seconds);
}

}  // namespace blockgraph
