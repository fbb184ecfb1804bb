#include "blockgraph/blocks/split_checks.h"

#include "blockgraph/lazy/pipeline/sample_mixing.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

void SplitChecks::run(const BatchSplit& split, const PipelineStep& step) {
  const bool is_cut = step.batches.size() > 1;
  if ((!is_cut && !step.has_replicas()) || split.size_of(0) == 0) return;
  const std::shared_ptr<const StagedGraph>& staged = step.batches[0].staged;
  const GraphData& graph = staged->graph();
  if (checked_.lock() != staged) {
    const SampleAxes axes = batch_axes(graph, split.first_dim(), split.size_of(0));
    if (const auto node = find_split_sequence(graph, axes, split.size_of(0));
        node && is_cut && split.is_default()) {
      fail(
          "pipeline: {} takes dimension 0 of the arguments for time, and micro-batches would cut "
          "its sequences there. Set split_dims "
          "to the dimension of each argument that holds the samples, which is 1 for [time, batch, "
          "width].",
          graph.describe(*node));
    }
    const auto results = std::span(graph.outputs).first(step.train ? 1 : step.results);
    if (const auto node = find_mixing_op(graph, axes, results);
        node && !std::exchange(warned_of_mixing_, true)) {
      log(LogLevel::kWarnings,
          "pipeline: {} mixes samples, and sees only those of one micro-batch. So the result is "
          "not that of the whole batch. {}",
          graph.describe(*node),
          graph[*node].is("div") ? "Return the sum and the count in a bg::Loss."
                                 : "Check split_dims, or use one micro-batch.");
    }
    checked_ = staged;
  }
  if (warned_of_mean_) return;
  if (const auto node = find_uneven_mean(graph, split.arguments())) {
    warned_of_mean_ = true;
    log(LogLevel::kWarnings,
        "pipeline: {} is a mean that ignores or weighs targets, so the average over micro-batches "
        "is not the whole batch's loss. "
        "Return the sum and the count in a bg::Loss.",
        graph.describe(*node));
  }
}

}  // namespace blockgraph::detail
