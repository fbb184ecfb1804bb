// Chooses and judges a config from a trace alone.

#include <algorithm>
#include <numeric>
#include <ostream>
#include <set>

#include "blockgraph/blocks/trace.h"
#include "blockgraph/blocks/trace_family.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/draw/profile_match.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/pipeline/cut.h"
#include "blockgraph/lazy/pipeline/schedule.h"
#include "blockgraph/lazy/planning/balance.h"
#include "blockgraph/lazy/planning/budget.h"
#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/run/stopwatch.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace {

using detail::GraphAccess;
using detail::GraphData;

/// Puts every block's config back unless it is told to keep them.
class ConfigChange {
 public:
  explicit ConfigChange(const Block& root) {
    for (const detail::BlockData& block : detail::Tree::of(root).blocks) {
      BlockConfig* config = block.identity->config.get();
      before_.try_emplace(config, config, *config);
      if (block.type == BlockType::kModule) modules_.insert(config);
    }
  }
  ConfigChange(const ConfigChange&) = delete;
  ConfigChange& operator=(const ConfigChange&) = delete;
  ~ConfigChange() {
    for (const auto& [key, entry] : before_) *entry.first = entry.second;
  }

  const detail::ConfigSet& modules() const { return modules_; }
  BlockConfig& of(const Scope& scope) const { return *before_.at(&scope.config()).first; }
  void for_each(c10::function_ref<void(BlockConfig&)> change) const {
    for (const auto& [key, entry] : before_) change(*entry.first);
  }
  void keep() { before_.clear(); }

 private:
  std::unordered_map<const BlockConfig*, std::pair<BlockConfig*, BlockConfig>> before_;
  detail::ConfigSet modules_;
};

void check_ratio(std::string_view operation, double per_byte) {
  if (std::isfinite(per_byte) && per_byte >= 0) return;
  detail::fail("{}: multiply_adds_per_byte is {}, and must be finite and at least 0.", operation,
               per_byte);
}

std::vector<double> forward_costs(const Graph& graph, const StageOptions& options) {
  const GraphData& data = GraphAccess::data(graph);
  if (options.micro_batches < 1 || options.micro_batches > detail::kMaxMicroBatches) {
    detail::fail("stages: micro_batches is {}, and must be from 1 to {}.", options.micro_batches,
                 detail::kMaxMicroBatches);
  }
  check_ratio("stages", options.multiply_adds_per_byte);
  if (options.profile) detail::require_profile_of("stages", data, *options.profile);
  std::vector<double> costs;
  for (const NodeId node : detail::all_nodes(data)) {
    costs.push_back(options.profile
                        ? options.profile->seconds(node)
                        : detail::estimated_cost(data, data[node], options.multiply_adds_per_byte));
  }
  return costs;
}

/// One step of the stages as they are set, played through on costs.
struct PlannedStep {
  PlannedStep(const GraphData& graph, const detail::MemoryModel& memory,
              std::span<const double> forward, const StageOptions& options)
      : cut(detail::cut_by_stage(graph)),
        times(cut.nodes.size(), {0, 0}),
        recomputed(times.size()) {
    const int stages = static_cast<int>(times.size());
    workers = options.workers.value_or(detail::default_workers(options.schedule, stages));
    if (!detail::can_share(options.schedule, stages, workers))
      detail::fail("stages: there are {}, but workers is {}. {}", stages, workers,
                   detail::kSharingRule);
    const detail::BackwardCosts backward = detail::backward_costs(graph, memory, forward);
    for (size_t n = 0; n < graph.nodes.size(); ++n) {
      times[cut.stages[n]].forward += forward[n];
      times[cut.stages[n]].backward += backward.whole[n];
      recomputed[cut.stages[n]] += backward.recomputed[n];
    }
    actions = detail::simulate(
        detail::make_timetable(options.schedule, stages, workers, options.micro_batches), times);
    duration = std::ranges::max(actions, {}, &detail::TimedAction::end).end;
  }

  detail::Cut cut;
  /// The times of each stage.
  std::vector<detail::StageTimes> times;
  std::vector<double> recomputed;
  int workers = 1;
  std::vector<detail::TimedAction> actions;
  double duration = 0;
};

StageReport report_stages(const GraphData& graph, const detail::MemoryModel& memory,
                          std::span<const double> forward, const StageOptions& options) {
  const PlannedStep step(graph, memory, forward, options);
  const detail::Cut& cut = step.cut;
  std::vector<int> under_way(cut.nodes.size());
  std::vector<int> most = under_way;
  for (const detail::TimedAction& action : step.actions)
    most[action.stage] =
        std::max(most[action.stage], under_way[action.stage] += action.backward ? -1 : 1);
  StageReport report{std::vector<StageLoad>(most.size()), options.micro_batches};
  double total = 0;
  for (size_t s = 0; std::string& path : detail::first_blocks(graph, cut)) {
    const detail::MemoryUse use =
        memory.simulate(cut.nodes[s], detail::checkpoint_regions(graph, cut.nodes[s]));
    StageLoad& stage = report.stages[s];
    stage.first_block = std::move(path);
    total += stage.load = step.times[s].forward + step.times[s].backward;
    stage.weight_bytes = use.weights;
    stage.peak_bytes = use.weights + use.gradients + use.working + (most[s++] - 1) * use.held;
  }
  for (const detail::Transfer& transfer : cut.transfers) {
    for (const ValueId value : transfer.values)
      report.stages[transfer.from].sent_bytes += detail::bytes_of(graph[value].type);
  }
  if (total == 0) return report;
  for (StageLoad& stage : report.stages) stage.load /= total;
  report.bubble = std::max(0.0, 1 - total * options.micro_batches / (step.duration * step.workers));
  return report;
}

}  // namespace

Timeline TracedGraph::timeline(const StageOptions& options) const {
  using enum Timeline::Kind;
  const GraphData& data = GraphAccess::data(cache_->graph());
  const PlannedStep step(data, detail::MemoryModel(data), forward_costs(cache_->graph(), options),
                         options);
  std::map<std::pair<int, bool>, std::vector<int>> senders;
  for (const detail::Transfer& transfer : step.cut.transfers) {
    senders[{transfer.to, false}].push_back(transfer.from);
    senders[{transfer.from, true}].push_back(transfer.to);
  }
  Timeline timeline{.workers = step.workers, .in_seconds = options.profile.has_value()};
  const double unit = timeline.in_seconds || step.duration == 0 ? 1 : step.duration;
  for (const detail::TimedAction& action : step.actions) {
    const auto add = [&](Timeline::Kind kind, double end, int from = 0) {
      timeline.events.push_back(
          {kind, action.stage, action.micro_batch, action.start / unit, end / unit, from});
    };
    for (const int from : senders[{action.stage, action.backward}])
      add(kTransfer, action.start, from);
    add(action.backward ? kBackward : kForward, action.end);
    if (const double again = step.recomputed[action.stage]; action.backward && again > 0)
      add(kRecompute, action.start + again);
  }
  return timeline;
}

Profile TracedGraph::measure(const detail::Invocation& call) const {
  if (auto fixed = cache_->at(call)) return TracedGraph(std::move(fixed)).measure(call);
  detail::allow_tolerable(cache_->requested().check(call));
  const detail::Runner& runner = cache_->runner();
  const std::vector<at::Tensor> inputs = runner.for_rehearsal(call.arguments.tensors);
  std::vector<double> best(cache_->graph().nodes().size(), std::numeric_limits<double>::infinity());
  constexpr int kRuns = 3;
  for (int run = 0; run < kRuns; ++run) {
    runner.replay().rehearse(inputs, [&](NodeId node, auto, detail::RunNode run_node) {
      const detail::Stopwatch stopwatch;
      const std::span<const at::Tensor> outputs = run_node();
      double& seconds = best[detail::index(node)];
      seconds =
          std::min(seconds, stopwatch.seconds(outputs.empty() ? at::kCPU : outputs[0].device()));
    });
  }
  return {cache_->graph(), std::move(best)};
}

int64_t TracedGraph::largest_to_fit(const std::string& dim, int64_t bytes, DimValues others) const {
  constexpr std::string_view kOperation = "largest_to_fit";
  const detail::NamedDims& named = detail::TraceFamily::of(*cache_, kOperation).named();
  const Dim& range = named.dims()[named.position_of(dim, kOperation)];
  const auto value_after = [&](int64_t steps) { return range.min() + steps * range.step(); };
  const auto peak_after = [&](int64_t steps) {
    others[dim] = value_after(steps);
    const Summary at_point = TracedGraph(cache_->at(others, kOperation)).summary(0);
    return std::max(at_point.peak_training_bytes, at_point.peak_inference_bytes);
  };
  const auto all = std::views::iota(int64_t{0}, detail::count_of(range));
  const auto fits = [&](int64_t steps) { return peak_after(steps) <= bytes; };
  const auto fitting = static_cast<int64_t>(std::ranges::partition_point(all, fits) - all.begin());
  if (fitting > 0) return value_after(fitting - 1);
  detail::fail("largest_to_fit: even {}={} takes {}, which is more than the budget of {}.", dim,
               range.min(), detail::byte_size(peak_after(0)), detail::byte_size(bytes));
}

int64_t TracedGraph::unread_bytes() const {
  std::unordered_set<std::string_view> read;
  for (const detail::NodeData& node : GraphAccess::data(cache_->graph()).nodes) {
    for (const ValueId input : node.inputs) read.insert(cache_->graph().value(input).name());
  }
  // Tensors that set_data has tied take their memory once.
  const std::vector<Block> tensors = Part(cache_->root()).tensors();
  std::set<detail::Extent> counted;
  for (const Block& block : tensors) {
    if (read.contains(block.path())) counted.emplace(block.origin().tensor);
  }
  int64_t bytes = 0;
  for (const Block& block : tensors) {
    if (counted.emplace(block.origin().tensor).second)
      bytes += detail::bytes_of(TensorType::of(block.origin().tensor));
  }
  return bytes;
}

CheckpointReport TracedGraph::checkpoint_to_fit(int64_t bytes,
                                                double multiply_adds_per_byte) const {
  check_ratio("checkpoint_to_fit", multiply_adds_per_byte);
  const GraphData& data = GraphAccess::data(cache_->graph());
  if (!data.modes.grad)
    detail::fail(
        "checkpoint_to_fit: this trace was made under NoGradGuard, so it has no backward. "
        "Trace again with gradients enabled.");
  ConfigChange change(cache_->root());
  change.for_each([](BlockConfig& config) {
    if (config.activation_checkpointing() == true) config.activation_checkpointing(std::nullopt);
  });
  const detail::CheckpointChoice choice = detail::choose_checkpoints(
      data, change.modules(), std::max<int64_t>(bytes, 0), unread_bytes(), multiply_adds_per_byte);
  if (choice.peak_bytes > bytes) {
    detail::fail(
        "checkpoint_to_fit: no choice of blocks fits in {} bytes. The smallest feasible budget is "
        "{} bytes ({}). For less, lower the batch size or use a pipeline.",
        bytes, choice.peak_bytes, detail::byte_size(choice.peak_bytes));
  }
  CheckpointReport report{{}, choice.peak_bytes, choice.recomputed};
  for (const Scope* block : choice.blocks) {
    change.of(*block).activation_checkpointing(true);
    report.blocks.push_back(block->path());
  }
  change.keep();
  return report;
}

StageReport TracedGraph::stage_report(const StageOptions& options) const {
  const GraphData& data = GraphAccess::data(cache_->graph());
  return report_stages(data, detail::MemoryModel(data), forward_costs(cache_->graph(), options),
                       options);
}

StageReport TracedGraph::balance_stages(int stages, const StageOptions& options) const {
  if (stages < 1)
    detail::fail("balance_stages: the number of stages is {}, and must be at least 1.", stages);
  const GraphData& data = GraphAccess::data(cache_->graph());
  const std::vector<double> forward = forward_costs(cache_->graph(), options);
  const detail::MemoryModel memory(data);
  std::vector<double> costs = detail::backward_costs(data, memory, forward).whole;
  std::ranges::transform(costs, forward, costs.begin(), std::plus());

  ConfigChange change(cache_->root());
  change.for_each([](BlockConfig& config) { config.stage_id(std::nullopt); });
  for (const auto& [block, stage] : detail::choose_stages(data, change.modules(), costs, stages))
    change.of(*block).stage_id(stage);
  StageReport report = report_stages(data, memory, forward, options);
  change.keep();
  return report;
}

std::ostream& operator<<(std::ostream& stream, const CheckpointReport& report) {
  return stream << fmt::format(
             "Checkpointed: {}\nPeak training memory: {}\nRecomputed: {:.0f}% of forward\n",
             report.blocks.empty() ? "nothing" : fmt::to_string(fmt::join(report.blocks, ", ")),
             detail::byte_size(report.peak_training_bytes), 100 * report.recomputed);
}

std::ostream& operator<<(std::ostream& stream, const StageReport& report) {
  stream << "Stage    Load     Weights        Peak        Sent  From\n";
  for (size_t s = 0; const StageLoad& stage : report.stages) {
    stream << fmt::format("{:>5}  {:>5.1f}%  {:>10}  {:>10}  {:>10}  {}\n", s++, 100 * stage.load,
                          detail::byte_size(stage.weight_bytes),
                          detail::byte_size(stage.peak_bytes), detail::byte_size(stage.sent_bytes),
                          stage.first_block);
  }
  return stream << fmt::format("Bubble: {:.1f}% with {} micro-batches\n", 100 * report.bubble,
                               report.micro_batches);
}

}  // namespace blockgraph
