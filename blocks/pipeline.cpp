#include "blockgraph/blocks/pipeline.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <set>
#include <sstream>

#include "blockgraph/blocks/micro_batches.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/pipeline_devices.h"
#include "blockgraph/blocks/pipeline_forwards.h"
#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/trace.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/pipeline/executor.h"
#include "blockgraph/lazy/tensor/lazy_tensor.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr int kMaxThreads = 1024;

PipelineOptions checked(PipelineOptions options) {
  if (options.micro_batches < 1 || options.micro_batches > kMaxMicroBatches) {
    fail("pipeline: micro_batches is {}, and must be from 1 to {}.", options.micro_batches,
         kMaxMicroBatches);
  }
  if (options.workers && *options.workers < 1)
    fail("pipeline: workers is {}, and must be at least 1.", *options.workers);
  if (options.backend && options.workers && options.workers != options.backend->getSize()) {
    fail("pipeline: workers is {}, but the world size is {}. Leave workers unset.",
         *options.workers, options.backend->getSize());
  }
  if (options.timeout.count() <= 0 || options.timeout > std::chrono::years(1))
    fail("pipeline: the timeout is {} ms, and must be from 1 ms to a year.",
         options.timeout.count());
  for (at::Device& device : options.devices) device = resolved(device);
  return options;
}

/// "0 from wte, 1 from h.6"
std::string describe_stages(const StagedGraph& staged) {
  constexpr size_t kShown = 8;
  std::vector<std::string> blocks = first_blocks(staged.graph(), staged.cut());
  blocks.resize(std::min(blocks.size(), kShown));
  for (size_t s = 0; s < blocks.size(); ++s) blocks[s] = fmt::format("{} from {}", s, blocks[s]);
  return fmt::to_string(fmt::join(blocks, ", "));
}

/// Takes one number from the default generator if any micro-batch draws.
uint64_t draw_seed(const PipelineStep& step) {
  const auto is_random = [](const MicroBatch& batch) { return batch.staged->is_random(); };
  if (std::ranges::none_of(step.batches, is_random)) return 0;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock drawing(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

}  // namespace

struct PipelineRunner::State {
  Block root;
  PipelineOptions options;
  const Tree& tree = Tree::of(root);
  PipelinePlans plans{tree, options.devices};
  std::optional<Link> link;
  Executor executor;
  /// One call at a time.
  std::mutex mutex;
  /// With `devices`, the one on which forward sees the whole model.
  std::optional<at::Device> trace_device;
  std::optional<Part> part;
  std::weak_ptr<const StagedGraph> part_of;
  std::optional<Timeline> timeline;
  /// The tensors that modules hold in members, with their holders, as the first call found them.
  std::optional<ModelTensors> held_in_members;
  /// For each trainable tensor, the ranks that read it in a micro-batch in which no stage was
  /// skipped.
  std::unordered_map<std::string, std::set<int>> homes;
  /// The graph of the whole batch that told how the results of a plan join.
  struct Unsplit {
    std::weak_ptr<const StagedGraph> plan;
    std::vector<at::DimVector> sizes;
    Graph graph;
  };
  std::optional<Unsplit> unsplit;

  int count_workers(const StagedGraph& staged) const {
    const int stages = static_cast<int>(staged.stages().size());
    const int workers =
        link ? link->size() : options.workers.value_or(default_workers(options.schedule, stages));
    if (!can_share(options.schedule, stages, workers)) {
      fail("pipeline: the model has {} stages ({}), but {} {}. {}", stages, describe_stages(staged),
           link ? "the world size is" : "workers is", workers, kSharingRule);
    }
    if (!link && workers > kMaxThreads)
      fail("pipeline: {} workers are more than the {} threads that one process may have.", workers,
           kMaxThreads);
    return workers;
  }

  TraceOptions trace_options() const {
    return {{.device = trace_device}, /*watch_gradients=*/true};
  }

  /// Chooses the device for which forward is traced, at the first call.
  void choose_device(const Invocation& call, const MicroBatch& batch) {
    if (options.devices.empty() || trace_device) return;
    const auto kinds = one_of_each_kind(options.devices, link ? link->rank() : 0);
    Invocation first = call;
    first.arguments.tensors = batch.inputs;
    trace_device =
        kinds.size() == 1 ? kinds[0] : choose_trace_device(root, first, options.devices, kinds);
  }

  void require_devices() const {
    for (size_t stage = link ? link->rank() : 0; stage < options.devices.size();
         stage += link ? link->size() : 1) {
      if (!is_absent(options.devices[stage])) continue;
      fail(
          "pipeline: stage {} is to run on {}, but this libtorch or this machine has no CUDA. Only "
          "prepare works without it.",
          stage, options.devices[stage].str());
    }
  }

  /// With no members to watch. Those are looked at once, so that ops are placed as in a trace.
  ModelView model() {
    if (!held_in_members) {
      ModelView whole = tree.view("pipeline");
      const auto sight = whole.blindness ? Members::Sight::kOwnWords : Members::Sight::kHeap;
      add_member_owners(whole, {std::move(whole.regions), std::move(whole.registered), sight});
      held_in_members = std::move(whole.tensors);
    }
    tree.require_unchanged("pipeline");
    ModelView view{.index = &tree.modules, .tensors = tree.tensors()};
    for (const BlockData& block : tree.blocks) {
      if (block.type == BlockType::kParameter) view.registered.push_back(block.tensor());
    }
    for (const auto& [impl, facts] : *held_in_members) {
      const at::Tensor tensor(facts.tensor.lock());
      if (tensor.defined())
        view.tensors.try_emplace(impl, tensor).first->second.owners = facts.owners;
    }
    return view;
  }

  /// Traces one micro-batch of each size. Returns the number of results.
  size_t prepare(const Invocation& call, const BatchSplit& split, PipelineStep& step) {
    Invocation each = call;
    size_t results = 0;
    for (size_t number = 0; number < step.batches.size(); ++number) {
      MicroBatch& batch = step.batches[number];
      if (number > 0 && batch.weight == step.batches[number - 1].weight) {
        batch.staged = step.batches[number - 1].staged;
        continue;
      }
      each.arguments.tensors = batch.inputs;
      const Trace trace(root, each, trace_options());
      refuse_changed_arguments(trace.recording(), call.arguments);
      split.check_writes(trace.recording().data());
      batch.staged = plans.plan(trace.graph());
      results = trace.recording().results;
    }
    return results;
  }

  size_t run_forwards(const Invocation& call, const BatchSplit& split, PipelineForwards& forwards,
                      PipelineStep& step) {
    Invocation each = call;
    for (size_t number = 0; number < step.batches.size(); ++number) {
      each.arguments.tensors = step.batches[number].inputs;
      if (forwards.run(each, number + 1 == step.batches.size()).results != forwards[0].results)
        fail("pipeline: micro-batch {} has other results than the first.", number);
      split.check_writes(forwards[number].data());
    }
    forwards.plan(plans, step);
    return forwards[0].results;
  }

  /// Completes a step whose batches have their plans.
  void schedule(Kind kind, PipelineStep& step) {
    for (size_t number = 0; MicroBatch& batch : step.batches) {
      batch.outputs.resize(batch.staged->graph().outputs.size());
      if (std::ssize(batch.staged->stages()) != step.stages())
        fail("pipeline: micro-batch {} takes a path through other stages than the first.", number);
      ++number;
    }
    const int workers = count_workers(*step.batches[0].staged);
    step.timetable =
        make_timetable(options.schedule, step.stages(), workers, options.micro_batches);
    if (!step.train) step.timetable = forward_only(std::move(step.timetable));
    if (link) check_homes(step);
    // Evaluation and layer drop may skip blocks, which are this rank's all the same.
    const std::shared_ptr<const StagedGraph>& last = step.batches.back().staged;
    if (!part ||
        (kind != Kind::kForward && last->graph().stage_floors.empty() && part_of.lock() != last)) {
      part = PartAccess::of_stages(root, last->traced(), [&](int s) { return step.is_local(s); });
      part_of = last;
    }
    if (step.train) check_loss(step);
  }

  /// Where a stage's first block does not run, the start of that stage is inferred. A wrong one
  /// would give a gradient to a rank whose optimizer does not have the parameter.
  void check_homes(const PipelineStep& step) {
    const StagedGraph* checked = nullptr;
    for (const MicroBatch& batch : step.batches) {
      if (std::exchange(checked, batch.staged.get()) == batch.staged.get()) continue;
      const GraphData& graph = checked->graph();
      for (int stage = 0; stage < step.stages(); ++stage) {
        for (const ValueId id : checked->stages()[stage].plan.sources()) {
          if (graph[id].role != Role::kParameter) continue;
          std::set<int>& ranks = homes[graph[id].name];
          if (graph.stage_floors.empty()) ranks.insert(step.worker_of(stage));
          if (ranks.empty() || ranks.contains(step.worker_of(stage))) continue;
          fail(
              "pipeline: a block that begins a stage did not run, and so {} would move to stage "
              "{}. Set the stage_id of its block too.",
              graph[id].name, stage);
        }
      }
    }
  }

  Graph unsplit_graph(const Invocation& call, const PipelineStep& step) {
    std::vector<at::DimVector> sizes;
    for (const at::Tensor& tensor : call.arguments.tensors) sizes.emplace_back(tensor.sizes());
    const std::shared_ptr<const StagedGraph>& plan = step.batches[0].staged;
    if (!unsplit || unsplit->plan.lock() != plan || unsplit->sizes != sizes)
      unsplit = {plan, std::move(sizes), Trace(root, call, trace_options()).graph()};
    return unsplit->graph;
  }

  static void check_loss(const PipelineStep& step) {
    const GraphData& graph = step.batches[0].staged->graph();
    if (step.results != 1 || !graph[graph.outputs[0]].type.sizes.empty()) {
      fail("pipeline: step needs a scalar loss, but the function returns {}. Take its mean.",
           step.results == 0 ? "an undefined tensor" : graph[graph.outputs[0]].type.to_string());
    }
    const ValueData& loss = graph[graph.outputs[0]];
    if (!loss.type.requires_grad && graph.writers[loss.storage].empty())
      fail("pipeline: the loss depends on nothing that requires grad. Call forward instead.");
  }

  static void require_data(const Invocation& call, const PipelineStep& step) {
    const StagedGraph* checked = nullptr;
    for (const MicroBatch& batch : step.batches) {
      if (std::exchange(checked, batch.staged.get()) == batch.staged.get()) continue;
      const GraphData& graph = checked->graph();
      for (int stage = 0; stage < step.stages(); ++stage) {
        if (!step.is_local(stage)) continue;
        for (const ValueId id : checked->stages()[stage].plan.sources()) {
          const ValueData& value = graph[id];
          const auto input = std::ranges::find(graph.inputs, id);
          if (input != graph.inputs.end() &&
              is_lazy(call.arguments.tensors[input - graph.inputs.begin()]))
            fail("pipeline: stage {} reads {}, which is lazy. Pass a real tensor.", stage,
                 value.name);
          if (!is_lazy(value.source.get()) || batch.given.contains(id)) continue;
          fail(
              "pipeline: stage {} reads {}, which has no data yet. Call prepare, and then "
              "blockgraph::materialize or load_weights on the pipeline's part().",
              stage, name_of(value));
        }
      }
    }
  }

  /// Throws on every rank if one could not plan the step or has planned another. All take rank 0's
  /// seed.
  void agree(Kind kind, PipelineStep& step, const std::exception_ptr& error) {
    constexpr std::array kTopics{"whether this is prepare, step or forward",
                                 "the schedule, the number of micro-batches or the timeline",
                                 "the shapes of the arguments",
                                 "the graph or its stages, as after taking different paths"};
    std::string own;
    try {
      if (error) std::rethrow_exception(error);
      uint64_t shapes = 0;
      uint64_t graphs = 0;
      for (const MicroBatch& batch : step.batches) {
        graphs = c10::get_hash(graphs, batch.staged->digest(), batch.survivors.size());
        for (const at::Tensor& input : batch.inputs)
          shapes = c10::hash_combine(shapes, c10::get_hash(input.sizes()));
      }
      own = fmt::format("{} {} {} {} {}", step.seed, static_cast<int>(kind),
                        c10::get_hash(options.schedule, options.micro_batches, options.timeline),
                        shapes, graphs);
    } catch (const std::exception& cause) {
      own = "!" + message_of(cause);
    }
    const std::vector<std::string> all = link->gather(own);
    if (error) std::rethrow_exception(error);
    for (size_t rank = 0; rank < all.size(); ++rank) {
      if (all[rank].starts_with('!')) fail("{} (on rank {})", all[rank].substr(1), rank);
    }
    for (size_t rank = 1; rank < all.size(); ++rank) {
      std::istringstream first(all[0]);
      std::istringstream other(all[rank]);
      uint64_t a = 0;
      uint64_t b = 0;
      first >> step.seed;
      other >> b;
      for (const char* topic : kTopics) {
        first >> a;
        other >> b;
        if (a == b) continue;
        fail(
            "pipeline: rank {} and rank 0 disagree on {}. Give every rank the same model, config, "
            "options, seeds and calls.",
            rank, topic);
      }
    }
  }
};

PipelineRunner::PipelineRunner(const Block& root, PipelineOptions options)
    : state_(new State{root, checked(std::move(options))}) {
  const PipelineOptions& kept = state_->options;
  if (!kept.backend) return;
  const size_t rank = kept.backend->getRank();
  state_->link.emplace(
      kept.backend, kept.timeout,
      rank < kept.devices.size() ? std::optional(kept.devices[rank]) : std::nullopt);
}

PipelineRunner::~PipelineRunner() = default;

Outcome PipelineRunner::run(Kind kind, const Invocation& call) {
  if (is_lazy_mode()) fail("pipeline: this thread is tracing. Call forward itself here.");
  State& state = *state_;
  const std::scoped_lock lock(state.mutex);
  const at::AutoGradMode grad(kind != Kind::kForward && at::GradMode::is_enabled());
  PipelineStep step{.train = kind == Kind::kStep,
                    .devices = state.options.devices,
                    .timeout = state.options.timeout,
                    .link = state.link ? &*state.link : nullptr,
                    .after_moving = [&] { flatten_recurrent_weights(state.root); }};
  std::optional<Gate::Alone> alone(std::in_place, *state.tree.gate, "pipeline");
  std::optional<BatchSplit> split;
  std::optional<PipelineForwards> forwards;
  auto abandon = c10::make_scope_exit([&] {
    if (forwards) forwards->abandon();
  });
  std::exception_ptr error;
  try {
    split.emplace(call.arguments, state.options);
    for (int number = 0; number < state.options.micro_batches; ++number)
      step.batches.push_back(split->micro_batch(number));
    if (step.train && !at::GradMode::is_enabled())
      fail("pipeline: step needs grad mode. Call forward instead.");
    if (kind != Kind::kPrepare) state.require_devices();
    state.choose_device(call, step.batches.front());
    if (kind != Kind::kPrepare) forwards.emplace(state.model(), state.trace_options());
    step.results = forwards ? state.run_forwards(call, *split, *forwards, step)
                            : state.prepare(call, *split, step);
    state.schedule(kind, step);
    if (forwards) {
      split->plan_joins(step.batches, step.results,
                        [&] { return state.unsplit_graph(call, step); });
      State::require_data(call, step);
      step.seed = draw_seed(step);
    }
  } catch (const std::exception&) {
    if (!state.link) throw;
    error = std::current_exception();
  }
  // Other threads may use the model again, unless it holds tensors that are still to be computed.
  if (!forwards || !forwards->has_survivors()) alone.reset();
  if (state.link) state.agree(kind, step, error);
  if (kind == Kind::kPrepare) return {};

  Timekeeper timekeeper;
  if (state.options.timeline) step.timekeeper = &timekeeper;
  Outcome outcome{.result = (*forwards)[step.batches.size() - 1].shape.result};
  step.take_results = [&] {
    for (size_t position = 0; position < step.results; ++position)
      outcome.tensors.push_back(split->join(step.batches, position));
  };
  state.executor.run(step);
  abandon.release();
  forwards->finish(step);
  if (state.options.timeline)
    state.timeline = timekeeper.finish(static_cast<int>(step.timetable.size()), step.link);
  return outcome;
}

Part PipelineRunner::part() const {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->part) {
    fail(
        "pipeline: which stage reads which tensor is not known yet. Call prepare with the "
        "arguments of a step first.");
  }
  return *state_->part;
}

Timeline PipelineRunner::timeline() const {
  const std::scoped_lock lock(state_->mutex);
  if (!state_->timeline)
    fail("pipeline: no call has been timed. Set the option .timeline = true, and call step first.");
  return *state_->timeline;
}

std::vector<at::Tensor> PipelineRunner::parameters() const {
  std::vector<at::Tensor> parameters;
  for (const Block& block : state_->link ? part().tensors() : state_->root.parameters()) {
    if (block.type() == BlockType::kParameter) parameters.push_back(block.origin().tensor);
  }
  return parameters;
}

}  // namespace blockgraph::detail
