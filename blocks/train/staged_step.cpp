#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <bit>

#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/train/steps.h"
#include "blockgraph/lazy/pipeline/loss_count.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Calls `visit` for each tensor outside the graph that a stage reads, and says if it writes to it.
void for_each_source(const PipelineStep& step,
                     c10::function_ref<void(const ValueData&, int stage, bool written)> visit) {
  for (const StagedGraph* staged : step.plans()) {
    for (int stage = 0; stage < step.stages(); ++stage) {
      const Plan& plan = staged->stages()[stage].plan;
      for (size_t i = 0; i < plan.sources().size(); ++i) {
        const ValueData& value = staged->graph()[plan.sources()[i]];
        if (!value.producer && value.role != Role::kInput && !value.source.temporary)
          visit(value, stage, plan.writes(i));
      }
    }
  }
}

/// One call of a pipeline with stages.
class StagedStep {
 public:
  StagedStep(StagedSteps& steps, const PipelineCall& call)
      : steps_(steps),
        state_(steps.rank),
        call_(call),
        step_{.train = call.kind == Kind::kStep,
              .devices = state_.options.devices,
              .timeout = state_.options.timeout,
              .link = steps.link.get(),
              .loss_scale = &state_.loss_scale,
              .after_moving = [&root = state_.root] { flatten_recurrent_weights(root); }} {}

  StepOutcome run() {
    auto abandon = c10::make_scope_exit([&] {
      if (forwards_) forwards_->abandon();
    });
    agree_on_step();
    if (call_.kind == Kind::kPrepare) return {};
    Timekeeper timekeeper;
    if (state_.options.timeline) step_.timekeeper = &timekeeper;
    Outcome outcome{.tensors = execute(),
                    .result = (*forwards_)[step_.batches.size() - 1].shape.result};
    abandon.release();
    forwards_->finish(step_);
    if (ranks_ != nullptr && ranks_->workers() > 1) {
      state_.holdings->drop_stale([&](const at::Tensor& tensor) {
        return (step_.train && tensor.requires_grad()) || written_.contains(storage_of(tensor));
      });
    }
    if (!state_.options.timeline) return {std::move(outcome)};
    return {std::move(outcome),
            timekeeper.finish(static_cast<int>(step_.timetable.size()), ranks_)};
  }

 private:
  using Kind = PipelineCall::Kind;
  using Among = Statement::Among;

  /// Has all ranks split their arguments and plan the step, and go on only if they agree.
  void agree_on_step() {
    const std::string_view name = name_of(call_.kind);
    const Statement same_options = state_.same_options(call_, /*has_stages=*/true);
    if (state_.replicas) {
      const auto shares = agree(ranks_, name, [&] {
        Statements statements = split_.emplace(call_, state_.options, true).share_statements();
        statements.push_back(same_options);
        return statements;
      });
      split_->take_shares(*ranks_, shares, state_.runs_in_step());
    }
    // The seed and the count come first, since they are read from here.
    const auto all = agree(ranks_, name, [&] {
      if (!split_) split_.emplace(call_, state_.options, true);
      const uint64_t results = plan();
      Statements statements{
          {step_.seed}, {std::bit_cast<uint64_t>(count_ahead_of_stages())}, same_options};
      std::ranges::copy(same_graphs(), std::back_inserter(statements));
      statements.push_back({results, Among::kAll, "the names or the shapes of the results"});
      std::ranges::copy(state_.same_tensors(), std::back_inserter(statements));
      return statements;
    });
    step_.seed = all[0][0];
    if (step_.loss_count) take_count(all);
    if (!state_.replicas) return;
    state_.replicas->start(*state_.holdings, state_.sharding, state_.norms,
                           call_.kind == Kind::kPrepare);
    step_.replicated = &state_.replicas->replicated();
  }

  /// Plans the step on this rank, and returns a digest of its reduced results.
  uint64_t plan() {
    if (call_.returns_loss) step_.loss_count = 1;
    uint64_t digest = 0;
    if (call_.kind == Kind::kPrepare) {
      steps_.planner.prepare(*split_, state_.norms, step_);
    } else {
      steps_.planner.plan(*split_, state_.norms, forwards_, step_);
      digest = check_split();
    }
    // Other threads may use the model again, unless its tensors are still to be computed or
    // replaced.
    if (ranks_ == nullptr && (!forwards_ || !forwards_->has_survivors())) alone_.reset();
    // Evaluation and layer drop may skip blocks, which are this rank's all the same.
    const std::shared_ptr<const StagedGraph>& last = step_.batches.back().staged;
    if (!state_.holdings || (call_.kind != Kind::kForward && last->graph().stage_floors.empty() &&
                             state_.holdings_of.lock() != last)) {
      state_.holdings.emplace(state_.root, step_);
      state_.holdings_of = last;
    }
    if (call_.kind != Kind::kPrepare) StepPlanner::make_ready(step_);
    return digest;
  }

  uint64_t check_split() {
    std::vector<const GraphData*> graphs;
    std::vector<BatchGraph> batches;
    for (const MicroBatch& batch : step_.batches) {
      batches.push_back({graphs.emplace_back(&batch.staged->graph())});
    }
    LargerCall larger(state_.root, *split_, step_.batches[0].inputs, steps_.planner.trace_device(),
                      /*has_model=*/true);
    joins_.emplace(*split_, graphs, step_.results, [&] { return larger.graph(); });
    means_ = state_.checks.run(*split_, batches, *joins_, step_.results, larger);
    return joins_->digest(*graphs[0], (*forwards_)[0].names);
  }

  /// Returns what the ranks of one replica must have in common to run a step together.
  Statements same_graphs() const {
    uint64_t shapes = 0;
    uint64_t graphs = 0;
    for (const MicroBatch& batch : step_.batches) {
      graphs = c10::get_hash(graphs, batch.staged->digest(), batch.survivors.size());
      for (const at::Tensor& input : batch.inputs)
        shapes = c10::hash_combine(shapes, c10::get_hash(input.sizes()));
    }
    return {{shapes, Among::kReplica, "the shapes of the arguments"},
            {graphs, Among::kReplica, "the graph or its stages, as after taking different paths"},
            {static_cast<uint64_t>(step_.stages()), Among::kAll, "the number of stages"}};
  }

  /// Returns the count of this replica's `Loss`, or NaN if this rank cannot know it yet.
  double count_ahead_of_stages() const {
    double count = 0;
    for (size_t number = 0; step_.train && step_.loss_count && number < step_.batches.size();
         ++number) {
      const GraphData& graph = (*forwards_)[number].data();
      const at::Tensor part = count_ahead(graph, graph.outputs[1], step_.batches[number].inputs);
      if (!part.defined()) return NAN;
      count += part.item<double>();
    }
    return count;
  }

  /// Sets what backward divides by, from the counts that the ranks know.
  void take_count(const std::vector<std::vector<uint64_t>>& all) {
    const size_t workers = ranks_ != nullptr ? ranks_->workers() : 1;
    double total = 0;
    for (size_t first = 0; first < all.size(); first += workers) {
      double count = NAN;
      for (size_t rank = first; rank < first + workers && std::isnan(count); ++rank)
        count = std::bit_cast<double>(all[rank][1]);
      total += count;
    }
    step_.loss_count = total;
    if (!std::isnan(total)) return;
    on_all_ranks(ranks_, "step", [&] {
      const auto depends_on_scale = [](const StagedGraph* plan) {
        return runs_users_backward(plan->graph());
      };
      if (std::ranges::none_of(step_.plans(), depends_on_scale)) return;
      fail(
          "pipeline: the count of the bg::Loss is known only once the stages have run, so backward "
          "cannot have eager's scale, on which a hook or a custom Function may depend. Compute the "
          "count from real arguments alone, or train without stages.");
    });
    // A power of two scales without rounding, so no result depends on this guess.
    const double guess = steps_.count_per_sample * static_cast<double>(split_->all_samples());
    step_.loss_count = std::exp2(std::round(std::log2(guess)));
  }

  /// Runs a step that all ranks have agreed on, and returns the function's results for the whole
  /// batch.
  std::vector<at::Tensor> execute() {
    std::unordered_set<const at::StorageImpl*> written_here;
    std::unordered_set<const at::TensorImpl*> with_history;
    for_each_source(step_, [&](const ValueData& value, int stage, bool is_written) {
      const at::Tensor tensor = value.source.get();
      if (is_written) written_.insert(storage_of(tensor));
      if (!state_.replicas || !step_.is_local(stage) || tensor.is_leaf()) return;
      if (with_history.insert(tensor.unsafeGetTensorImpl()).second)
        state_.replicas->add_trained(tensor);
    });
    std::vector<at::Tensor> results;
    uint64_t shares = 0;
    step_.take_results = [&] {
      shares = means_.check(step_.batches);
      results = joins_->join(step_.batches);
    };
    step_.conclude = [&] {
      if (state_.replicas) {
        means_.compare(*ranks_, agree(ranks_, "step", [&] { return Statements{{shares}}; }), 0);
        // A stage may have moved a tensor to its device since the step began.
        for_each_source(step_, [&](const ValueData& value, int /*stage*/, bool is_written) {
          if (is_written) written_here.insert(storage_of(value.source.get()));
        });
        state_.replicas->conclude(
            [&](const at::Tensor& tensor) { return written_here.contains(storage_of(tensor)); },
            joins_->reduced_among(results));
      }
      if (!step_.loss_count || !step_.train) return 1.0;
      const auto count = results[1].item<double>();
      if (count > 0 && std::isfinite(count))
        steps_.count_per_sample = count / static_cast<double>(split_->all_samples());
      return count_correction(*step_.loss_count, count);
    };
    if (step_.timetable.size() > 1) steps_.process = process_id();
    steps_.executor.run(step_);
    joins_->narrow(results, step_.batches[0]);
    return results;
  }

  StagedSteps& steps_;
  RankState& state_;
  const PipelineCall& call_;
  Ranks* ranks_ = state_.ranks.get();
  PipelineStep step_;
  std::optional<Gate::Alone> alone_{std::in_place, *Tree::of(state_.root).gate, "pipeline"};
  std::optional<BatchSplit> split_;
  std::optional<PipelineForwards> forwards_;
  std::optional<ResultJoins> joins_;
  MeanCounts means_;
  /// The storages that any stage writes to, as they were before the step.
  std::unordered_set<const at::StorageImpl*> written_;
};

}  // namespace

StepOutcome StagedSteps::run(const PipelineCall& call) { return StagedStep(*this, call).run(); }

}  // namespace blockgraph::detail
