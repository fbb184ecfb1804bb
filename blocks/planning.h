#pragma once

#include <algorithm>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "blockgraph/lazy/draw/profile.h"
#include "blockgraph/lazy/pipeline/options.h"
#include "blockgraph/lazy/pipeline/timeline.h"

namespace blockgraph {

/// How many multiply-adds a typical CPU does in the time that it takes to move one byte.
inline constexpr double kCpuMultiplyAddsPerByte = 4;

/// What `checkpoint_to_fit` chose.
struct CheckpointReport {
  /// The paths of the blocks that are checkpointed now.
  std::vector<std::string> blocks;
  /// The peak memory of a training step with those blocks checkpointed, as the summary predicts it.
  int64_t peak_training_bytes = 0;
  /// The estimated time of the ops that backward runs again, divided by the time of forward.
  double recomputed = 0;
};

/// Describes the pipeline for which stages are planned. The traced call stands for one micro-batch.
/// The micro-batches, the schedule and the workers mean what they do in `PipelineOptions`.
struct StageOptions {
  std::optional<int> micro_batches = std::nullopt;
  Schedule schedule = Schedule::k1F1B;
  std::optional<int> workers = std::nullopt;
  /// If this is set, its measured times replace the estimated costs of the ops.
  std::optional<Profile> profile = std::nullopt;
  /// The device's multiply-adds a second, divided by its memory's bytes a second. Estimated costs
  /// weigh products against other ops by it.
  double multiply_adds_per_byte = kCpuMultiplyAddsPerByte;
  /// Sharded parameters are divided among this many replicas.
  int replicas = 1;
  /// How many tensors of a parameter's size the optimizer keeps for it, which is 2 for Adam.
  int optimizer_tensors = 0;

  /// Returns the micro-batches, the schedule, the workers and the replicas of a pipeline with these
  /// options.
  static StageOptions of(const PipelineOptions& pipeline) {
    return {.micro_batches = pipeline.micro_batches,
            .schedule = pipeline.schedule,
            .workers = pipeline.backend ? std::optional(pipeline.backend->getSize() /
                                                        std::max(pipeline.replicas, 1))
                                        : pipeline.workers,
            .replicas = pipeline.replicas};
  }
};

/// The predicted work and memory of one stage.
struct StageLoad {
  /// The outermost block with which the stage begins.
  std::string first_block;
  /// The stage's share of the cost of forward, recomputation and backward.
  double load = 0;
  /// The size of the stage's parameters and buffers, of which a replica holds a part if they are
  /// sharded.
  int64_t weight_bytes = 0;
  /// The stage's peak memory, with its weights, gradients and the activations of the micro-batches
  /// under way. An optimizer's state counts as `optimizer_tensors` says.
  int64_t peak_bytes = 0;
  /// The size of the tensors that the stage sends to later stages in the forward of one
  /// micro-batch.
  int64_t sent_bytes = 0;
};

struct StageReport {
  std::vector<StageLoad> stages;
  int micro_batches = 0;
  /// The share of a step for which the average worker idles, if transfers take no time.
  double bubble = 0;
};

/// Describes the devices and the step for which `plan_training` plans. The default rates are those
/// of a GPU in a data centre, in 16-bit arithmetic.
struct TrainingOptions {
  int devices = 1;
  /// The memory of each device that tensors may take.
  int64_t device_bytes = 0;
  /// How many times the traced call goes into one step's batch, over all replicas.
  int micro_batches = detail::default_micro_batches(/*has_stages=*/true);
  Schedule schedule = Schedule::k1F1B;
  /// How many tensors of a parameter's size the optimizer keeps for it, which is 2 for Adam.
  int optimizer_tensors = 2;
  double multiply_adds_per_second = 2e14;
  /// The device's multiply-adds a second, divided by its memory's bytes a second.
  double multiply_adds_per_byte = 70;
  /// How fast a device sends to the others, and receives from them at the same time.
  double link_bytes_per_second = 5e10;
  /// What the host takes for each op of the lazy forwards that come before the stages of a step.
  double seconds_per_lazy_op = 1e-5;
};

/// What `plan_training` chose. Times and sizes are predictions.
struct TrainingPlan {
  /// The options for the pipeline. They still need their backend, and for GPUs their devices.
  PipelineOptions options;
  bool sharded = false;
  /// The paths of the blocks that are checkpointed now.
  std::vector<std::string> checkpointed;
  /// The time of the ops that backward runs again, divided by the time of forward.
  double recomputed = 0;
  /// The time of a step, with its transfers and the optimizer's update.
  double seconds = 0;
  StageReport stages;
};

BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const TrainingPlan& plan);
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const CheckpointReport& report);
BLOCKGRAPH_API std::ostream& operator<<(std::ostream& stream, const StageReport& report);

}  // namespace blockgraph
