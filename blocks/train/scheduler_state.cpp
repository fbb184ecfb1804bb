#include "blockgraph/blocks/train/scheduler_state.h"

#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>
#include <torch/optim/schedulers/step_lr.h>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

struct StepCountAccess : LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&StepCountAccess::step_count_; }
};

struct PlateauFields {
  float& best;
  std::map<std::string, int*> counters;
};

// An explicit instantiation may name private members, and so hands them to this friend.
template <auto kBest, auto kEpoch, auto kBadEpochs, auto kCooldown>
struct PlateauAccess {
  friend PlateauFields plateau_fields(Plateau& scheduler) {
    return {scheduler.*kBest,
            {{"last_epoch", &(scheduler.*kEpoch)},
             {"num_bad_epochs", &(scheduler.*kBadEpochs)},
             {"cooldown_counter", &(scheduler.*kCooldown)}}};
  }
};
PlateauFields plateau_fields(Plateau& scheduler);
template struct PlateauAccess<&Plateau::best, &Plateau::last_epoch, &Plateau::num_bad_epochs,
                              &Plateau::cooldown_counter>;

}  // namespace

std::string_view kind_of(const SchedulerRef& scheduler) {
  return scheduler.by_steps != nullptr ? "LRScheduler" : "ReduceLROnPlateau";
}

SchedulerState state_of(const SchedulerRef& scheduler) {
  if (scheduler.by_steps != nullptr)
    return {{"step_count", StepCountAccess::of(*scheduler.by_steps)}};
  const PlateauFields fields = plateau_fields(*scheduler.on_plateau);
  SchedulerState state{{"best", fields.best}};
  for (const auto& [name, counter] : fields.counters) state[name] = *counter;
  return state;
}

std::function<void()> prepare_to_restore(const SchedulerRef& scheduler,
                                         const SchedulerState& state) {
  for (const auto& [name, now] : state_of(scheduler)) {
    const auto saved = state.find(name);
    if (saved == state.end() ||
        (name != "best" && (std::isnan(saved->second) || saved->second < 0 ||
                            saved->second > std::numeric_limits<int>::max())))
      fail("pipeline: the checkpoint is damaged: a scheduler's {} is missing or out of range.",
           name);
  }
  if (scheduler.by_steps == nullptr) {
    return [fields = plateau_fields(*scheduler.on_plateau), state] {
      fields.best = static_cast<float>(state.at("best"));
      for (const auto& [name, counter] : fields.counters)
        *counter = static_cast<int>(state.at(name));
    };
  }
  LRScheduler& own = *scheduler.by_steps;
  const auto steps = static_cast<unsigned>(state.at("step_count"));
  if (typeid(own) == typeid(torch::optim::StepLR))
    return [&own, steps] { StepCountAccess::of(own) = steps; };
  // A class of the user's may keep more than the count, which taking the same steps gives it again.
  if (StepCountAccess::of(own) > steps) {
    fail(
        "pipeline: the scheduler {} has taken {} steps, and cannot go back to the {} of the "
        "checkpoint. Load into a new one.",
        c10::demangle(typeid(own).name()), StepCountAccess::of(own), steps);
  }
  return [&own, steps] {
    while (StepCountAccess::of(own) < steps) own.step();
  };
}

}  // namespace blockgraph::detail
