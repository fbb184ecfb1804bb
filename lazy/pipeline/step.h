#pragma once

#include "blockgraph/lazy/distributed/replica_exchange.h"
#include "blockgraph/lazy/pipeline/link.h"
#include "blockgraph/lazy/pipeline/loss_scale.h"
#include "blockgraph/lazy/pipeline/schedule.h"
#include "blockgraph/lazy/pipeline/staged_graph.h"
#include "blockgraph/lazy/pipeline/timekeeper.h"
#include "blockgraph/lazy/trace/survivors.h"

namespace blockgraph::detail {

struct MicroBatch {
  /// What a stage reads in place of one of the graph's sources: a tensor, or else an output that
  /// an earlier micro-batch has on that stage.
  struct Given {
    at::Tensor tensor;
    size_t batch = 0;
    std::map<int, size_t> output_by_stage;
  };
  /// A tensor that forward has kept, and that every rank gets.
  struct Kept {
    Survivor survivor;
    /// Whether a later micro-batch writes to it.
    bool written_later = false;
  };

  /// It is null in a step that runs live.
  std::shared_ptr<const StagedGraph> staged;
  /// For each of the graph's inputs: the data, and what its gradient flows back through, if any.
  std::vector<at::Tensor> inputs, origins;
  /// The micro-batch's share of the samples of all replicas.
  double weight = 1;
  /// Filled in by the run, for each of the graph's outputs that this process gets.
  std::vector<at::Tensor> outputs;
  /// For each input that a stage has written to, its contents after the call.
  std::vector<at::Tensor> written;
  std::unordered_map<ValueId, Given> given;
  std::vector<Kept> survivors;
  /// For each mean loss that this process has run on a split batch, how many targets counted.
  std::map<NodeId, at::Tensor> targets;
};

/// Returns the seed of the random stream for one action of one replica, in a step with this `seed`.
uint64_t stream_seed(uint64_t seed, int replica, const Action& action);

/// One call of a pipeline, as each of its processes knows it.
struct PipelineStep {
  std::vector<MicroBatch> batches;
  Schedule schedule = Schedule::k1F1B;
  Timetable timetable;
  /// Whether the first output is a loss to differentiate.
  bool train = false;
  /// How many of the outputs every rank gets.
  size_t results = 0;
  uint64_t seed = 0;
  std::span<const at::Device> devices;
  std::chrono::milliseconds timeout{};
  /// The link to the other ranks, or null if all workers are threads of this process.
  Link* link = nullptr;
  /// The timekeeper is null unless the call is timed.
  Timekeeper* timekeeper = nullptr;
  /// For a `Loss`, what every micro-batch's backward divides by, in place of using its weight.
  std::optional<double> loss_count;
  LossScale* loss_scale = nullptr;
  /// What the replicas exchange. It is null without them.
  const ReplicatedTensors* replicated = nullptr;

  /// Is called once the model's tensors are on their stages' devices, if any had to be moved.
  std::function<void()> after_moving = [] {};
  /// Is called once the batches have their outputs. If it throws, the step fails on every rank.
  std::function<void()> take_results = [] {};
  /// Is called once the step has succeeded on every rank. It returns the factor that the step's
  /// gradients still need.
  std::function<double()> conclude = [] { return 1.0; };

  Ranks* ranks() const { return link != nullptr ? &link->ranks() : nullptr; }
  /// Whether the gradients need work at the end, and so are collected apart from the model's.
  bool holds_gradients_back() const {
    return loss_count || replicated != nullptr || loss_scale->is_on;
  }
  /// Whether a micro-batch is less than the whole batch.
  bool is_split() const { return batches.size() > 1 || replicated != nullptr; }
  /// Returns the batches' plans, without repeats of the one before.
  std::vector<const StagedGraph*> plans() const;
  int stages() const { return static_cast<int>(batches[0].staged->stages().size()); }
  int worker_of(int stage) const { return stage % static_cast<int>(timetable.size()); }
  bool is_local(int stage) const {
    return link == nullptr || worker_of(stage) == ranks()->worker();
  }
  /// `tensor` on the stage's device, with its strides.
  at::Tensor bring(const at::Tensor& tensor, int stage) const;
  /// Runs `work`, and notes it as `event` if the call is timed.
  void time(const Timeline::Event& event, c10::function_ref<void()> work) const;
};

}  // namespace blockgraph::detail
