#include "blockgraph/blocks/pipeline.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

#include <sstream>

#include "blockgraph/blocks/micro_batches.h"
#include "blockgraph/blocks/part_access.h"
#include "blockgraph/blocks/pipeline_traces.h"
#include "blockgraph/lazy/pipeline/executor.h"
#include "blockgraph/lazy/trace/lazy_tensor.h"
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
  // This gives "cuda" its index, and refuses it where there is none.
  for (at::Device& device : options.devices) device = lazy_tensor({0}, device).device();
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

}  // namespace

struct PipelineRunner::State {
  Block root;
  PipelineOptions options;
  PipelineTraces traces{root, options.devices};
  std::optional<Link> link;
  Executor executor;
  /// One call at a time.
  std::mutex mutex;
  std::optional<Part> part;
  std::weak_ptr<const StagedGraph> part_of;
  std::optional<Timeline> timeline;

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

  /// Returns the trace of the last micro-batch.
  std::shared_ptr<const Trace> plan(Kind kind, const Invocation& call, BatchSplit& split,
                                    PipelineStep& step) {
    std::shared_ptr<const Trace> last;
    Invocation each = call;
    for (int number = 0; number < options.micro_batches; ++number) {
      MicroBatch& batch = step.batches.emplace_back(split.micro_batch(number));
      each.arguments.tensors = batch.inputs;
      const PipelineTraces::Entry& entry = traces.for_micro_batch(each, split);
      batch.staged = entry.staged;
      batch.outputs.resize(entry.staged->graph().outputs.size());
      if (last && (last->result_count() != entry.trace->result_count() ||
                   std::ssize(entry.staged->stages()) != step.stages())) {
        fail(
            "pipeline: micro-batch {} takes a path through other stages, or to other results, than "
            "the first.",
            number);
      }
      last = entry.trace;
    }
    const int workers = count_workers(*step.batches[0].staged);
    step.timetable =
        make_timetable(options.schedule, step.stages(), workers, options.micro_batches);
    if (!step.train) step.timetable = forward_only(std::move(step.timetable));
    step.results = last->result_count();
    step.assigned = first_assignments(*last);
    // Evaluation may skip blocks, which are this rank's all the same.
    if (!part || (kind != Kind::kForward && part_of.lock() != step.batches.back().staged)) {
      part = PartAccess::of_stages(root, last->graph(), [&](int s) { return step.is_local(s); });
      part_of = step.batches.back().staged;
    }
    if (step.train) check_loss(step);
    if (kind == Kind::kPrepare) return last;
    split.plan_joins(step.batches, step.results,
                     [&] { return traces.for_whole_batch(call)->graph(); });
    require_data(call, step);
    return last;
  }

  static void check_loss(const PipelineStep& step) {
    if (!at::GradMode::is_enabled()) fail("pipeline: step needs grad mode. Call forward instead.");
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
          if (!is_lazy(value.source.get())) continue;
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
                                 "the shapes of the arguments", "the graph or its stages"};
    std::string own;
    try {
      if (error) std::rethrow_exception(error);
      uint64_t shapes = 0;
      uint64_t graphs = 0;
      for (const MicroBatch& batch : step.batches) {
        graphs = c10::hash_combine(graphs, batch.staged->digest());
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
            "options and calls.",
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
                    .link = state.link ? &*state.link : nullptr};
  std::optional<BatchSplit> split;
  std::shared_ptr<const Trace> last;
  std::exception_ptr error;
  try {
    split.emplace(call.arguments, state.options);
    last = state.plan(kind, call, *split, step);
    const auto is_random = [](const MicroBatch& batch) { return batch.staged->is_random(); };
    if (kind != Kind::kPrepare && std::ranges::any_of(step.batches, is_random)) {
      at::Generator generator = at::detail::getDefaultCPUGenerator();
      const std::scoped_lock drawing(generator.mutex());
      step.seed = generator.get<at::CPUGeneratorImpl>()->random64();
    }
  } catch (const std::exception&) {
    if (!state.link) throw;
    error = std::current_exception();
  }
  if (state.link) state.agree(kind, step, error);
  if (kind == Kind::kPrepare) return {};

  Timekeeper timekeeper;
  if (state.options.timeline) step.timekeeper = &timekeeper;
  state.executor.run(step);
  if (state.options.timeline)
    state.timeline = timekeeper.finish(static_cast<int>(step.timetable.size()), step.link);
  // A member that forward assigns ends with the last micro-batch's tensor, where that was made. The
  // first time it does on every rank, so that all go on to trace alike.
  Assignments assignments = last->captured().assignments;
  const std::vector<at::Tensor>& outputs = step.batches.back().outputs;
  std::erase_if(assignments.tensors, [&](const Assignments::Member& member) {
    return member.output && !outputs[*member.output].defined();
  });
  assignments.apply(outputs);
  Outcome outcome{.result = last->shape().result};
  for (size_t position = 0; position < step.results; ++position)
    outcome.tensors.push_back(split->join(step.batches, position));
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
