#include "blockgraph/lazy/pipeline/executor.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <condition_variable>
#include <latch>

#include "blockgraph/lazy/distributed/agreement.h"
#include "blockgraph/lazy/graph/devices.h"
#include "blockgraph/lazy/pipeline/stage_run.h"
#include "blockgraph/scope/logger.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// Messages between the stages of this process, and the first failure of any.
class Mailbox {
 public:
  void put(int tag, Parcel parcel) {
    const std::scoped_lock lock(mutex_);
    parcels_[tag] = std::move(parcel);
    changed_.notify_all();
  }

  /// Gives up as soon as a stage has failed.
  Parcel take(int tag, std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    const bool came =
        changed_.wait_for(lock, timeout, [&] { return stopped_ || parcels_.contains(tag); });
    TORCH_CHECK(came, "it heard nothing from another stage within the timeout of ", timeout.count(),
                " ms.");
    auto entry = parcels_.extract(tag);
    return entry && !stopped_ ? std::move(entry.mapped()) : std::nullopt;
  }

  /// Stops the call. `error` is null if the failure is another rank's.
  void stop(std::exception_ptr error = nullptr) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(stopped_, true)) error_ = std::move(error);
    changed_.notify_all();
  }

  bool is_stopped() {
    const std::scoped_lock lock(mutex_);
    return stopped_;
  }
  /// Once the workers have ended.
  const std::exception_ptr& error() const { return error_; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<int, Parcel> parcels_;
  bool stopped_ = false;
  std::exception_ptr error_;
};

/// A stage that has failed goes on through its timetable and sends word of that in place of
/// tensors, so that no rank is left waiting and the link stays in order.
class Execution {
 public:
  Execution(PipelineStep& step, StageWeights& weights)
      : step_(step),
        weights_(weights),
        order_(simulate(step.timetable, std::vector<StageTimes>(step.stages()))),
        runs_(step.timetable.size()),
        arguments_(step.timetable.size()) {
    for (size_t turn = 0; turn < order_.size(); ++turn) {
      const Action& action = order_[turn];
      const StagedGraph& staged = *step.batches[action.micro_batch].staged;
      for (const size_t t : sent_by(action)) {
        const Transfer& transfer = staged.cut().transfers[t];
        const int to = action.backward ? transfer.from : transfer.to;
        Route& route = routes_[{action.micro_batch, t, action.backward}] = {
            tags_++, step.worker_of(action.stage), step.worker_of(to),
            staged.types_of(transfer, action.backward),
            c10::get_hash(staged.digest(), t, action.backward, step.train)};
        land_on(route, to);
        if (step.is_local(to) && !step.is_local(action.stage)) arrivals_.emplace_back(turn, &route);
      }
    }
  }

  void work(int worker) {
    // The casts that autocast cached go stale at the next optimizer step.
    const auto clear = c10::make_scope_exit([] { at::autocast::clear_cache(); });
    std::vector<size_t> turns;
    for (size_t turn = 0; turn < order_.size(); ++turn) {
      if (step_.worker_of(order_[turn].stage) == worker) turns.push_back(turn);
    }
    Runs& runs = runs_[worker];
    GradientSlots of_shards(/*holds_hooks_back=*/false);
    std::optional<GradientSlots::InPlace> in_place;
    // It ends before the slots do, and also if a rank is lost.
    const auto close = c10::make_scope_exit([&] {
      if (step_.replicated != nullptr) replicas_.reset();
    });
    if (step_.replicated != nullptr) {
      for (const at::Tensor& parameter : step_.replicated->sharded) {
        if (parameter.requires_grad()) of_shards.add(parameter);
      }
      in_place.emplace(of_shards);
      replicas_.emplace(*step_.ranks(), *step_.replicated,
                        [&](const at::Tensor& tensor) { return weights_.stand_ins(tensor); });
    }
    auto arrival = arrivals_.begin();
    for (size_t i = 0; i < turns.size(); ++i) {
      if (step_.link != nullptr) {
        // What the next action needs can then arrive while this one computes.
        const size_t horizon = turns[std::min(i + step_.link->heeds_tags(), turns.size() - 1)];
        for (; arrival != arrivals_.end() && arrival->first < horizon; ++arrival)
          step_.link->expect(*arrival->second);
      }
      perform(order_[turns[i]], runs, /*is_last=*/i + 1 == turns.size());
    }
    if (!replicas_ || !step_.train) return;
    Gradients sums = replicas_->finish();
    replicas_.reset();
    for (auto& [tensor, sum] : sums) weights_.give_gradient(tensor, std::move(sum));
  }

  /// Fails the step with the exception that is being handled, and frees this rank's activations.
  void give_up() {
    mailbox_.stop(std::current_exception());
    runs_[step_.ranks()->worker()].clear();
  }

  /// Throws on every rank if a stage has failed.
  void check() {
    std::string own;
    try {
      if (mailbox_.error()) std::rethrow_exception(mailbox_.error());
    } catch (const std::exception& error) {
      own = message_of(error);
    }
    std::vector<std::string> texts;
    if (step_.link != nullptr) {
      step_.link->finish_sends();
      texts = step_.ranks()->gather(own);
      step_.link->confirm_transfers();
      if (!std::ranges::all_of(texts, &std::string::empty)) step_.link->forget_kinds();
    }
    if (mailbox_.error()) std::rethrow_exception(mailbox_.error());
    for (size_t rank = 0; rank < texts.size(); ++rank) {
      if (!texts[rank].empty()) fail("{} (on rank {})", texts[rank], rank);
    }
  }

  void share_results() {
    std::vector<std::pair<at::Tensor*, Route>> awaited;
    for (MicroBatch& batch : step_.batches) {
      const GraphData& graph = batch.staged->graph();
      for (size_t i = 0; i < graph.outputs.size(); ++i) {
        const auto is_kept = [&](const MicroBatch::Kept& kept) {
          return kept.survivor.output == i;
        };
        if (i >= step_.results && std::ranges::none_of(batch.survivors, is_kept)) continue;
        for (int to = 0; to < step_.ranks()->workers(); ++to) {
          Route route{tags_++,
                      step_.worker_of(batch.staged->cut().output_stages[i]),
                      to,
                      {graph[graph.outputs[i]].type},
                      c10::get_hash(batch.staged->digest(), i)};
          if (route.from == to) continue;
          land_on(route, to);
          if (route.from == step_.ranks()->worker()) {
            step_.link->send(
                route, mailbox_.is_stopped() ? Parcel() : Parcel(std::vector{batch.outputs[i]}));
          }
          if (to != step_.ranks()->worker()) continue;
          step_.link->expect(route);
          awaited.emplace_back(&batch.outputs[i], route);
        }
      }
    }
    for (const auto& [output, route] : awaited) {
      const Parcel parcel = step_.link->receive(route);
      parcel ? void(*output = parcel->front()) : mailbox_.stop();
    }
  }

  void hand_over_results() {
    try {
      if (!mailbox_.is_stopped()) step_.take_results();
    } catch (const std::exception&) {
      mailbox_.stop(std::current_exception());
    }
  }

  int free_tag() const { return tags_; }

  void commit(double factor) {
    Gradients of_arguments;
    for (Gradients& of_worker : arguments_)
      std::ranges::move(of_worker, std::back_inserter(of_arguments));
    weights_.commit(std::move(of_arguments), factor);
    for (const MicroBatch& batch : step_.batches) {
      for (size_t i = 0; i < batch.written.size(); ++i) {
        if (batch.written[i].defined()) batch.origins[i].detach().copy_(batch.written[i]);
      }
    }
  }

 private:
  using Runs = std::map<std::pair<int, int>, StageRun>;

  /// Has a route deliver to the device of `stage`. Without `devices`, that is the traced one.
  void land_on(Route& route, int stage) const {
    for (std::optional<TensorType>& type : route.types) {
      if (type && !step_.devices.empty()) type->device = step_.devices[stage];
    }
  }

  const StagedGraph::Stage& stage_of(const Action& action) const {
    return step_.batches[action.micro_batch].staged->stages()[action.stage];
  }
  std::span<const size_t> sent_by(const Action& action) const {
    if (action.weights) return {};
    return action.backward ? stage_of(action).incoming : stage_of(action).outgoing;
  }
  std::span<const size_t> received_by(const Action& action) const {
    if (action.weights) return {};
    return action.backward ? stage_of(action).outgoing : stage_of(action).incoming;
  }
  const Route& route_of(const Action& action, size_t transfer) const {
    return routes_.at({action.micro_batch, transfer, action.backward});
  }
  bool is_remote(const Route& route) const {
    return step_.link != nullptr && route.from != route.to;
  }

  void perform(const Action& action, Runs& runs, bool is_last) {
    StageRun::Lists lists;
    for (const size_t transfer : received_by(action)) {
      const Route& route = route_of(action, transfer);
      Parcel parcel;
      const Transfer& ends = step_.batches[action.micro_batch].staged->cut().transfers[transfer];
      step_.time({.kind = Timeline::Kind::kTransfer,
                  .stage = action.stage,
                  .micro_batch = action.micro_batch,
                  .from = action.backward ? ends.to : ends.from},
                 [&] {
                   if (is_remote(route)) {
                     parcel = step_.link->receive(route);
                   } else {
                     guarded(action, [&] { parcel = mailbox_.take(route.tag, step_.timeout); });
                   }
                 });
      if (!parcel) mailbox_.stop();
      lists.push_back(std::move(parcel).value_or(std::vector<at::Tensor>()));
    }
    bool computed = false;
    const auto run =
        runs.try_emplace({action.stage, action.micro_batch}, step_, action, weights_).first;
    const auto compute_unless_stopped = [&] {
      if (mailbox_.is_stopped()) return;
      step_.time({action.kind(), action.stage, action.micro_batch},
                 [&] { lists = compute(action, run->second, std::move(lists)); });
      computed = true;
    };
    guarded(action, [&] {
      if (!replicas_) return compute_unless_stopped();
      replicas_->run({c10::get_hash(action.stage, action.weights, step_.train), action.backward,
                      is_last && action.backward},
                     compute_unless_stopped);
    });
    if (run->second.ends_with(action)) runs.erase(run);
    for (size_t i = 0; const size_t transfer : sent_by(action)) {
      const Route& route = route_of(action, transfer);
      Parcel parcel = computed ? Parcel(std::move(lists[i++])) : std::nullopt;
      if (is_remote(route)) {
        step_.link->send(route, parcel, static_cast<int>(2 * transfer + action.backward));
      } else {
        mailbox_.put(route.tag, std::move(parcel));
      }
    }
  }

  StageRun::Lists compute(const Action& action, StageRun& run, StageRun::Lists lists) {
    log(LogLevel::kBlocks, "stage {}: {} of micro-batch {}", action.stage,
        action.weights    ? "weight gradients"
        : action.backward ? "backward"
                          : "forward",
        action.micro_batch);
    if (!action.backward) return run.forward(std::move(lists));
    if (action.weights) {
      run.weight_backward();
      return {};
    }
    lists = run.backward(lists);
    std::ranges::move(run.argument_gradients(),
                      std::back_inserter(arguments_[step_.worker_of(action.stage)]));
    return lists;
  }

  void guarded(const Action& action, c10::function_ref<void()> body) {
    try {
      try {
        body();
      } catch (const c10::OutOfMemoryError&) {
        throw;  // Callers catch this type in order to retry with less.
      } catch (const std::exception& error) {
        std::throw_with_nested(Error(fmt::format(
            "pipeline: stage {} failed in the {} of micro-batch {}: {}", action.stage,
            action.backward ? "backward" : "forward", action.micro_batch, message_of(error))));
      } catch (...) {
        std::throw_with_nested(Error(fmt::format("pipeline: stage {} failed.", action.stage)));
      }
    } catch (const std::exception&) {
      mailbox_.stop(std::current_exception());
    }
  }

  PipelineStep& step_;
  StageWeights& weights_;
  std::optional<ReplicaExchange> replicas_;
  /// One order of all actions that every rank agrees on, and in which each comes after all it
  /// needs.
  std::vector<TimedAction> order_;
  /// The route of each message, by micro-batch, transfer and direction.
  std::map<std::tuple<int, size_t, bool>, Route> routes_;
  /// What other ranks send here, with the sender's turn.
  std::vector<std::pair<size_t, const Route*>> arrivals_;
  int tags_ = 0;
  Mailbox mailbox_;
  /// For each worker, its micro-batches under way, and the gradients of the call's arguments.
  std::vector<Runs> runs_;
  std::vector<Gradients> arguments_;
};

/// A device of the kind that the step uses besides the CPU, or else the CPU.
at::Device accelerator_of(const PipelineStep& step) {
  for (const StagedGraph::Stage& stage : step.batches[0].staged->stages()) {
    if (!stage.device.is_cpu()) return stage.device;
  }
  for (const at::Tensor& input : step.batches[0].inputs) {
    if (!input.is_cpu()) return input.device();
  }
  return at::kCPU;
}

}  // namespace

void Executor::run_on_threads(size_t workers, at::Device device,
                              const std::function<void(int)>& work) {
  if (!threads_ || threads_->size() != workers) {
    // The stages share the threads that one op would have. libtorch keeps that count for each
    // thread as well as for those still to come, and the second is put back.
    const int all = at::get_num_threads();
    const auto started = std::make_shared<std::latch>(workers);
    threads_ = std::make_unique<c10::ThreadPool>(workers, -1, [all, workers, started] {
      static std::mutex mutex;
      const std::scoped_lock lock(mutex);
      const int share = std::max<int>(1, all / workers);
      if (at::get_num_threads() != share) at::set_num_threads(share);
      started->count_down();
    });
    started->wait();
    if (all > 1) at::set_num_threads(all);
  }
  const at::ThreadLocalState state;
  const at::Device current = resolved(device.type());
  const std::vector<c10::Stream> streams = current_streams(device);
  const bool caches_casts = at::autocast::is_autocast_cache_enabled();
  for (size_t worker = 0; worker < workers; ++worker) {
    threads_->run([&, worker] {
      const at::ThreadLocalStateGuard guard(state);
      const c10::DeviceGuard on_device(current);
      const c10::MultiStreamGuard on_streams(streams);
      at::autocast::set_autocast_cache_enabled(caches_casts);
      work(static_cast<int>(worker));
    });
  }
  threads_->waitWorkComplete();
}

void Executor::run(PipelineStep& step) {
  StageWeights weights(step);
  if (step.replicated != nullptr && step.ranks()->workers() > 1) {
    agree(step.ranks(), "step", [&] {
      return Statements{{weights.digest_of_ties(), Statement::Among::kAll,
                         "which stages share a parameter, as after taking different paths"}};
    });
  }
  if (step.link != nullptr && step.train && !ties_checked_) {
    weights.check_ties();
    ties_checked_ = true;
  }
  try {
    Execution execution(step, weights);
    const auto unhook = c10::make_scope_exit([&] {
      if (step.link != nullptr) step.link->on_failure = [] { throw; };
    });
    if (step.link != nullptr) {
      step.link->on_failure = [&] { execution.give_up(); };
      execution.work(step.ranks()->worker());
      execution.share_results();
    } else if (step.timetable.size() == 1) {
      execution.work(0);
    } else {
      run_on_threads(step.timetable.size(), accelerator_of(step),
                     [&](int worker) { execution.work(worker); });
    }
    weights.exchange(execution.free_tag());
    execution.hand_over_results();
    execution.check();
    const double factor = step.conclude();
    // A hook of the user's may throw on one rank alone.
    on_all_ranks(step.ranks(), "step", [&] { execution.commit(factor); });
  } catch (const std::exception&) {
    weights.roll_back();
    throw;
  }
}

}  // namespace blockgraph::detail
