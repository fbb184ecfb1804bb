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

  /// Gives the batches of `step` their plans, and the tensors that earlier ones leave them.
  void plan(PipelinePlans& plans, PipelineStep& step);
  /// Whether forward has kept a tensor that the stages are to compute.
  bool has_survivors() const { return !origins_.empty(); }
  /// After the stages have run: fills the tensors that forward has kept.
  void finish(const PipelineStep& step) const;
  /// After a failure, which has put the model's tensors back: computes what forward has kept, and
  /// the writes that only the first forwards made, since the flags that say so have been set.
  void abandon();

 private:
  struct Forward {
    Recording recording;
    std::vector<at::Tensor> inputs;
    /// The graph's sources, which a later forward may drop from the model.
    std::vector<at::Tensor> held;
    /// Copies of the small ones, which a later forward may change through a pointer.
    std::vector<std::pair<ValueId, at::Tensor>> snapshots;
  };
  /// A tensor that forward has kept, by its micro-batch and its position among that one's outputs.
  struct Origin {
    size_t batch, output;
  };
  struct Reader {
    size_t batch;
    ValueId value;
    /// Unset if the graph only returns it.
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
  /// The model's tensors that have been given the shape that a graph will give them, as they were.
  std::vector<std::pair<at::Tensor, at::Tensor>> reshaped_;
};

/// Throws if the function has assigned to an argument, of which each micro-batch has a copy.
void refuse_changed_arguments(const Outcome& outcome, const Leaves& arguments);
/// Throws if forward reads a value that follows from a tensor which the call writes to or `trains`.
/// The first call could compute that, but after it only one rank has each stage's tensors.
void refuse_reads_of_changing_tensors(const GraphData& graph, bool trains);

}  // namespace blockgraph::detail
