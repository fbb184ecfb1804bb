#pragma once

#include <set>

#include "blockgraph/blocks/train/buffer_members.h"
#include "blockgraph/blocks/train/micro_batches.h"
#include "blockgraph/blocks/train/pipeline_forwards.h"

namespace blockgraph::detail {

/// Turns one rank's call of a pipeline into a step for the executor, or throws. It sends no
/// message.
class StepPlanner {
 public:
  StepPlanner(const Block& root, const PipelineOptions& options, BufferMembers& buffers)
      : root_(root), options_(options), buffers_(buffers) {}

  /// Plans `step` from traces, which leave the model as it is.
  void prepare(const BatchSplit& split, const SyncedNorms& norms, PipelineStep& step);
  /// Runs the function lazily for each micro-batch, in `forwards`, and plans `step` from those.
  void plan(const BatchSplit& split, const SyncedNorms& norms,
            std::optional<PipelineForwards>& forwards, PipelineStep& step);
  /// Returns the device for which forward is traced, once a step has been planned.
  std::optional<at::Device> trace_device() const { return trace_device_; }

  /// Throws unless all that this rank's stages read has data, and then gives the step its seed.
  static void make_ready(PipelineStep& step);

 private:
  /// Gives `step` its batches. At the first call it also chooses the device for which forward is
  /// traced.
  void begin(const BatchSplit& split, PipelineStep& step);
  /// Completes a step whose batches have their plans.
  void schedule(PipelineStep& step);
  int count_workers(const PipelineStep& step) const;
  /// Where a stage's first block does not run, the start of that stage is inferred. A wrong one
  /// would give a gradient to a rank whose optimizer does not have the parameter.
  void check_homes(const PipelineStep& step);

  Block root_;
  const PipelineOptions& options_;
  BufferMembers& buffers_;
  const Tree& tree_ = Tree::of(root_);
  PipelinePlans plans_{tree_, options_.devices};
  LazyCalls calls_;
  /// With `devices`, the one on which forward sees the whole model.
  std::optional<at::Device> trace_device_;
  /// For each trainable tensor, the ranks that read it in a micro-batch in which no stage was
  /// skipped.
  std::unordered_map<std::string, std::set<int>> homes_;
};

/// Throws if a stage of this process is to run on a device that the machine lacks.
void require_devices(std::span<const at::Device> devices, const Ranks* ranks);
/// Throws unless a function that does not return a `Loss` has one result, which is a scalar.
void require_scalar_loss(size_t results, const TensorType* first);
[[noreturn]] void refuse_constant_loss();

}  // namespace blockgraph::detail
