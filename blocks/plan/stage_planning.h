#pragma once

#include "blockgraph/blocks/block.h"
#include "blockgraph/blocks/planning.h"
#include "blockgraph/lazy/pipeline/cut.h"
#include "blockgraph/lazy/pipeline/schedule.h"
#include "blockgraph/lazy/planning/balance.h"
#include "blockgraph/lazy/planning/stage_memory.h"

namespace blockgraph::detail {

/// Throws unless this is a possible number of multiply-adds for each byte.
void check_ratio(std::string_view operation, double per_byte);
/// Throws if the graph was traced without gradients.
void require_backward(std::string_view operation, const GraphData& graph);

/// The stages as they were set, with what each does and holds in a step.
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

/// Judges a pipeline from the trace of one micro-batch. Each call follows the config as it is then.
class StagePlanner {
 public:
  /// Checks the options, and takes the costs of the ops from them.
  StagePlanner(const Block& root, const Graph& graph, const StageOptions& options);

  const GraphData& graph() const { return graph_; }
  const MemoryModel& memory() const { return memory_; }
  /// Returns each node's cost over forward, recomputation and backward.
  std::vector<double> costs() const;

  /// Throws if a pipeline could not run the stages.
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
