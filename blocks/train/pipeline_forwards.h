#pragma once

#include <deque>
#include <unordered_set>

#include "blockgraph/blocks/trace/recording.h"
#include "blockgraph/blocks/train/pipeline_plans.h"
#include "blockgraph/lazy/pipeline/step.h"

namespace blockgraph::detail {

/// The forwards of one call of a pipeline. Each runs lazily, one after the other, and counts as the
/// call that eager accumulation would make: its C++ effects stay, and the stages then run its
/// graph. The caller must have the model to itself until the tensors that forward keeps are filled.
class PipelineForwards {
 public:
  PipelineForwards(ModelView model, CaptureOptions options);
  PipelineForwards(const PipelineForwards&) = delete;
  PipelineForwards& operator=(const PipelineForwards&) = delete;
  ~PipelineForwards() { restore_layouts(); }

  /// Runs forward for the next micro-batch. Only the `last` one's C++ results are kept.
  const Recording& run(const Invocation& call, bool last);
  const Recording& operator[](size_t number) const { return forwards_[number].recording; }

  /// Gives each micro-batch of `step` its staged graph, and tells it which of its sources an
  /// earlier micro-batch computes.
  void plan(PipelinePlans& plans, PipelineStep& step);
  /// Whether forward has kept a tensor that the stages are to compute.
  bool has_survivors() const { return !origins_.empty(); }
  /// Fills the tensors that forward has kept. It must be called after the stages have run.
  void finish(const PipelineStep& step) const;
  /// Is called after a failure, once the model's tensors have been put back. It computes the
  /// tensors that forward has kept. It also redoes the writes of a one-time setup, which the last
  /// forward no longer made, since the C++ flag that marks the setup as done stays set.
  void abandon();

 private:
  struct Forward {
    Recording recording;
    std::vector<at::Tensor> inputs;
    /// The graph's sources, which a later forward may drop from the model.
    std::vector<at::Tensor> held;
    /// Copies of the small sources, which a later forward may change through a pointer.
    std::vector<std::pair<ValueId, at::Tensor>> snapshots;
  };
  /// A tensor that forward has kept, by its micro-batch and its position among that one's outputs.
  struct Origin {
    size_t batch, output;
  };
  /// A use of a kept tensor by a later micro-batch.
  struct Reader {
    size_t batch;
    ValueId value;
    /// The node that reads the value. It is unset if the graph only returns the value.
    std::optional<NodeId> node;
  };

  static void hold_sources(Forward& forward);
  void refuse_reads_of_stale_state(const GraphData& graph) const;
  void follow_layouts(const Recording& recording);
  void restore_layouts();
  static void carry(const Origin& origin, std::span<const Reader> readers, PipelineStep& step,
                    std::vector<Delivery>& deliveries);

  ModelView model_;
  CaptureOptions options_;
  std::deque<Forward> forwards_;
  std::unordered_map<const at::TensorImpl*, Origin> origins_;
  /// The storages of the model that the graphs so far write to.
  std::unordered_set<const at::StorageImpl*> written_;
  /// The model's tensors that forward has reshaped ahead of the stages, each with its earlier
  /// layout.
  std::vector<std::pair<at::Tensor, at::Tensor>> reshaped_;
};

/// Throws if the function has assigned to an argument, of which each micro-batch has a copy.
void refuse_changed_arguments(const Outcome& outcome, const Leaves& arguments);
/// Throws if forward reads a value computed from a tensor that the call writes to or, if it
/// `trains`, from one that requires grad. The first call could compute such a value, but afterwards
/// only the rank of the tensor's stage has its data.
void refuse_reads_of_changing_tensors(const GraphData& graph, bool trains);

}  // namespace blockgraph::detail
