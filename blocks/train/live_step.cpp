#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "blockgraph/blocks/recurrent_weights.h"
#include "blockgraph/blocks/train/live_gradients.h"
#include "blockgraph/blocks/train/steps.h"
#include "blockgraph/lazy/pipeline/loss_count.h"
#include "blockgraph/lazy/run/generators.h"
#include "blockgraph/lazy/run/random_streams.h"
#include "blockgraph/lazy/tensor/storage.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// One call of a pipeline without stages. A replica that has failed goes on through its passes with
/// nothing in them, so that no other is left waiting, and all throw at the end.
class LiveStep {
 public:
  LiveStep(LiveSteps& steps, const PipelineCall& call)
      : steps_(steps), state_(steps.rank), call_(call) {}

  StepOutcome run() {
    agree_on_step();
    if (call_.kind == Kind::kPrepare) return {};
    watch_.emplace(state_.norms, device_, split_->is_split(), state_.loss_scale.is_on);
    if (trains_)
      gradients_.emplace(trained_tensors(),
                         call_.returns_loss || state_.replicas || state_.loss_scale.is_on);
    const auto note_stages = c10::make_scope_exit(
        [&] { steps_.guards_set_stages |= ranks_ == nullptr && watch_->has_seen_stages(); });
    try {
      run_passes();
      conclude();
    } catch (...) {
      watch_->roll_back(statistics());
      if (gradients_) gradients_->roll_back();
      throw;
    }
    if (!state_.options.timeline) return {std::move(outcome_)};
    return {std::move(outcome_), timekeeper_.finish(1, ranks_)};
  }

 private:
  using Kind = PipelineCall::Kind;

  /// What a forward leaves for its backward and for the checks.
  struct Forward {
    at::Tensor loss;
    std::optional<GraphData> graph;
    std::function<void()> place;
  };

  void agree_on_step() {
    const auto all = agree(ranks_, name_of(call_.kind), [&] {
      split_.emplace(call_, state_.options, /*has_stages=*/false);
      if (!state_.holdings || !state_.holdings_of.expired()) {
        state_.holdings.emplace(state_.root, device_);
        state_.holdings_of.reset();
      }
      if (call_.kind != Kind::kPrepare) require_data();
      if (ranks_ == nullptr) return Statements();
      Tree::of(state_.root).require_unchanged("pipeline");
      // The shares and the seed come first, since they are read from here.
      Statements statements = split_->share_statements();
      statements.push_back({draw_number(clone_of(at::detail::getDefaultCPUGenerator()))});
      statements.push_back(state_.same_options(call_, /*has_stages=*/false));
      std::ranges::copy(state_.same_tensors(), std::back_inserter(statements));
      return statements;
    });
    std::optional<Gate::Alone> alone;
    if (state_.replicas || device_) alone.emplace(*Tree::of(state_.root).gate, "pipeline");
    if (state_.replicas) {
      split_->take_shares(*ranks_, all, state_.runs_in_step());
      seed_ = all[0][2];
      state_.replicas->start(*state_.holdings, state_.sharding, state_.norms,
                             call_.kind == Kind::kPrepare);
    }
    if (device_ && call_.kind != Kind::kPrepare) move_model();
  }

  void require_data() const {
    require_devices(state_.options.devices, ranks_);
    const Leaves& arguments = call_.whole.arguments;
    for (size_t i = 0; i < arguments.tensors.size(); ++i) {
      if (is_lazy(arguments.tensors[i]))
        fail("pipeline: {} is lazy. Pass a real tensor.", arguments.names[i]);
    }
    for (const BlockData& block : Tree::of(state_.root).blocks) {
      // A builder may stand in for a tensor that has no data.
      if (block.type != BlockType::kModule && !block.identity->builder)
        require_held_data(block.tensor(), block.scope->path());
    }
  }

  void move_model() {
    std::vector<at::Tensor> elsewhere;
    for (const Block& block : state_.holdings->part().tensors()) {
      const at::Tensor held = held_part_of(block.origin().tensor);
      if (held.device() != *device_ && !is_lazy(held)) elsewhere.push_back(held);
    }
    if (elsewhere.empty()) return;
    attempt([&] {
      for (const std::vector<at::Tensor>& tied : group_tied(elsewhere))
        move_to_device(tied, *device_);
      flatten_recurrent_weights(state_.root);
    });
  }

  std::vector<at::Tensor> trained_tensors() {
    std::vector<at::Tensor> trained;
    const auto add = [&](const at::Tensor& tensor) {
      if (tensor.requires_grad() && tensor.is_leaf() && watch_->know(tensor))
        trained.push_back(tensor);
    };
    for (const BlockData& block : Tree::of(state_.root).blocks) {
      if (block.type != BlockType::kModule) add(block.tensor());
    }
    for (const Holdings::Unregistered& other : state_.holdings->unregistered()) add(other.tensor);
    return trained;
  }

  /// Returns the storages of the norms' running statistics.
  std::unordered_set<const at::StorageImpl*> statistics() const {
    std::unordered_set<const at::StorageImpl*> storages;
    for (const BlockData& block : Tree::of(state_.root).blocks) {
      if (block.type == BlockType::kBuffer &&
          is_statistic({.role = Role::kBuffer, .name = block.name}))
        storages.insert(storage_of(block.tensor()));
    }
    return storages;
  }

  /// Runs `work`, and keeps its exception for the end if other ranks wait for this one.
  void attempt(c10::function_ref<void()> work) {
    try {
      work();
    } catch (const LinkError&) {
      throw;
    } catch (const std::exception&) {
      if (!state_.replicas) throw;
      if (!failure_) failure_ = std::current_exception();
    }
  }

  /// Runs `work` as a forward or a backward, unless this replica has failed.
  void run_pass(const Action& action, c10::function_ref<void()> work) {
    const auto timed = [&] {
      if (failure_) return;
      std::optional<RandomStream> stream;
      if (state_.replicas) stream.emplace(stream_seed(seed_, ranks_->replica(), action));
      const auto note_draws =
          c10::make_scope_exit([&] { has_drawn_ |= stream && stream->has_drawn(); });
      if (!state_.options.timeline) return work();
      timekeeper_.time(
          {action.kind(), 0, action.micro_batch},
          device_.value_or(batches_[0].inputs.empty() ? at::Device(at::kCPU)
                                                      : batches_[0].inputs[0].device()),
          work);
    };
    const bool is_last = action.backward && action.micro_batch + 1 == split_->count();
    attempt(
        [&] { exchange_ ? exchange_->run({trains_, action.backward, is_last}, timed) : timed(); });
  }

  void run_passes() {
    const int count = split_->count();
    batches_.resize(count);
    forwards_.resize(count);
    const auto close = c10::make_scope_exit([&] { exchange_.reset(); });
    if (state_.replicas) {
      exchange_.emplace(*ranks_, state_.replicas->replicated(),
                        [](const at::Tensor& tensor) { return std::vector{tensor}; });
    }
    const BackwardOnThisThread here;
    for (int forwards = 0, backwards = 0; forwards < count;) {
      run_pass({0, forwards}, [&] {
        split_->size_of(forwards) > 0 || !state_.replicas ? forward(forwards)
                                                          : forward_of_nothing();
      });
      ++forwards;
      if (!trains_) continue;
      if (call_.returns_loss && !loss_count_ && (forwards == 1 || forwards == count))
        settle_count(forwards);
      for (; (loss_count_ || !call_.returns_loss) && backwards < forwards; ++backwards) {
        const GradientSlots::InPlace in_place = gradients_->in_place();
        run_pass({0, backwards, /*backward=*/true}, [&] { backward(backwards); });
        forwards_[backwards].loss.reset();
      }
    }
    if (!trains_) return;
    found_ = gradients_->collect(exchange_ ? std::optional(exchange_->finish()) : std::nullopt);
  }

  /// Returns a micro-batch whose inputs are on the device, and end its backward.
  MicroBatch micro_batch(int number) const {
    MicroBatch batch = split_->micro_batch(number);
    const std::vector<at::Tensor> given = batch.inputs;
    for (size_t i = 0; i < given.size(); ++i) {
      const size_t first = first_occurrence(given, i);
      const at::Tensor here = device_ && first == i ? on_device(given[i], *device_) : given[i];
      batch.inputs[i] = first < i            ? batch.inputs[first]
                        : given[i].is_leaf() ? here
                                             : with_inlet(here, /*requires_grad=*/true);
    }
    return batch;
  }

  void forward(int number) {
    MicroBatch& batch = batches_[number] = micro_batch(number);
    // A function that is given the whole batch gets the caller's own tensors, as in eager.
    const bool is_direct =
        !split_->is_split() && !device_ && !call_.returns_loss && !state_.loss_scale.is_on;
    if (is_direct) {
      batch.inputs = call_.whole.arguments.tensors;
      batch.origins.clear();
    }
    const Invocation& call = split_->with_items_of(number);
    std::vector<const at::Tensor*> arguments;
    for (size_t begin = 0; const size_t end : call.arguments.ends)
      arguments.push_back(end == std::exchange(begin, end) + 1 ? &batch.inputs[end - 1] : nullptr);

    if (gradients_) gradients_->before_forward();
    watch_->begin(batch, /*counts_targets=*/!call_.returns_loss);
    {
      // The casts that autocast cached go stale at the next optimizer step.
      const auto clear = c10::make_scope_exit([] { at::autocast::clear_cache(); });
      steps_.runner.run(
          call.types, arguments, [&] { outcome_ = call.run(batch.inputs); },
          [&](auto visit) { return outcome_.visit_result(visit); }, &*watch_);
    }
    state_.buffer_members.note_forward();
    Forward& done = forwards_[number];
    done.graph = watch_->end(outcome_.tensors);
    if (done.graph) done.place = watch_->placer_of(*done.graph);
    if (gradients_) gradients_->after_forward(watch_->take_outside(), split_->is_split());
    check_outcome(number, call.arguments);

    if (trains_) done.loss = outcome_.tensors[0];
    for (const at::Tensor& output : std::exchange(outcome_.tensors, {})) {
      // The next micro-batch would overwrite a buffer, and a sharded parameter is about to go.
      const bool is_lent = OnDemand::of(output) != nullptr || watch_->has_written(output);
      batch.outputs.push_back(is_lent ? output.detach().clone() : output.detach());
    }
    for (size_t i = 0; i < batch.origins.size(); ++i) {
      if (!batch.written[i].defined()) continue;
      split_->check_write(number, i, "the function");
      if (!same_storage(batch.origins[i], batch.inputs[i]))
        batch.origins[i].detach().copy_(batch.inputs[i].detach());
    }
  }

  void forward_of_nothing() {
    try {
      forward(0);
    } catch (const LinkError&) {
      throw;
    } catch (const Error& error) {
      fail(
          "pipeline: the share of replica {} is empty, and forward does not take that. Give every "
          "replica a sample, or leave this batch out. {}",
          ranks_->replica(), error.what());
    }
  }

  void check_outcome(int number, const Leaves& arguments) {
    // An argument that cannot be compared counts as changed, and is no result.
    const auto is_result = [](const std::string& name) { return name.starts_with("output"); };
    if (split_->is_split() || trains_) {
      refuse_changed_arguments(outcome_, arguments);
      std::erase_if(outcome_.names, std::not_fn(is_result));
      outcome_.tensors.resize(outcome_.names.size());
      outcome_.arguments.reset();
    }
    if (number == 0) names_ = outcome_.names;
    if (outcome_.names != names_)
      fail("pipeline: micro-batch {} has other results than the first.", number);
    if (!trains_) return;
    if (!call_.returns_loss) {
      const TensorType first = names_.empty() ? TensorType() : TensorType::of(outcome_.tensors[0]);
      require_scalar_loss(names_.size(), names_.empty() ? nullptr : &first);
    }
    has_history_ |= outcome_.tensors[0].requires_grad();
  }

  void backward(int number) {
    const MicroBatch& batch = batches_[number];
    const at::Tensor& loss = forwards_[number].loss;
    // The mean over an empty share is not a number, which even a weight of zero would pass on.
    if (loss.requires_grad() && (loss_count_ || batch.weight > 0)) {
      try {
        run_backward({torch::autograd::impl::gradient_edge(loss)},
                     {seed_of(loss, batch.weight, loss_count_, state_.loss_scale.applied())});
      } catch (const c10::OutOfMemoryError&) {
        throw;  // Callers catch this type in order to retry with less.
      } catch (const std::exception& error) {
        std::throw_with_nested(Error(fmt::format(
            "pipeline: the backward of micro-batch {} failed: {}", number, message_of(error))));
      }
    }
    std::unordered_set<const at::TensorImpl*> seen;
    for (size_t i = 0; i < batch.origins.size(); ++i) {
      const at::Tensor& input = batch.inputs[i];
      if (!batch.origins[i].requires_grad() || !seen.insert(input.unsafeGetTensorImpl()).second)
        continue;
      const at::Tensor gradient = input.is_leaf() ? input.grad() : gradient_at(history_of(input));
      if (gradient.defined())
        of_arguments_.emplace_back(batch.origins[i],
                                   gradient.to(batch.origins[i].options(), false, /*copy=*/true));
    }
  }

  /// Returns this replica's count from its first forward, and whether that is more than a guess.
  std::pair<double, bool> predict_count() const {
    const auto first = batches_[0].outputs[1].item<double>();
    if (split_->count() == 1) return {first, true};
    const GraphData& graph = *forwards_[0].graph;
    const double in_proportion =
        first * static_cast<double>(split_->samples()) / static_cast<double>(split_->size_of(0));
    // Forward may have counted in C++, from values that it read or from the lists' items.
    const auto reads = [](const NodeData& node) {
      return node.op->hasTag(at::Tag::data_dependent_output) ||
             node.op->hasTag(at::Tag::dynamic_output_shape);
    };
    if (split_->cuts_lists()) return {in_proportion, false};
    if (!counts_values(graph, graph.outputs[1]))
      return {in_proportion, std::ranges::none_of(graph.nodes, reads)};
    double count = first;
    for (int number = 1; number < split_->count(); ++number) {
      const at::Tensor part = count_ahead(graph, graph.outputs[1], micro_batch(number).inputs);
      if (!part.defined()) return {in_proportion, false};
      count += part.item<double>();
    }
    return {count, true};
  }

  /// Sets what backward divides by. Where that would be a guess on which the user's code in
  /// backward may depend, it is left unset until all forwards have run.
  void settle_count(int forwards) {
    // The count, and how many replicas have guessed it, and have such code.
    std::array<double, 3> own{};
    attempt([&] {
      if (failure_) return;
      if (has_predicted_) {
        for (const MicroBatch& batch : batches_) own[0] += batch.outputs[1].item<double>();
        return;
      }
      const auto [count, is_known] = predict_count();
      const bool has_such_code = split_->is_split() && runs_users_backward(forwards_[0].loss);
      own = {count, is_known ? 0. : 1., has_such_code ? 1. : 0.};
    });
    if (state_.replicas) {
      const at::Tensor sums = state_.replicas->sum(own, {});
      std::copy_n(sums.const_data_ptr<double>(), own.size(), own.begin());
    }
    depends_on_scale_ |= own[2] > 0;
    const bool is_guess = own[1] > 0;
    if (!is_guess) {
      loss_count_ = own[0];
    } else if (!depends_on_scale_) {
      loss_count_ = own[0] != 0 ? own[0] : static_cast<double>(split_->all_samples());
    }
    has_predicted_ = true;
    if (!loss_count_ && forwards == split_->count()) settle_count(forwards);
  }

  /// Checks the split and joins the results, and then commits on every rank or throws on all.
  void conclude() {
    std::optional<ResultJoins> joins;
    MeanCounts means;
    std::vector<at::Tensor> results;
    const auto all = agree(state_.replicas ? ranks_ : nullptr, name_of(call_.kind), [&] {
      if (failure_) std::rethrow_exception(failure_);
      if (!split_->is_split()) {
        results = std::move(batches_[0].outputs);
        return Statements{{has_history_}};
      }
      std::vector<const GraphData*> graphs;
      std::vector<BatchGraph> described;
      for (const Forward& forward : forwards_)
        described.push_back({graphs.emplace_back(&*forward.graph), forward.place});
      LargerCall larger(state_.root, *split_, batches_[0].inputs, device_, /*has_model=*/false);
      joins.emplace(*split_, graphs, names_.size(), [&] { return larger.graph(); });
      means = state_.checks.run(*split_, described, *joins, names_.size(), larger);
      results = joins->join(batches_);
      using enum Statement::Among;
      return Statements{
          {has_history_},
          {means.check(batches_)},
          {has_drawn_},
          {trains_ && (!of_arguments_.empty() || gradients_->commits_through_autograd())},
          {joins->digest(*graphs[0], names_), kAll, "the names or the shapes of the results"},
          {state_.replicas ? state_.replicas->digest(*state_.holdings) : 0, kAll,
           "the shapes that forward has given to buffers, or which parameters it has frozen"},
          {trains_ && state_.replicas ? gradients_->digest_of_found() : 0, kAll,
           "the trainable tensors that forward reads and no module registers, or their values"}};
    });
    const auto holds_for_any = [&](size_t position) {
      return std::ranges::any_of(all, [&](const auto& values) { return values[position] != 0; });
    };
    if (trains_ && !holds_for_any(0)) refuse_constant_loss();
    if (state_.replicas) {
      means.compare(*ranks_, all, 1);
      if (trains_) gradients_->sum_found(ranks_->peers());
      state_.replicas->conclude(
          [&](const at::Tensor& tensor) { return watch_->has_written(tensor); },
          joins->reduced_among(results));
      // The seed of the replicas' streams counts as one draw.
      if (holds_for_any(2)) draw_number(at::detail::getDefaultCPUGenerator());
    }
    if (trains_) {
      // A hook of the user's may throw on one rank alone.
      on_all_ranks(state_.replicas && holds_for_any(3) ? ranks_ : nullptr, "step",
                   [&] { commit(call_.returns_loss ? results[1] : at::Tensor()); });
    }
    if (joins) joins->narrow(results, batches_[0]);
    outcome_.tensors = std::move(results);
  }

  void commit(const at::Tensor& count) {
    const bool is_exact = !count.defined() || !split_->is_split();
    const double factor = is_exact ? 1 : count_correction(*loss_count_, count.item<double>());
    if (factor != 1 && (depends_on_scale_ || *loss_count_ == 0)) {
      fail(
          "pipeline: the count of the bg::Loss is {}, but its ops in the first micro-batch gave {} "
          "for the whole batch, which set the scale of backward. Compute it from the arguments "
          "with the same tensor ops in every micro-batch, or use one micro-batch.",
          count.item<double>(), *loss_count_);
    }
    state_.loss_scale.commit(gradients_->release(std::move(of_arguments_)), factor, ranks_);
    for (const at::Tensor& leaf : found_) state_.holdings->add_unregistered({leaf});
  }

  LiveSteps& steps_;
  RankState& state_;
  const PipelineCall& call_;
  Ranks* ranks_ = state_.ranks.get();
  bool trains_ = call_.kind == Kind::kStep;
  std::optional<at::Device> device_ =
      state_.options.devices.empty() ? std::nullopt : std::optional(state_.options.devices[0]);
  std::optional<BatchSplit> split_;
  uint64_t seed_ = 0;
  Timekeeper timekeeper_;

  std::optional<StepWatch> watch_;
  std::optional<LiveGradients> gradients_;
  std::optional<ReplicaExchange> exchange_;
  std::vector<MicroBatch> batches_;
  std::vector<Forward> forwards_;
  std::exception_ptr failure_;
  /// The last forward's C++ results, and the names of their tensors.
  Outcome outcome_;
  std::vector<std::string> names_;
  /// Whether any micro-batch's loss requires grad.
  bool has_history_ = false;
  /// Whether this replica has taken numbers from its random streams.
  bool has_drawn_ = false;
  Gradients of_arguments_;
  std::vector<at::Tensor> found_;

  /// For a `Loss`, what backward divides by, once that is settled.
  std::optional<double> loss_count_;
  bool has_predicted_ = false, depends_on_scale_ = false;
};

}  // namespace

StepOutcome LiveSteps::run(const PipelineCall& call) { return LiveStep(*this, call).run(); }

}  // namespace blockgraph::detail
