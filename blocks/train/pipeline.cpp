#include "blockgraph/blocks/pipeline.h"

#include <c10/util/ScopeExit.h>

#include "blockgraph/blocks/trace/trace.h"
#include "blockgraph/blocks/train/gather.h"
#include "blockgraph/blocks/train/gradient_norm.h"
#include "blockgraph/blocks/train/saving.h"
#include "blockgraph/blocks/train/steps.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/platform/process.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct PipelineRunner::State {
  State(const Block& root, PipelineOptions options) : rank(root, std::move(options)) {}

  bool is_forked() const {
    return (rank.ranks && process != process_id()) ||
           (staged.process && staged.process != process_id());
  }

  /// Begins a call in which all ranks take part.
  [[nodiscard]] std::unique_lock<std::mutex> enter() {
    if (is_lazy_mode()) fail("pipeline: this thread is tracing. Call forward itself here.");
    if (is_forked())
      fail(
          "pipeline: this process was forked from the one that has the pipeline's threads or "
          "connections. Make a new pipeline after the fork.");
    std::unique_lock lock(mutex);
    if (!Tree::of(rank.root).gathered.expired()) {
      // Another rank may have let go already, and would otherwise wait for this one.
      on_all_ranks(rank.ranks.get(), "", [] {
        fail(
            "pipeline: the model is still gathered. Destroy the result of gather(), or call its "
            "release(), before the pipeline's next call.");
      });
    }
    rank.sharding.follow_model();
    return lock;
  }

  RankState rank;
  LiveSteps live{rank};
  StagedSteps staged{rank};
  /// These two are from the last step or forward.
  std::map<std::string, at::Tensor> metrics;
  std::optional<Timeline> timeline;
  /// The process that made the pipeline.
  int64_t process = process_id();
  /// Lets in one call at a time.
  std::mutex mutex;
};

namespace {

using Kind = PipelineCall::Kind;

/// The names under which the loss scale lies among a checkpoint's values.
constexpr const char* kScaleName = "blockgraph/loss_scale";
constexpr const char* kGoodStepsName = "blockgraph/steps_since_overflow";

const Holdings& known_holdings(const RankState& state) {
  if (state.holdings) return *state.holdings;
  fail(
      "pipeline: which stage reads which tensor is not known yet. Call prepare with the arguments "
      "of a step first.");
}

/// Whether this process holds the whole model, as it does without stages on ranks or shards.
bool holds_all(const RankState& state) {
  return !state.ranks || (state.ranks->workers() == 1 && !state.runs_in_step());
}

/// Such a process needs no call to know what it holds, unless its tensors are to move.
const Holdings& any_holdings(RankState& state) {
  if (!state.holdings && holds_all(state) && state.options.devices.empty())
    state.holdings.emplace(state.root);
  return known_holdings(state);
}

/// Whether forward sets a stage with a ScopeGuard, as far as a trace can tell.
bool guards_set_stages(const Block& root, const Invocation& call) {
  const Gate::Alone alone(*Tree::of(root).gate, "pipeline");
  try {
    const Trace trace(root, call, {});
    return std::ranges::any_of(trace.recording().data().nodes, [](const NodeData& node) {
      return node.site.scope->stage_id() > 0;
    });
  } catch (const Error& error) {
    log(LogLevel::kPhases, "forward cannot be traced, and so has no stages: {}", message_of(error));
    return false;
  }
}

bool has_stages(LiveSteps& live, const PipelineCall& call) {
  const RankState& state = live.rank;
  const PipelineOptions& options = state.options;
  const auto sets_stage = [](const BlockData& block) {
    return block.identity->config->stage_id() > 0;
  };
  if ((state.ranks ? state.ranks->workers() : options.workers.value_or(1)) > 1 ||
      options.devices.size() > 1 || std::ranges::any_of(Tree::of(state.root).blocks, sets_stage))
    return true;
  if (call.kind == Kind::kPrepare && !state.ranks && options.devices.empty())
    live.guards_set_stages = guards_set_stages(state.root, call.whole);
  return live.guards_set_stages;
}

}  // namespace

PipelineRunner::PipelineRunner(const Block& root, PipelineOptions options)
    : state_(std::make_unique<State>(root, std::move(options))) {}

PipelineRunner::~PipelineRunner() {
  // A forked child would wait for ever for threads that it does not have.
  if (state_->is_forked()) std::ignore = state_.release();
}

Outcome PipelineRunner::run(const PipelineCall& call) {
  RankState& state = state_->rank;
  const auto lock = state_->enter();
  if (call.kind == Kind::kStep && !at::GradMode::is_enabled()) {
    on_all_ranks(state.ranks.get(), "step",
                 [] { fail("pipeline: step needs grad mode. Call forward instead."); });
  }
  const at::AutoGradMode grad(call.kind != Kind::kForward && at::GradMode::is_enabled());
  if (state.replicas) state.norms = SyncedNorms(Tree::of(state.root));
  state.loss_scale.is_on =
      call.kind == Kind::kStep &&
      std::ranges::any_of(Tree::of(state.root).blocks, [](const BlockData& block) {
        return block.identity->config->precision() == at::kHalf;
      });
  state.buffer_members.begin_call();
  auto undo = c10::make_scope_exit([&] { state.buffer_members.roll_back(); });
  auto [outcome, timeline] =
      has_stages(state_->live, call) ? state_->staged.run(call) : state_->live.run(call);
  undo.release();
  if (call.kind == Kind::kPrepare) return outcome;
  state_->timeline = std::move(timeline);
  state.sharding.mark_gradients();
  state.replicas ? state.replicas->share_assigned(state.buffer_members)
                 : state.buffer_members.register_assigned();
  state_->metrics.clear();
  if (call.returns_loss) {
    state_->metrics = static_cast<const Loss*>(outcome.result.get())->metrics;
    for (size_t position = 2; auto& [name, metric] : state_->metrics)
      metric = outcome.tensors[position++];
  }
  return outcome;
}

Part PipelineRunner::part() const {
  const std::scoped_lock lock(state_->mutex);
  return known_holdings(state_->rank).part();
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
  if (!Tree::of(state_->rank.root).gathered.expired())
    fail("pipeline: the model is gathered. Ask for its parameters before gather(), or afterwards.");
  torch::OrderedDict<std::string, at::Tensor> parameters;
  for (const Block& block :
       holds_all(state_->rank) ? state_->rank.root.parameters() : part().tensors()) {
    if (block.type() == BlockType::kParameter)
      parameters.insert(block.path(), held_part_of(block.origin().tensor));
  }
  return parameters;
}

double PipelineRunner::clip_grad_norm(double max_norm, const std::vector<at::Tensor>* subset) {
  const auto lock = state_->enter();
  return clip_gradients(any_holdings(state_->rank), state_->rank.ranks.get(), max_norm, subset);
}

bool PipelineRunner::has_finite_gradients() {
  const auto lock = state_->enter();
  return are_gradients_finite(any_holdings(state_->rank), state_->rank.ranks.get()) &&
         !state_->rank.loss_scale.has_overflowed;
}

double PipelineRunner::loss_scale() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->rank.loss_scale.scale;
}

Gathered PipelineRunner::gather(const std::function<bool(const Block&)>& filter) {
  const auto lock = state_->enter();
  const Gate::Alone alone(*Tree::of(state_->rank.root).gate, "gather");
  std::shared_ptr<void> whole = gather_model(any_holdings(state_->rank), state_->rank.ranks.get(),
                                             own_device(state_->rank.options), filter);
  Tree::of(state_->rank.root).gathered = whole;
  return Gathered(std::move(whole));
}

void PipelineRunner::save(const std::filesystem::path& folder, const TrainingState& state,
                          const SavedValues& values) {
  const auto lock = state_->enter();
  state_->rank.buffer_members.register_assigned();
  SavedValues all = values;
  if (const LossScale& loss = state_->rank.loss_scale;
      loss.scale != LossScale::kFirst || loss.good_steps != 0) {
    all[kScaleName] = loss.scale;
    all[kGoodStepsName] = loss.good_steps;
  }
  save_training(any_holdings(state_->rank), state_->rank.buffer_members, state_->rank.ranks.get(),
                folder, state, all);
}

SavedValues PipelineRunner::load(const std::filesystem::path& folder, const TrainingState& state) {
  const auto lock = state_->enter();
  state_->rank.buffer_members.prepare_to_load();
  SavedValues values = load_training(any_holdings(state_->rank), state_->rank.buffer_members,
                                     state_->rank.ranks.get(), folder, state);
  LossScale& loss = state_->rank.loss_scale = {};
  if (const auto saved = values.extract(kScaleName);
      saved && saved.mapped().isDouble() && saved.mapped().toDouble() >= 1)
    loss.scale = std::min(saved.mapped().toDouble(), LossScale::kLargest);
  if (const auto saved = values.extract(kGoodStepsName); saved && saved.mapped().isInt())
    loss.good_steps = saved.mapped().toInt();
  return values;
}

}  // namespace blockgraph::detail
