#pragma once

#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "blockgraph/lazy/draw/profile.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph {

/// What `checkpoint_to_fit` chose.
struct CheckpointReport {
  /// The paths of the blocks.
  std::vector<std::string> blocks;
  /// As the summary predicts it now.
  int64_t peak_training_bytes = 0;
  /// The estimated time of what runs again, over that of forward.
  double recomputed = 0;
};

/// The traced call stands for one micro-batch. The first three are as in `PipelineOptions`.
struct StageOptions {
  int micro_batches = 8;
  Schedule schedule = Schedule::k1F1B;
  std::optional<int> workers = std::nullopt;
  /// Measured costs in place of estimated ones.
  std::optional<Profile> profile = std::nullopt;

  /// Returns the micro-batches, the schedule and the workers of a pipeline with these options.
  static StageOptions of(const PipelineOptions& pipeline) {
    return {pipeline.micro_batches, pipeline.schedule,
            pipeline.backend ? std::optional(pipeline.backend->getSize()) : pipeline.workers};
  }
};

struct StageLoad {
  /// The outermost block with which the stage begins.
  std::string first_block;
  /// Its share of the cost of forward, recomputation and backward.
  double load = 0;
  /// Of its parameters and buffers.
  int64_t weight_bytes = 0;
  /// With gradients and the activations of the micro-batches under way; without an optimizer's.
  int64_t peak_bytes = 0;
  /// To later stages, for each micro-batch's forward.
  int64_t sent_bytes = 0;
};

struct StageReport {
  std::vector<StageLoad> stages;
  int micro_batches = 0;
  /// The share of a step for which the average worker idles, if transfers take no time.
  double bubble = 0;
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const CheckpointReport& report);
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const StageReport& report);

}  // namespace blockgraph
