#include "blockgraph/lazy/live/live_call.h"

#include <c10/util/hash.h>

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/block_calls.h"
#include "blockgraph/lazy/hooks/hook_runner.h"
#include "blockgraph/lazy/live/block_ranges.h"
#include "blockgraph/lazy/live/live_checkpointing.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/shapes/dispatch.h"
#include "blockgraph/lazy/tensor/dispatch_keys.h"
#include "blockgraph/lazy/tensor/fast_kernels.h"
#include "blockgraph/scope/placement/live_placer.h"
#include "blockgraph/scope/platform/throw_site.h"
#include "blockgraph/scope/root_scope.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

struct CallRoute {
  struct Op {
    /// A hash of the op, of whose tensors it read and of the guards around it.
    uint64_t mark = 0;
    CallStack stack;
    Site site;
  };
  ScopePtr outer;
  std::vector<Op> ops;
};

namespace {

/// Makes the `call` of an op, which draws from this thread's random stream if there is one.
void draw_live(const c10::OperatorHandle& op, const Stack& stack, Call call) {
  if (!RandomStream::is_in_force() || !op.hasTag(at::Tag::nondeterministic_seeded)) return call();
  const NodeData node{
      .op = op, .arguments = describe_arguments(stack, [](const at::Tensor&) { return kNoValue; })};
  const at::Device device = result_device(op, stack);
  draw(generator_of(node, device.is_meta() ? at::kCPU : device), node, call);
}

/// What placing the ops of a call needs, which a watcher may ask for after the call.
struct Observations {
  Placer placer;
  /// The placer's ops refer to the owners of these.
  ModelTensors model;
};

class LiveCall : public LiveSink {
 public:
  LiveCall(const LiveOptions& options, const void* entry)
      : options_(options),
        entry_(entry),
        outer_call_(current()),
        outer_(outer_call_ != nullptr ? nullptr : current_scope()),
        root_(std::make_shared<Scope>(outer_, options.index.labels.front())),
        modes_(Modes::current()),
        precisions_(options.index, options.hooks.get()),
        checkpoints_(modes_.grad && (options.flagged || root_->activation_checkpointing())),
        placed_(checkpoints_ || options.mixes_kernels),
        watcher_(options.watcher != nullptr || outer_call_ == nullptr ? options.watcher
                                                                      : outer_call_->watcher_),
        observed_(placed_ || options.observed || is_profiled_ ||
                  (options.watcher != nullptr && options.watcher->wants_sites)),
        route_(placed_ && options.route && options.route->outer == outer_ ? options.route.get()
                                                                          : nullptr),
        kept_(std::make_shared<Observations>(Placer(options.index, entry))) {
    placer_.walks_at_guards = observed_;
    if (observed_ || options.has_builders || options.hooks) model_ = options.tensors();
    if (checkpoints_) start_checkpointing();
    if (options.hooks && !HookRunner::applies(options.hooks.get())) {
      hooks_.emplace(options.index, options.hooks, placer_, owners_in(model_), precisions_);
      for (const at::Tensor* argument : options.arguments) {
        if (argument != nullptr && argument->defined()) hooks_->add_argument(*argument);
      }
    }
    if (options.watcher != nullptr && observed_)
      watcher_->sites = [kept = kept_, outer = outer_] { return kept->placer.place(outer); };
    placer_.on_guard = [this](const Scope& scope) {
      if (watcher_ != nullptr) watcher_->on_guard(scope);
      if (!mixes_kernels_ && scope.config().fast_kernels()) {
        mixes_kernels_ = true;
        LiveInterception::start();
      }
      if (checkpointing_ || !modes_.grad || !scope.activation_checkpointing()) return;
      if (model_.empty()) model_ = options_.tensors();
      start_checkpointing();
      LiveInterception::start();
    };
  }

  static LiveCall* current() { return dynamic_cast<LiveCall*>(LiveInterception::current()); }

  void run(c10::function_ref<void()> body, ThrowSite& thrown) {
    const RootScope scope(&placer_, root_, RootScope::Ops::kReal);
    const LiveInterception interception(*this);
    const FastKernels kernels(root_->fast_kernels() ||
                              (!root_->config().fast_kernels() && FastKernels::are_on()));
    if (observed_ || options_.has_builders || watcher_ != nullptr || hooks_)
      LiveInterception::start();
    watch_throws(entry_, thrown, body);
    failed_op_ = kNone;
    if (hooks_) hooks_->finish(options_.results);
    const UnseenOps unseen;
    if (checkpointing_) checkpointing_->finish();
  }

  void on_op(const c10::OperatorHandle& op, Stack& stack,
             c10::function_ref<void()> descend) override {
    failed_op_ = kNone;
    with_hooks(op, stack, [&] { run_op(op, stack, descend); });
  }

  /// Calls `run` within the hooks of this call and of those around it.
  void with_hooks(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run) {
    const auto own = [&] { hooks_ ? hooks_->around(op, stack, run) : run(); };
    outer_call_ != nullptr ? outer_call_->with_hooks(op, stack, own) : own();
  }

  void run_op(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> descend) {
    if (options_.has_builders || outer_call_ != nullptr) {
      for (c10::IValue& argument : stack)
        replace_tensors(argument, [&](const at::Tensor& tensor) { return stand_in(tensor); });
    }
    // A custom op is C++ code like forward: it may keep state, and so is never run twice.
    if (!is_aten(op)) {
      if (watcher_ == nullptr) return descend();
      return watcher_->on_op(op, stack, kNone, [&](const c10::OperatorHandle&) { descend(); });
    }
    const UnseenOps unseen;
    // The ops of a hook have the stack of the op that set it off, and stay with the op before that.
    const bool is_observed = observed_ && !(hooks_ && hooks_->running());
    const int number = is_observed ? observe(op, stack) : kNone;
    if (checkpointing_ || is_profiled_ || mixes_kernels_) move_to(number);
    std::optional<FastKernels> kernels;
    if (mixes_kernels_ && torch::autograd::get_current_graph_task_id() == graph_task_)
      kernels.emplace(site_.scope->fast_kernels());
    const auto run = [&](const c10::OperatorHandle& chosen) {
      if (checkpointing_) return checkpointing_->run(chosen, stack, site_);
      draw_live(chosen, stack, [&] { chosen.callBoxed(stack); });
    };
    try {
      // The numbers of a model that is called inside another's forward mean nothing out there.
      watcher_ != nullptr
          ? watcher_->on_op(op, stack, options_.watcher != nullptr ? number : kNone, run)
          : run(op);
    } catch (...) {
      failed_op_ = number;
      failed_name_ = op.operator_name().name;
      throw;
    }
    if (!is_observed) return;
    for_each_tensor(
        stack, [&](const at::Tensor& result) { makers_[result.unsafeGetTensorImpl()] = number; });
  }

  at::Tensor stand_in(const at::Tensor& tensor) {
    const auto known = model_.find(tensor.unsafeGetTensorImpl());
    if (known == model_.end() || !known->second.builder)
      return outer_call_ != nullptr ? outer_call_->stand_in(tensor) : tensor;
    // While the builder runs, its own ops get the tensor itself.
    const auto [entry, first_use] = built_.try_emplace(known->first, tensor);
    at::Tensor& built = entry->second;
    if (first_use) built = known->second.build(tensor, modes_);
    return built;
  }

  std::shared_ptr<const CallRoute> route() {
    if (!placed_ || (route_ != nullptr && marks_.size() == route_->ops.size()))
      return options_.route;
    auto route = std::make_shared<CallRoute>(outer_);
    std::vector<Site> sites = placer_.place(outer_);
    for (int op = 0; op < placer_.op_count(); ++op)
      route->ops.push_back({marks_[op], placer_.stack_of(op), std::move(sites[op])});
    return route;
  }

  /// "aten::addmm in h.3.attn (gpt.cpp:88)", or without the op.
  std::string describe_failure(ThrowSite thrown) {
    if (!observed_) {
      Placer alone(options_.index, entry_);
      alone.observe(std::move(thrown.stack), "throw");
      LivePlacer placer(options_.index, alone, root_);
      placer.prefer_modules_among(thrown.words);
      return where(placer.place_last());
    }
    const bool in_op = failed_op_ != kNone;
    const int number = in_op ? failed_op_ : placer_.observe(std::move(thrown.stack), "throw");
    placer_.op(number).failed = true;
    const std::string place = where(placer_.place(outer_)[number]);
    return in_op ? fmt::format("{} in {}", failed_name_, place) : place;
  }

 private:
  int observe(const c10::OperatorHandle& op, const Stack& arguments) {
    ObservedOp seen;
    const ScopePtr guarded = current_scope();
    uint64_t mark = c10::get_hash(std::hash<c10::OperatorHandle>()(op), guarded->path(),
                                  guarded->activation_checkpointing());
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      const at::TensorImpl* impl = tensor.unsafeGetTensorImpl();
      if (const auto known = model_.find(impl); known != model_.end()) {
        seen.owners.emplace_back(known->second.owners);
        mark = c10::hash_combine(mark, known->second.owners.front());
      } else if (const auto maker = makers_.find(impl); maker != makers_.end()) {
        seen.feeds.push_back(maker->second);
      } else {
        seen.reads_foreign |= tensor.requires_grad() && tensor.is_leaf();
      }
    });
    const size_t turn = marks_.size();
    marks_.push_back(mark);
    if (route_ != nullptr && (turn >= route_->ops.size() || route_->ops[turn].mark != mark))
      route_ = nullptr;
    const int number =
        placer_.observe(route_ != nullptr ? route_->ops[turn].stack : capture_stack(entry_),
                        op.operator_name().name);
    ObservedOp& observed = placer_.op(number);
    observed.owners.insert(observed.owners.end(), seen.owners.begin(), seen.owners.end());
    observed.feeds = std::move(seen.feeds);
    observed.reads_foreign = seen.reads_foreign;
    return number;
  }

  void start_checkpointing() {
    checkpointing_.emplace(model_, options_.arguments,
                           watcher_ != nullptr ? watcher_->around_recomputation : nullptr);
  }

  void move_to(int number) {
    if (!placed_) site_ = {.scope = current_scope()};
    if (number == kNone || !(placed_ || is_profiled_)) return;
    if (route_ == nullptr && !live_placer_) live_placer_.emplace(options_.index, placer_, root_);
    Site site = route_ != nullptr ? route_->ops[number].site : live_placer_->place_last();
    if (is_profiled_) ranges_.move_to(site.scope);
    if (placed_) site_ = std::move(site);
  }

  const LiveOptions& options_;
  const void* entry_;
  /// The call of another wrapped model from whose forward this one was made, or null.
  LiveCall* outer_call_;
  ScopePtr outer_, root_;
  Modes modes_;
  Precisions precisions_;
  bool checkpoints_;
  /// Whether ops need their blocks as they run. Without flags, only guards can make a region.
  bool placed_;
  bool mixes_kernels_ = options_.mixes_kernels;
  int graph_task_ = torch::autograd::get_current_graph_task_id();
  LiveWatcher* watcher_;
  bool is_profiled_ = BlockRanges::are_wanted();
  bool observed_;
  /// The route that this call follows, or null once it has left it.
  const CallRoute* route_;
  std::shared_ptr<Observations> kept_;
  Placer& placer_ = kept_->placer;
  ModelTensors& model_ = kept_->model;
  std::optional<LivePlacer> live_placer_;
  std::optional<LiveCheckpointing> checkpointing_;
  /// Where the present op counts for checkpointing.
  Site site_{root_};
  std::optional<HookRunner> hooks_;
  BlockRanges ranges_;
  std::vector<uint64_t> marks_;
  std::unordered_map<const at::TensorImpl*, int> makers_;
  std::unordered_map<const at::TensorImpl*, at::Tensor> built_;
  /// The op that threw and has not been followed by another, or kNone.
  int failed_op_ = kNone;
  std::string_view failed_name_;
};

}  // namespace

std::shared_ptr<const CallRoute> run_live(const LiveOptions& options,
                                          c10::function_ref<void()> body) {
  // A model with no config of its own is a part of the forward that calls it.
  const BlockConfig& of_root = *options.index.labels.front()->config;
  if (LiveCall::current() != nullptr && !options.flagged && !options.has_builders &&
      !options.mixes_kernels && !of_root.fast_kernels() && !of_root.precision() && !options.hooks &&
      options.watcher == nullptr) {
    body();
    return options.route;
  }
  LiveCall call(options, __builtin_frame_address(0));
  ThrowSite thrown;
  try {
    call.run(body, thrown);
  } catch (const c10::OutOfMemoryError&) {
    throw;  // Callers catch this type in order to retry with less.
  } catch (const HookError& error) {
    std::throw_with_nested(Error("forward: " + message_of(error)));
  } catch (const std::exception& error) {
    std::throw_with_nested(Error(fmt::format(
        "forward: {} failed: {}", call.describe_failure(std::move(thrown)), message_of(error))));
  }
  return call.route();
}

at::Tensor live_stand_in(const at::Tensor& tensor) {
  LiveCall* call = LiveCall::current();
  return call != nullptr ? call->stand_in(tensor) : at::Tensor();
}

}  // namespace blockgraph::detail
