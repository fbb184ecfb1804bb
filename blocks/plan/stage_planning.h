#pragma once

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/planning.h"
#include "blockgraph/lazy/pipeline/cut.h"
#include "blockgraph/lazy/pipeline/schedule.h"
#include "blockgraph/lazy/planning/balance.h"
#include "blockgraph/lazy/planning/stage_memory.h"

namespace blockgraph::detail {

/// Throws unless `per_byte`, the option multiply_adds_per_byte, is finite and not negative.
void check_ratio(std::string_view operation, double per_byte);
/// Throws if the graph was traced without gradients.
void require_backward(std::string_view operation, const GraphData& graph);

/// The stages that the config sets, with the timetable of a step and each stage's memory.
struct PlannedStages {
  Cut cut;
  int micro_batches = 1;
  Timetable timetable;
  std::vector<StageMemory> memory;
};

/// The cost of one micro-batch on each stage.
struct StageCosts {
  std::vector<StageTimes> times;
  /// The part of each backward that is recomputation.
  std::vector<double> recomputed;
};

/// Predicts a pipeline's time and memory from the trace of one micro-batch. Each method reads the
/// config anew, so a search can change it between calls.
class StagePlanner {
 public:
  /// Throws for options that are out of range. An op's cost is its time in the options' profile, or
  /// else an estimate.
  StagePlanner(const Block& root, const Graph& graph, const StageOptions& options);

  const GraphData& graph() const { return graph_; }
  const MemoryModel& memory() const { return memory_; }
  /// Returns each node's cost over forward, recomputation and backward.
  std::vector<double> costs() const;

  /// Cuts the graph as the config says. Throws if a pipeline could not run those stages.
  PlannedStages stages(const StageOptions& options) const;
  StageCosts costs_of(const PlannedStages& stages, Schedule schedule) const;
  StageReport report(const StageOptions& options) const;

 private:
  Block root_;
  const GraphData& graph_;
  MemoryModel memory_;
  std::vector<double> forward_;
};

}  // namespace blockgraph::detail
