#include "blockgraph/blocks/pipeline.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "blockgraph/blocks/gradient_norm.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/replicas.h"
#include "blockgraph/blocks/sharding.h"
#include "blockgraph/blocks/split_checks.h"
#include "blockgraph/blocks/step_planner.h"
#include "blockgraph/blocks/training_state.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/pipeline/executor.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Among = Statement::Among;

PipelineOptions checked(PipelineOptions options) {
  if (options.micro_batches < 1 || options.micro_batches > kMaxMicroBatches) {
    fail("pipeline: micro_batches is {}, and must be from 1 to {}.", options.micro_batches,
         kMaxMicroBatches);
  }
  if (options.workers && *options.workers < 1)
    fail("pipeline: workers is {}, and must be at least 1.", *options.workers);
  const int ranks = options.backend ? options.backend->getSize() : 1;
  if (options.replicas < 1 || ranks % options.replicas != 0) {
    fail(
        "pipeline: replicas is {}, and must divide the world size, which is {}.{}",
        options.replicas, ranks,
        options.backend ? "" : " Start several processes, and set backend to bg::connect_ranks().");
  }
  if (options.backend && options.workers && options.workers != ranks / options.replicas) {
    fail("pipeline: workers is {}, but the world size is {}. Leave workers unset.",
         *options.workers, ranks);
  }
  if (options.timeout.count() <= 0 || options.timeout > std::chrono::years(1))
    fail("pipeline: the timeout is {} ms, and must be from 1 ms to a year.",
         options.timeout.count());
  for (at::Device& device : options.devices) device = resolved(device);
  return options;
}

std::optional<Link> link_for(const PipelineOptions& options) {
  if (!options.backend) return std::nullopt;
  const size_t worker =
      options.backend->getRank() % (options.backend->getSize() / options.replicas);
  return Link(
      options.backend, options.timeout,
      worker < options.devices.size() ? std::optional(options.devices[worker]) : std::nullopt,
      options.replicas);
}

/// Returns what the ranks of one replica must have in common to run a step together.
Statements statements_of(const PipelineStep& step) {
  uint64_t shapes = 0;
  uint64_t graphs = 0;
  for (const MicroBatch& batch : step.batches) {
    graphs = c10::get_hash(graphs, batch.staged->digest(), batch.survivors.size());
    for (const at::Tensor& input : batch.inputs)
      shapes = c10::hash_combine(shapes, c10::get_hash(input.sizes()));
  }
  return {{shapes, Among::kReplica, "the shapes of the arguments"},
          {graphs, Among::kReplica, "the graph or its stages, as after taking different paths"},
          {static_cast<uint64_t>(step.stages()), Among::kAll, "the number of stages"}};
}

/// Returns a digest of the results that are summed over the replicas.
uint64_t digest_of_sums(const Recording& recording, const BatchSplit& split) {
  const GraphData& graph = recording.data();
  uint64_t digest = c10::get_hash(recording.names);
  for (size_t position = 0; position < recording.results; ++position) {
    if (split.is_reduced(position))
      digest = c10::get_hash(digest, position,
                             at::IntArrayRef(graph[graph.outputs[position]].type.sizes));
  }
  return digest;
}

}  // namespace

struct PipelineRunner::State {
  Block root;
  PipelineOptions options;
  std::optional<Link> kept_link = link_for(options);
  Link* link = kept_link ? &*kept_link : nullptr;
  StepPlanner planner{root, options};
  SplitChecks checks = {};
  Sharding sharding{{link != nullptr ? link->replica() : 0, options.replicas}};
  std::optional<Replicas> replicas = options.replicas > 1 ? std::optional<Replicas>(*link)
                                                          : std::nullopt;
  Executor executor = {};
  /// The process that has the pipeline's threads or connections, once there are any.
  std::optional<int64_t> process = link != nullptr ? std::optional(process_id()) : std::nullopt;
  /// One call at a time.
  std::mutex mutex;
  std::optional<Holdings> holdings = std::nullopt;
  std::weak_ptr<const StagedGraph> holdings_of;
  std::optional<Timeline> timeline = std::nullopt;
  std::map<std::string, at::Tensor> metrics;

  bool is_forked() const { return process && process != process_id(); }

  /// Begins a call in which all ranks take part.
  [[nodiscard]] std::unique_lock<std::mutex> enter() {
    if (is_lazy_mode()) fail("pipeline: this thread is tracing. Call forward itself here.");
    if (is_forked())
      fail(
          "pipeline: this process was forked from the one that has the pipeline's threads or "
          "connections. Make a new pipeline after the fork.");
    std::unique_lock lock(mutex);
    sharding.follow_model();
    return lock;
  }

  const Holdings& known_holdings() const {
    if (holdings) return *holdings;
    fail(
        "pipeline: which stage reads which tensor is not known yet. Call prepare with the "
        "arguments of a step first.");
  }

  /// A process that runs every stage where the model is needs no trace to know what it holds.
  Holdings any_holdings() const {
    return link != nullptr || !options.devices.empty() ? known_holdings() : Holdings(root);
  }

  /// Has all ranks split their arguments, and agree on the step that `plan` then makes.
  void agree_on(Kind kind, const Invocation& call, bool sums, std::optional<BatchSplit>& split,
                PipelineStep& step, c10::function_ref<Statement()> plan) {
    constexpr std::array kCalls{"prepare", "step", "forward"};
    const std::string_view name = kCalls[static_cast<int>(kind)];
    const auto is_sharded = [](const BlockData& block) {
      return block.type == BlockType::kParameter && block.scope->sharded();
    };
    const bool shards = replicas && std::ranges::any_of(Tree::of(root).blocks, is_sharded);
    const Statement same_options{
        c10::get_hash(options.schedule, options.micro_batches, options.timeline, options.replicas,
                      shards, sums),
        Among::kAll,
        "the schedule, the number of micro-batches, the replicas, the sharding or the timeline"};
    if (replicas) {
      const auto shares = agree(link, name, [&] {
        Statements statements = split.emplace(call.arguments, options, sums).share_statements();
        statements.insert(statements.begin(), same_options);
        return statements;
      });
      split->take_shares(*link, shares, shards);
    }
    const auto all = agree(link, name, [&] {
      if (!split) split.emplace(call.arguments, options, sums);
      if (sums) step.loss_factor = split->loss_factor();
      const Statement same_results = plan();
      checks.run(*split, step);
      // Evaluation and layer drop may skip blocks, which are this rank's all the same.
      const std::shared_ptr<const StagedGraph>& last = step.batches.back().staged;
      if (!holdings || (kind != Kind::kForward && last->graph().stage_floors.empty() &&
                        holdings_of.lock() != last)) {
        holdings.emplace(root, step);
        holdings_of = last;
      }
      const uint64_t sharded = sharding.plan(holdings->part(), step);
      if (kind != Kind::kPrepare) StepPlanner::make_ready(call, step);
      Statements statements = statements_of(step);
      statements.insert(statements.begin(), same_options);
      statements.insert(statements.end(),
                        {same_results,
                         {sharded, Among::kWorker, "the parameters that are sharded"},
                         {replicas ? replicas->plan(*holdings, step) : 0, Among::kWorker,
                          "the parameters and buffers of a stage, or which are frozen"},
                         {step.seed}});
      return statements;
    });
    step.seed = all[0].back();
    sharding.follow_model();
    // The parameters that become shards here are no longer among those to sum.
    if (sharding.apply(link)) replicas->plan(*holdings, step);
    step.has_shards = sharding.has_shards();
  }

  /// Runs a step that all ranks have agreed on, and returns the function's results for the whole
  /// batch.
  std::vector<at::Tensor> execute(const BatchSplit& split, bool sums, PipelineStep& step) {
    std::vector<at::Tensor> results;
    step.take_results = [&] {
      for (size_t position = 0; position < step.results; ++position)
        results.push_back(split.join(step.batches, position));
    };
    step.conclude = [&] {
      std::vector<at::Tensor*> reduced;
      for (size_t position = 0; position < step.results; ++position) {
        if (split.is_reduced(position)) reduced.push_back(&results[position]);
      }
      if (replicas) replicas->conclude(step, reduced);
      if (!sums || !step.train) return 1.0;
      const auto count = results[1].item<double>();
      return count != 0 ? 1 / (count * *step.loss_factor) : 0;
    };
    if (step.timetable.size() > 1) process = process_id();
    if (replicas) replicas->start();
    executor.run(step);
    sharding.mark_gradients();
    for (size_t position = 0; position < step.results && !sums; ++position) {
      if (split.is_reduced(position))
        results[position] = results[position].to(step.batches[0].outputs[position].scalar_type());
    }
    return results;
  }
};

PipelineRunner::PipelineRunner(const Block& root, PipelineOptions options)
    : state_(new State{root, checked(std::move(options))}) {}

PipelineRunner::~PipelineRunner() {
  // A forked child would wait for ever for threads that it does not have.
  if (state_->is_forked()) std::ignore = state_.release();
}

Outcome PipelineRunner::run(Kind kind, const Invocation& call, bool returns_loss) {
  State& state = *state_;
  const auto lock = state.enter();
  const at::AutoGradMode grad(kind != Kind::kForward && at::GradMode::is_enabled());
  PipelineStep step{.train = kind == Kind::kStep,
                    .devices = state.options.devices,
                    .timeout = state.options.timeout,
                    .link = state.link,
                    .after_moving = [&] { flatten_recurrent_weights(state.root); }};
  std::optional<Gate::Alone> alone(std::in_place, *Tree::of(state.root).gate, "pipeline");
  std::optional<BatchSplit> split;
  std::optional<PipelineForwards> forwards;
  auto abandon = c10::make_scope_exit([&] {
    if (forwards) forwards->abandon();
  });
  state.agree_on(kind, call, returns_loss, split, step, [&] {
    kind == Kind::kPrepare ? state.planner.prepare(call, *split, step)
                           : state.planner.plan(call, *split, forwards, step);
    // Other threads may use the model again, unless its tensors are still to be computed or
    // replaced.
    if (!state.replicas && (!forwards || !forwards->has_survivors())) alone.reset();
    return Statement{forwards ? digest_of_sums((*forwards)[0], *split) : 0, Among::kAll,
                     "the names or the shapes of the results"};
  });
  if (kind == Kind::kPrepare) return {};

  Timekeeper timekeeper;
  if (state.options.timeline) step.timekeeper = &timekeeper;
  Outcome outcome{.tensors = state.execute(*split, returns_loss, step),
                  .result = (*forwards)[step.batches.size() - 1].shape.result};
  abandon.release();
  forwards->finish(step);
  state.metrics.clear();
  if (returns_loss) {
    state.metrics = static_cast<const Loss*>(outcome.result.get())->metrics;
    for (size_t position = 2; auto& [name, metric] : state.metrics)
      metric = outcome.tensors[position++];
  }
  if (state.options.timeline)
    state.timeline = timekeeper.finish(static_cast<int>(step.timetable.size()), step.link);
  return outcome;
}

Part PipelineRunner::part() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->known_holdings().part();
}

Timeline PipelineRunner::timeline() const {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->timeline)
    fail("pipeline: no call has been timed. Set the option .timeline = true, and call step first.");
  return *state_->timeline;
}

std::map<std::string, at::Tensor> PipelineRunner::metrics() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->metrics;
}

std::vector<at::Tensor> PipelineRunner::parameters() const {
  std::vector<at::Tensor> parameters;
  for (const Block& block :
       state_->link != nullptr ? part().tensors() : state_->root.parameters()) {
    if (block.type() == BlockType::kParameter)
      parameters.push_back(held_part_of(block.origin().tensor));
  }
  return parameters;
}

double PipelineRunner::clip_grad_norm(double max_norm) {
  const auto lock = state_->enter();
  return clip_gradients(state_->any_holdings(), state_->link, max_norm);
}

bool PipelineRunner::has_finite_gradients() {
  const auto lock = state_->enter();
  return are_gradients_finite(state_->any_holdings(), state_->link);
}

void PipelineRunner::save(const std::filesystem::path& folder,
                          const torch::optim::Optimizer& optimizer, const SavedValues& values) {
  const auto lock = state_->enter();
  save_training(state_->any_holdings(), state_->link, folder, optimizer, values);
}

SavedValues PipelineRunner::load(const std::filesystem::path& folder,
                                 torch::optim::Optimizer& optimizer) {
  const auto lock = state_->enter();
  return load_training(state_->any_holdings(), state_->link, folder, optimizer);
}

}  // namespace blockgraph::detail
