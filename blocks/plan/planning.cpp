// Fits a trace to a memory budget, and measures its ops.

#include <algorithm>
#include <ostream>
#include <ranges>
#include <set>

#include "blockgraph/blocks/plan/config_change.h"
#include "blockgraph/blocks/plan/stage_planning.h"
#include "blockgraph/blocks/trace/trace_family.h"
#include "blockgraph/blocks/traced.h"
#include "blockgraph/lazy/graph/type_checks.h"
#include "blockgraph/lazy/planning/budget.h"
#include "blockgraph/lazy/program/runner.h"
#include "blockgraph/lazy/run/stopwatch.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph {
using detail::GraphAccess;
using detail::GraphData;

Profile TracedGraph::measure(const detail::Invocation& call) const {
  const detail::Runner runner(traced_->runnable_for(call, "profile")->graph());
  const std::vector<at::Tensor> inputs = runner.for_rehearsal(call.arguments.tensors);
  std::vector<double> best(runner.graph().nodes().size(), std::numeric_limits<double>::infinity());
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
  return {runner.graph(), std::move(best)};
}

int64_t TracedGraph::largest_to_fit(const std::string& dim, int64_t bytes, DimValues others) const {
  constexpr std::string_view kOperation = "largest_to_fit";
  const detail::NamedDims& named = detail::TraceFamily::of(*traced_, kOperation).named();
  const size_t position = named.position_of(dim, kOperation);
  const Dim& range = named.dims()[position];
  detail::Point lowest = detail::smallest_point(named.dims());
  others[dim] = range.min();
  const detail::Point chosen = named.point_of(others, kOperation);
  for (const auto& [name, value] : others) {
    const size_t d = named.position_of(name, kOperation);
    lowest[d] = chosen[d];
  }
  const int64_t highest = detail::highest_value(named.dims(), lowest, position);
  const auto value_after = [&](int64_t steps) { return range.min() + steps * range.step(); };
  const auto peak_after = [&](int64_t steps) {
    others[dim] = value_after(steps);
    const Summary at_point = TracedGraph(traced_->at(others, kOperation)).summary(0);
    return std::max(at_point.peak_training_bytes, at_point.peak_inference_bytes);
  };
  const auto all = std::views::iota(int64_t{0}, (highest - range.min()) / range.step() + 1);
  const auto fits = [&](int64_t steps) { return peak_after(steps) <= bytes; };
  const auto fitting = static_cast<int64_t>(std::ranges::partition_point(all, fits) - all.begin());
  if (fitting > 0) return value_after(fitting - 1);
  detail::fail("largest_to_fit: even {}={} takes {}, which is more than the budget of {}.", dim,
               range.min(), detail::byte_size(peak_after(0)), detail::byte_size(bytes));
}

int64_t TracedGraph::unread_bytes() const {
  std::unordered_set<std::string_view> read;
  for (const detail::NodeData& node : GraphAccess::data(traced_->graph()).nodes) {
    for (const ValueId input : node.inputs) read.insert(traced_->graph().value(input).name());
  }
  // Tensors that set_data has tied take their memory once.
  const std::vector<Block> tensors = Part(traced_->root()).tensors();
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
  detail::check_ratio("checkpoint_to_fit", multiply_adds_per_byte);
  const GraphData& data = GraphAccess::data(traced_->graph());
  detail::require_backward("checkpoint_to_fit", data);
  detail::ConfigChange change(traced_->root());
  change.clear_checkpoints();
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

std::ostream& operator<<(std::ostream& stream, const CheckpointReport& report) {
  return stream << fmt::format(
             "Checkpointed: {}\nPeak training memory: {}\nRecomputed: {:.0f}% of forward\n",
             report.blocks.empty() ? "nothing" : fmt::to_string(fmt::join(report.blocks, ", ")),
             detail::byte_size(report.peak_training_bytes), 100 * report.recomputed);
}

}  // namespace blockgraph
