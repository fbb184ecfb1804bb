// Chooses and judges a config from a trace alone.

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <chrono>
#include <numeric>
#include <ostream>

#include "blockgraph/blocks/trace.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/graph/cost.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/passes/balance.h"
#include "blockgraph/lazy/passes/budget.h"
#include "blockgraph/lazy/pipeline/cut.h"
#include "blockgraph/lazy/pipeline/schedule.h"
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

std::vector<double> forward_costs(const Graph& graph, const StageOptions& options) {
  const GraphData& data = GraphAccess::data(graph);
  if (options.micro_batches < 1 || options.micro_batches > detail::kMaxMicroBatches) {
    detail::fail("stages: micro_batches is {}, and must be from 1 to {}.", options.micro_batches,
                 detail::kMaxMicroBatches);
  }
  if (options.profile && &GraphAccess::data(options.profile->graph()) != &data)
    detail::fail("stages: the profile is of another trace. Call profile on this one.");
  std::vector<double> costs;
  for (const NodeId node : detail::all_nodes(data)) {
    costs.push_back(options.profile ? options.profile->seconds(node)
                                    : detail::estimated_cost(data, data[node]));
  }
  return costs;
}

StageReport report_stages(const GraphData& graph, const detail::MemoryModel& memory,
                          std::span<const double> forward, int micro_batches) {
  const detail::Cut cut = detail::cut_by_stage(graph);
  const std::vector<double> backward = detail::backward_costs(graph, memory, forward);
  const int count = static_cast<int>(cut.nodes.size());
  StageReport report{std::vector<StageLoad>(count), micro_batches};
  std::vector<detail::StageTimes> times(count, {0, 0});
  double total = 0;
  for (int s = 0; s < count; ++s) {
    for (const NodeId node : cut.nodes[s]) {
      times[s].forward += forward[detail::index(node)];
      times[s].backward += backward[detail::index(node)];
    }
    const detail::MemoryUse use =
        memory.simulate(cut.nodes[s], detail::checkpoint_regions(graph, cut.nodes[s]));
    StageLoad& stage = report.stages[s];
    total += stage.load = times[s].forward + times[s].backward;
    stage.weight_bytes = use.weights;
    stage.peak_bytes = use.weights + use.gradients + use.working +
                       (std::min(count - s, micro_batches) - 1) * use.held;
  }
  for (size_t s = 0; std::string& path : detail::first_blocks(graph, cut))
    report.stages[s++].first_block = std::move(path);
  for (const detail::Transfer& transfer : cut.transfers) {
    for (const ValueId value : transfer.values)
      report.stages[transfer.from].sent_bytes += detail::bytes_of(graph[value].type);
  }
  if (total == 0) return report;
  for (StageLoad& stage : report.stages) stage.load /= total;
  const auto actions =
      detail::simulate(detail::make_timetable(Schedule::k1F1B, count, count, micro_batches), times);
  const double duration = std::ranges::max(actions, {}, &detail::TimedAction::end).end;
  report.bubble = std::max(0.0, 1 - total * micro_batches / (duration * count));
  return report;
}

}  // namespace

double Profile::seconds(NodeId node) const {
  return seconds_[detail::index(graph_.node(node).id())];
}

Profile TracedGraph::measure(const detail::Invocation& call) const {
  const detail::Trace& trace = cache_->stated();
  if (const auto mismatch = trace.check(call); mismatch && !mismatch->incidental)
    throw Error(mismatch->text);
  const detail::Runner& runner = cache_->runner();
  runner.require_data(call.arguments.tensors);
  using Clock = std::chrono::steady_clock;
  Profile profile(graph());
  profile.seconds_.assign(graph().nodes().size(), std::numeric_limits<double>::infinity());
  constexpr int kRuns = 3;
  for (int run = 0; run < kRuns; ++run) {
    runner.replay().rehearse(
        call.arguments.tensors, [&](NodeId node, auto, detail::RunNode run_node) {
          const Clock::time_point start = Clock::now();
          for (const at::Tensor& output : run_node()) {
            if (output.is_cpu()) continue;
            const c10::impl::VirtualGuardImpl device(output.device().type());
            device.synchronizeStream(device.getStream(output.device()));
          }
          double& best = profile.seconds_[detail::index(node)];
          best = std::min(best, std::chrono::duration<double>(Clock::now() - start).count());
        });
  }
  return profile;
}

int64_t TracedGraph::unread_bytes() const {
  std::unordered_set<std::string_view> read;
  for (const detail::NodeData& node : GraphAccess::data(graph()).nodes) {
    for (const ValueId input : node.inputs) read.insert(graph().value(input).name());
  }
  int64_t bytes = 0;
  for (const Block& block : Part(cache_->root()).tensors()) {
    if (!read.contains(block.path()))
      bytes += detail::bytes_of(TensorType::of(block.origin().tensor));
  }
  return bytes;
}

CheckpointReport TracedGraph::checkpoint_to_fit(int64_t bytes) const {
  const GraphData& data = GraphAccess::data(graph());
  if (!data.modes.grad)
    detail::fail("checkpoint_to_fit: the trace is without grad. Trace with it.");
  ConfigChange change(cache_->root());
  change.for_each([](BlockConfig& config) {
    if (config.activation_checkpointing() == true) config.activation_checkpointing(std::nullopt);
  });
  const detail::CheckpointChoice choice = detail::choose_checkpoints(
      data, change.modules(), std::max<int64_t>(bytes, 0), unread_bytes());
  if (choice.peak_bytes > bytes) {
    detail::fail(
        "checkpoint_to_fit: no choice of blocks fits in {} bytes. The smallest feasible budget is "
        "{} "
        "bytes ({}). For less, lower the batch size or use a pipeline.",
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
  const GraphData& data = GraphAccess::data(graph());
  return report_stages(data, detail::MemoryModel(data), forward_costs(graph(), options),
                       options.micro_batches);
}

StageReport TracedGraph::balance_stages(int stages, const StageOptions& options) const {
  if (stages < 1)
    detail::fail("balance_stages: {} stages are too few; it takes at least 1.", stages);
  const GraphData& data = GraphAccess::data(graph());
  const std::vector<double> forward = forward_costs(graph(), options);
  const detail::MemoryModel memory(data);
  std::vector<double> costs = detail::backward_costs(data, memory, forward);
  std::ranges::transform(costs, forward, costs.begin(), std::plus());

  ConfigChange change(cache_->root());
  change.for_each([](BlockConfig& config) { config.stage_id(std::nullopt); });
  for (const auto& [block, stage] : detail::choose_stages(data, change.modules(), costs, stages))
    change.of(*block).stage_id(stage);
  StageReport report = report_stages(data, memory, forward, options.micro_batches);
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
