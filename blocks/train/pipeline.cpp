#include "blockgraph/blocks/pipeline.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/train/gather.h"
#include "blockgraph/blocks/train/gradient_norm.h"
#include "blockgraph/blocks/train/pipeline_state.h"
#include "blockgraph/blocks/train/saving.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using Kind = PipelineCall::Kind;

PipelineOptions checked(PipelineOptions options) {
  if (const auto count = options.micro_batches; count && (count < 1 || count > kMaxMicroBatches))
    fail("pipeline: micro_batches is {}, and must be from 1 to {}.", *count, kMaxMicroBatches);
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

/// Returns the device of this process's first stage, if the options name one.
std::optional<at::Device> own_device(const PipelineOptions& options) {
  const size_t worker =
      options.backend ? options.backend->getRank() % (options.backend->getSize() / options.replicas)
                      : 0;
  return worker < options.devices.size() ? std::optional(options.devices[worker]) : std::nullopt;
}

bool is_forked(const PipelineState& state) {
  return state.process && state.process != process_id();
}

/// Begins a call in which all ranks take part.
[[nodiscard]] std::unique_lock<std::mutex> enter(PipelineState& state) {
  if (is_lazy_mode()) fail("pipeline: this thread is tracing. Call forward itself here.");
  if (is_forked(state))
    fail(
        "pipeline: this process was forked from the one that has the pipeline's threads or "
        "connections. Make a new pipeline after the fork.");
  std::unique_lock lock(state.mutex);
  if (!Tree::of(state.root).gathered.expired()) {
    // Another rank may have let go already, and would otherwise wait for this one.
    on_all_ranks(state.ranks.get(), "", [] {
      fail(
          "pipeline: the model is still gathered. Destroy the result of gather(), or call its "
          "release(), before the pipeline's next call.");
    });
  }
  state.sharding.follow_model();
  return lock;
}

const Holdings& known_holdings(const PipelineState& state) {
  if (state.holdings) return *state.holdings;
  fail(
      "pipeline: which stage reads which tensor is not known yet. Call prepare with the arguments "
      "of a step first.");
}

/// Whether this process holds the whole model, as it does without stages on ranks or shards.
bool holds_all(const PipelineState& state) {
  return !state.ranks || (state.ranks->workers() == 1 && !state.runs_in_step());
}

/// Such a process needs no call to know what it holds, unless its tensors are to move.
const Holdings& any_holdings(PipelineState& state) {
  if (!state.holdings && holds_all(state) && state.options.devices.empty())
    state.holdings.emplace(state.root);
  return known_holdings(state);
}

/// Whether forward sets a stage with a ScopeGuard, as far as a trace can tell.
bool guards_set_stages(const Block& root, const Invocation& call) {
  const Gate::Alone alone(*Tree::of(root).gate, "pipeline");
  try {
    const Trace trace(root, call, {{}, /*watch_gradients=*/true});
    return std::ranges::any_of(trace.recording().data().nodes, [](const NodeData& node) {
      return node.site.scope->stage_id() > 0;
    });
  } catch (const Error& error) {
    log(LogLevel::kPhases, "forward cannot be traced, and so has no stages: {}", message_of(error));
    return false;
  }
}

bool has_stages(PipelineState& state, const PipelineCall& call) {
  const PipelineOptions& options = state.options;
  const auto sets_stage = [](const BlockData& block) {
    return block.identity->config->stage_id() > 0;
  };
  if ((state.ranks ? state.ranks->workers() : options.workers.value_or(1)) > 1 ||
      options.devices.size() > 1 || std::ranges::any_of(Tree::of(state.root).blocks, sets_stage))
    return true;
  if (call.kind == Kind::kPrepare && !state.ranks && options.devices.empty())
    state.guards_set_stages = guards_set_stages(state.root, call.whole);
  return state.guards_set_stages;
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array kNames{"prepare", "step", "forward"};
  return kNames[static_cast<int>(kind)];
}

PipelineState::PipelineState(const Block& model, PipelineOptions given)
    : root(model),
      options(checked(std::move(given))),
      ranks(options.backend
                ? std::make_unique<Ranks>(options.backend, options.store, options.timeout,
                                          own_device(options), options.replicas)
                : nullptr),
      link(ranks ? std::make_unique<Link>(*ranks) : nullptr),
      sharding({ranks ? ranks->replica() : 0, options.replicas}) {
  if (options.replicas > 1) replicas.emplace(*ranks);
  if (ranks) process = process_id();
}

bool PipelineState::runs_in_step() const {
  const auto is_sharded = [](const BlockData& block) {
    return block.type == BlockType::kParameter && block.scope->sharded();
  };
  return replicas &&
         (norms.digest() != 0 || std::ranges::any_of(Tree::of(root).blocks, is_sharded));
}

Statement PipelineState::same_options(const PipelineCall& call, bool has_stages) const {
  return {c10::get_hash(options.schedule, options.micro_batches.value_or(0), options.timeline,
                        options.replicas, runs_in_step(), norms.digest(), call.returns_loss,
                        has_stages),
          Statement::Among::kAll,
          "the stages, the schedule, the number of micro-batches, the replicas, the sharding, the "
          "norms or the timeline"};
}

Statements PipelineState::same_tensors() {
  return {{sharding.plan(holdings->part()), Statement::Among::kWorker,
           "the parameters that are sharded"},
          {replicas ? replicas->digest(*holdings) : 0, Statement::Among::kWorker,
           "the parameters and buffers of a stage, or which are frozen"}};
}

PipelineRunner::PipelineRunner(const Block& root, PipelineOptions options)
    : state_(std::make_unique<PipelineState>(root, std::move(options))) {}

PipelineRunner::~PipelineRunner() {
  // A forked child would wait for ever for threads that it does not have.
  if (is_forked(*state_)) std::ignore = state_.release();
}

Outcome PipelineRunner::run(const PipelineCall& call) {
  PipelineState& state = *state_;
  const auto lock = enter(state);
  if (call.kind == Kind::kStep && !at::GradMode::is_enabled()) {
    on_all_ranks(state.ranks.get(), "step",
                 [] { fail("pipeline: step needs grad mode. Call forward instead."); });
  }
  const at::AutoGradMode grad(call.kind != Kind::kForward && at::GradMode::is_enabled());
  if (state.replicas) state.norms = SyncedNorms(Tree::of(state.root));
  state.buffer_members.begin_call();
  auto undo = c10::make_scope_exit([&] { state.buffer_members.roll_back(); });
  Outcome outcome =
      has_stages(state, call) ? run_staged_step(state, call) : run_live_step(state, call);
  undo.release();
  if (call.kind == Kind::kPrepare) return outcome;
  state.sharding.mark_gradients();
  state.replicas ? state.replicas->share_assigned(state.buffer_members)
                 : state.buffer_members.register_assigned();
  state.metrics.clear();
  if (call.returns_loss) {
    state.metrics = static_cast<const Loss*>(outcome.result.get())->metrics;
    for (size_t position = 2; auto& [name, metric] : state.metrics)
      metric = outcome.tensors[position++];
  }
  return outcome;
}

Part PipelineRunner::part() const {
  const std::scoped_lock lock(state_->mutex);
  return known_holdings(*state_).part();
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

torch::OrderedDict<std::string, at::Tensor> PipelineRunner::named_parameters() const {
  if (!Tree::of(state_->root).gathered.expired())
    fail("pipeline: the model is gathered. Ask for its parameters before gather(), or afterwards.");
  torch::OrderedDict<std::string, at::Tensor> parameters;
  for (const Block& block : holds_all(*state_) ? state_->root.parameters() : part().tensors()) {
    if (block.type() == BlockType::kParameter)
      parameters.insert(block.path(), held_part_of(block.origin().tensor));
  }
  return parameters;
}

double PipelineRunner::clip_grad_norm(double max_norm, const std::vector<at::Tensor>* subset) {
  const auto lock = enter(*state_);
  return clip_gradients(any_holdings(*state_), state_->ranks.get(), max_norm, subset);
}

bool PipelineRunner::has_finite_gradients() {
  const auto lock = enter(*state_);
  return are_gradients_finite(any_holdings(*state_), state_->ranks.get());
}

Gathered PipelineRunner::gather(const std::function<bool(const Block&)>& filter) {
  const auto lock = enter(*state_);
  const Gate::Alone alone(*Tree::of(state_->root).gate, "gather");
  std::shared_ptr<void> whole =
      gather_model(any_holdings(*state_), state_->ranks.get(), own_device(state_->options), filter);
  Tree::of(state_->root).gathered = whole;
  return Gathered(std::move(whole));
}

void PipelineRunner::save(const std::filesystem::path& folder, const TrainingState& state,
                          const SavedValues& values) {
  const auto lock = enter(*state_);
  state_->buffer_members.register_assigned();
  save_training(any_holdings(*state_), state_->buffer_members, state_->ranks.get(), folder, state,
                values);
}

SavedValues PipelineRunner::load(const std::filesystem::path& folder, const TrainingState& state) {
  const auto lock = enter(*state_);
  state_->buffer_members.prepare_to_load();
  return load_training(any_holdings(*state_), state_->buffer_members, state_->ranks.get(), folder,
                       state);
}

}  // namespace blockgraph::detail
