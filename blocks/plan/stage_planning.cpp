#include "blockgraph/blocks/plan/stage_planning.h"

#include <algorithm>
#include <ostream>

#include "blockgraph/blocks/plan/config_change.h"
#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/draw/profile_match.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
namespace detail {

void check_ratio(std::string_view operation, double per_byte) {
  if (std::isfinite(per_byte) && per_byte >= 0) return;
  fail("{}: multiply_adds_per_byte is {}, and must be finite and at least 0.", operation, per_byte);
}

void require_backward(std::string_view operation, const GraphData& graph) {
  if (!graph.modes.grad)
    fail(
        "{}: this trace was made under NoGradGuard, so it has no backward. Trace again with "
        "gradients enabled.",
        operation);
}

StagePlanner::StagePlanner(const Block& root, const Graph& graph, const StageOptions& options)
    : root_(root), graph_(GraphAccess::data(graph)), memory_(graph_) {
  if (options.micro_batches &&
      (options.micro_batches < 1 || options.micro_batches > kMaxMicroBatches))
    fail("stages: micro_batches is {}, and must be from 1 to {}.", *options.micro_batches,
         kMaxMicroBatches);
  if (options.replicas < 1)
    fail("stages: replicas is {}, and must be at least 1.", options.replicas);
  if (options.optimizer_tensors < 0)
    fail("stages: optimizer_tensors is {}, and must be at least 0.", options.optimizer_tensors);
  check_ratio("stages", options.multiply_adds_per_byte);
  if (options.profile) require_profile_of("stages", graph_, *options.profile);
  for (const NodeId node : all_nodes(graph_))
    forward_.push_back(options.profile
                           ? options.profile->seconds(node)
                           : estimated_cost(graph_, graph_[node], options.multiply_adds_per_byte));
}

std::vector<double> StagePlanner::costs() const {
  std::vector<double> costs = backward_costs(graph_, memory_, forward_).whole;
  std::ranges::transform(costs, forward_, costs.begin(), std::plus());
  return costs;
}

PlannedStages StagePlanner::stages(const StageOptions& options) const {
  PlannedStages planned{cut_by_stage(graph_)};
  const int stages = static_cast<int>(planned.cut.nodes.size());
  const int workers = options.workers.value_or(default_workers(options.schedule, stages));
  if (!can_share(options.schedule, stages, workers))
    fail("stages: there are {}, but workers is {}. {}", stages, workers, kSharingRule);
  planned.micro_batches = options.micro_batches.value_or(default_micro_batches(stages > 1));
  planned.timetable = make_timetable(options.schedule, stages, workers, planned.micro_batches);

  std::vector<int> under_way(stages);
  std::vector<int> most(stages);
  for (const std::vector<Action>& actions : planned.timetable) {
    for (const Action& action : actions) {
      if (!action.backward)
        most[action.stage] = std::max(most[action.stage], ++under_way[action.stage]);
      if (action.backward && action.weights == splits_backward(options.schedule, action.stage))
        --under_way[action.stage];
    }
  }
  std::unordered_set<std::string> paths;
  for (const BlockData& block : Tree::of(root_).blocks) {
    if (options.replicas > 1 && block.type == BlockType::kParameter && block.scope->sharded())
      paths.insert(block.scope->path());
  }
  const auto is_sharded = [&](ValueId id) { return paths.contains(graph_[id].name); };
  for (int stage = 0; stage < stages; ++stage) {
    planned.memory.emplace_back(graph_, memory_, planned.cut.nodes[stage], is_sharded,
                                StageMemory::Setting{options.replicas, options.optimizer_tensors,
                                                     most[stage], planned.micro_batches > 1});
  }
  return planned;
}

StageCosts StagePlanner::costs_of(const PlannedStages& stages, Schedule schedule) const {
  const size_t count = stages.cut.nodes.size();
  StageCosts costs{std::vector<StageTimes>(count, {0, 0}), std::vector<double>(count)};
  const BackwardCosts backward = backward_costs(graph_, memory_, forward_);
  for (size_t n = 0; n < graph_.nodes.size(); ++n) {
    const int stage = stages.cut.stages[n];
    const double later = splits_backward(schedule, stage) ? backward.weights[n] : 0;
    costs.times[stage].forward += forward_[n];
    costs.times[stage].backward += backward.whole[n] - later;
    costs.times[stage].weights += later;
    costs.recomputed[stage] += backward.recomputed[n];
  }
  return costs;
}

StageReport StagePlanner::report(const StageOptions& options) const {
  const PlannedStages planned = stages(options);
  const std::vector<StageTimes> times = costs_of(planned, options.schedule).times;
  StageReport report{.micro_batches = planned.micro_batches};
  double total = 0;
  for (size_t s = 0; std::string& path : first_blocks(graph_, planned.cut)) {
    const double load = times[s].forward + times[s].backward + times[s].weights;
    const StageMemory::Prediction memory = planned.memory[s++].predict({});
    report.stages.push_back({std::move(path), load, memory.weights, memory.peak});
    total += load;
  }
  for (const Transfer& transfer : planned.cut.transfers) {
    for (const ValueId value : transfer.values)
      report.stages[transfer.from].sent_bytes += bytes_of(graph_[value].type);
  }
  if (total == 0) return report;
  for (StageLoad& stage : report.stages) stage.load /= total;
  const double duration =
      std::ranges::max(simulate(planned.timetable, times), {}, &TimedAction::end).end;
  report.bubble =
      std::max(0.0, 1 - total * planned.micro_batches / (duration * std::ssize(planned.timetable)));
  return report;
}

}  // namespace detail

Timeline TracedGraph::timeline(const StageOptions& options) const {
  using enum Timeline::Kind;
  const detail::StagePlanner planner(traced_->root(), traced_->graph(), options);
  const detail::PlannedStages stages = planner.stages(options);
  const detail::StageCosts costs = planner.costs_of(stages, options.schedule);
  const std::vector<detail::TimedAction> actions = detail::simulate(stages.timetable, costs.times);
  const double duration = std::ranges::max(actions, {}, &detail::TimedAction::end).end;
  std::map<std::pair<int, Timeline::Kind>, std::vector<int>> senders;
  for (const detail::Transfer& transfer : stages.cut.transfers) {
    senders[{transfer.to, kForward}].push_back(transfer.from);
    senders[{transfer.from, kBackward}].push_back(transfer.to);
  }
  Timeline timeline{.workers = static_cast<int>(stages.timetable.size()),
                    .in_seconds = options.profile.has_value()};
  const double unit = timeline.in_seconds || duration == 0 ? 1 : duration;
  for (const detail::TimedAction& action : actions) {
    const auto add = [&](Timeline::Kind kind, double end, int from = 0) {
      timeline.events.push_back(
          {kind, action.stage, action.micro_batch, action.start / unit, end / unit, from});
    };
    for (const int from : senders[{action.stage, action.kind()}])
      add(kTransfer, action.start, from);
    add(action.kind(), action.end);
    if (const double again = costs.recomputed[action.stage];
        action.kind() == kBackward && again > 0)
      add(kRecompute, action.start + again);
  }
  return timeline;
}

StageReport TracedGraph::stage_report(const StageOptions& options) const {
  return detail::StagePlanner(traced_->root(), traced_->graph(), options).report(options);
}

StageReport TracedGraph::balance_stages(int stages, const StageOptions& options) const {
  if (stages < 1)
    detail::fail("balance_stages: the number of stages is {}, and must be at least 1.", stages);
  const detail::StagePlanner planner(traced_->root(), traced_->graph(), options);
  detail::ConfigChange change(traced_->root());
  change.set_stages(
      detail::Balancer(planner.graph(), change.modules(), planner.costs()).choose(stages));
  StageReport report = planner.report(options);
  change.keep();
  return report;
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
