#include "blockgraph/blocks/train/step_planner.h"

#include <ATen/CPUGeneratorImpl.h>

#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/train/holdings.h"
#include "blockgraph/blocks/train/pipeline_devices.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

constexpr int kMaxThreads = 1024;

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
  if (std::ranges::none_of(step.plans(), &StagedGraph::is_random)) return 0;
  return draw_number(at::detail::getDefaultCPUGenerator());
}

void check_loss(const PipelineStep& step) {
  const GraphData& graph = step.batches[0].staged->graph();
  if (!step.loss_count)
    require_scalar_loss(step.results, step.results > 0 ? &graph[graph.outputs[0]].type : nullptr);
  const ValueData& loss = graph[graph.outputs[0]];
  if (!loss.type.requires_grad && graph.writers[loss.storage].empty()) refuse_constant_loss();
}

void require_data(const PipelineStep& step) {
  const StagedGraph* checked = nullptr;
  for (const MicroBatch& batch : step.batches) {
    if (std::exchange(checked, batch.staged.get()) == batch.staged.get()) continue;
    const GraphData& graph = checked->graph();
    for (int stage = 0; stage < step.stages(); ++stage) {
      if (!step.is_local(stage)) continue;
      for (const ValueId id : checked->stages()[stage].plan.sources()) {
        const ValueData& value = graph[id];
        const auto input = std::ranges::find(graph.inputs, id);
        if (input != graph.inputs.end() && is_lazy(batch.inputs[input - graph.inputs.begin()]))
          fail("pipeline: stage {} reads {}, which is lazy. Pass a real tensor.", stage,
               value.name);
        if (!batch.given.contains(id)) require_held_data(value.source.get(), name_of(value));
      }
    }
  }
}

}  // namespace

void require_devices(std::span<const at::Device> devices, const Ranks* ranks) {
  const size_t workers = ranks != nullptr ? ranks->workers() : 1;
  for (size_t stage = ranks != nullptr ? ranks->worker() : 0; stage < devices.size();
       stage += workers) {
    if (!is_absent(devices[stage])) continue;
    fail(
        "pipeline: stage {} is to run on {}, but this libtorch or this machine has no CUDA. Only "
        "prepare works without it.",
        stage, devices[stage].str());
  }
}

void require_scalar_loss(size_t results, const TensorType* first) {
  if (results == 1 && first->sizes.empty()) return;
  fail("pipeline: step needs a scalar loss, but the function returns {}. Take its mean.",
       first == nullptr ? "an undefined tensor" : first->to_string());
}

void refuse_constant_loss() {
  fail("pipeline: the loss depends on nothing that requires grad. Call forward instead.");
}

void StepPlanner::begin(const BatchSplit& split, PipelineStep& step) {
  for (int number = 0; number < split.count(); ++number)
    step.batches.push_back(split.micro_batch(number));
  if (options_.devices.empty() || trace_device_) return;
  const auto kinds =
      one_of_each_kind(options_.devices, step.link != nullptr ? step.ranks()->worker() : 0);
  trace_device_ = kinds.size() == 1
                      ? kinds[0]
                      : choose_trace_device(root_, split.call_on(0, step.batches[0].inputs),
                                            options_.devices, kinds);
}

void StepPlanner::prepare(const BatchSplit& split, const SyncedNorms& norms, PipelineStep& step) {
  begin(split, step);
  plans_.sync(norms);
  for (int number = 0; number < split.count(); ++number) {
    MicroBatch& batch = step.batches[number];
    if (number > 0 && split.size_of(number) == split.size_of(number - 1)) {
      batch.staged = step.batches[number - 1].staged;
      continue;
    }
    const Invocation call = split.call_on(number, batch.inputs);
    const Trace trace(root_, call, {.device = trace_device_});
    refuse_changed_arguments(trace.recording().shape, call.arguments);
    split.check_writes(number, trace.recording().data());
    batch.staged = plans_.plan(trace.graph());
    step.results = trace.recording().results;
  }
  schedule(step);
}

void StepPlanner::plan(const BatchSplit& split, const SyncedNorms& norms,
                       std::optional<PipelineForwards>& forwards, PipelineStep& step) {
  require_devices(step.devices, step.ranks());
  begin(split, step);
  plans_.sync(norms);
  forwards.emplace(calls_.view(tree_, "pipeline"),
                   CaptureOptions{.device = trace_device_, .memory = &calls_.memory});
  for (int number = 0; number < split.count(); ++number) {
    const Recording& recording = forwards->run(split.call_on(number, step.batches[number].inputs),
                                               number + 1 == split.count());
    buffers_.note_forward();
    if (recording.results != (*forwards)[0].results || recording.names != (*forwards)[0].names)
      fail("pipeline: micro-batch {} has other results than the first.", number);
    split.check_writes(number, recording.data());
    if (step.link != nullptr && step.ranks()->workers() > 1)
      refuse_reads_of_changing_tensors(recording.data(), step.train);
  }
  forwards->plan(plans_, step);
  step.results = (*forwards)[0].results;
  schedule(step);
}

void StepPlanner::make_ready(PipelineStep& step) {
  require_data(step);
  step.seed = draw_seed(step);
}

void StepPlanner::schedule(PipelineStep& step) {
  for (size_t number = 0; MicroBatch& batch : step.batches) {
    batch.outputs.resize(batch.staged->graph().outputs.size());
    if (std::ssize(batch.staged->stages()) != step.stages())
      fail("pipeline: micro-batch {} takes a path through other stages than the first.", number);
    ++number;
  }
  step.schedule = options_.schedule;
  step.timetable = make_timetable(step.schedule, step.stages(), count_workers(step),
                                  static_cast<int>(step.batches.size()));
  if (!step.train) step.timetable = forward_only(std::move(step.timetable));
  if (step.link != nullptr) check_homes(step);
  if (step.train) check_loss(step);
}

int StepPlanner::count_workers(const PipelineStep& step) const {
  const Ranks* ranks = step.ranks();
  const int workers =
      ranks != nullptr
          ? ranks->workers()
          : options_.workers.value_or(default_workers(options_.schedule, step.stages()));
  if (!can_share(options_.schedule, step.stages(), workers)) {
    const bool could_replicate = ranks != nullptr && workers % step.stages() == 0;
    fail("pipeline: the model has {} stages ({}), but {} {}. {}{}", step.stages(),
         describe_stages(*step.batches[0].staged),
         ranks != nullptr && ranks->replicas() > 1 ? "the number of ranks in a replica is"
         : ranks != nullptr                        ? "the world size is"
                                                   : "workers is",
         workers, kSharingRule,
         could_replicate ? fmt::format(" For data parallelism, set replicas to {}.",
                                       workers / step.stages() * ranks->replicas())
                         : "");
  }
  if (ranks == nullptr && workers > kMaxThreads)
    fail("pipeline: {} workers are more than the {} threads that one process may have.", workers,
         kMaxThreads);
  return workers;
}

void StepPlanner::check_homes(const PipelineStep& step) {
  for (const StagedGraph* staged : step.plans()) {
    const GraphData& graph = staged->graph();
    for (int stage = 0; stage < step.stages(); ++stage) {
      for (const ValueId id : staged->stages()[stage].plan.sources()) {
        if (graph[id].role != Role::kParameter) continue;
        std::set<int>& ranks = homes_[graph[id].name];
        if (graph.stage_floors.empty()) ranks.insert(step.worker_of(stage));
        if (ranks.empty() || ranks.contains(step.worker_of(stage))) continue;
        fail(
            "pipeline: a block that begins a stage did not run, and so {} would move to stage {}. "
            "Set the stage_id of its block too.",
            graph[id].name, stage);
      }
    }
  }
}

}  // namespace blockgraph::detail
