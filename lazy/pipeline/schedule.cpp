#include "blockgraph/lazy/pipeline/schedule.h"

#include <algorithm>
#include <numeric>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

int default_workers(Schedule schedule, int stages) {
  return schedule == Schedule::kInterleaved1F1B && stages > 1 ? stages / 2 : stages;
}

bool can_share(Schedule schedule, int stages, int workers) {
  const bool needs_own = schedule == Schedule::k1F1B || schedule == Schedule::kZeroBubble;
  return workers > 0 && stages % workers == 0 && (!needs_own || stages == workers);
}

Timetable make_timetable(Schedule schedule, int stages, int workers, int micro_batches) {
  const int chunks = stages / workers;
  // A worker takes a round of micro-batches through one of its stages, and then through the next.
  // With fewer in a round than there are workers, the first would idle until they come round.
  const int rounds = schedule == Schedule::kGPipe ? 1 : std::max(1, micro_batches / workers);
  const int largest_round = (micro_batches + rounds - 1) / rounds;
  const auto round_start = [&](int round) { return int64_t{round} * micro_batches / rounds; };

  Timetable timetable(workers);
  for (int worker = 0; worker < workers; ++worker) {
    std::vector<Action> forwards;
    std::vector<Action> backwards;
    for (int round = 0; round < rounds; ++round) {
      for (int chunk = 0; chunk < chunks; ++chunk) {
        for (int m = round_start(round); m < round_start(round + 1); ++m) {
          forwards.push_back({chunk * workers + worker, m, false});
          backwards.push_back({(chunks - 1 - chunk) * workers + worker, m, true});
        }
      }
    }
    const int after = workers - 1 - worker;
    size_t ahead = chunks == 1 ? after : 2 * after + (chunks - 1) * largest_round;
    if (schedule == Schedule::kGPipe) ahead = forwards.size();
    // The weights' gradients lag by the worker's number, so that it holds as many micro-batches as
    // the first. This is the schedule ZB-H1 of Qi and others (2024).
    const bool splits = splits_backward(schedule, worker);
    const size_t lag = splits ? worker : 0;
    for (size_t i = 0; i < forwards.size() + ahead + lag; ++i) {
      if (i < forwards.size()) timetable[worker].push_back(forwards[i]);
      if (i >= ahead && i < backwards.size() + ahead)
        timetable[worker].push_back(backwards[i - ahead]);
      if (splits && i >= ahead + lag)
        timetable[worker].push_back({worker, static_cast<int>(i - ahead - lag), true, true});
    }
  }
  return timetable;
}

Timetable forward_only(Timetable timetable) {
  for (std::vector<Action>& actions : timetable)
    std::erase_if(actions, [](const Action& action) { return action.backward; });
  return timetable;
}

std::vector<TimedAction> simulate(const Timetable& timetable, std::span<const StageTimes> times) {
  const int stages = static_cast<int>(times.size());
  const int workers = static_cast<int>(timetable.size());
  // A micro-batch goes up the stages and down again: how far it is, and since when.
  std::vector<std::pair<int, double>> progress;
  std::vector<std::pair<size_t, double>> worked(workers);
  std::vector<TimedAction> done;
  std::vector<int> awake(workers);
  std::iota(awake.begin(), awake.end(), 0);
  while (!awake.empty()) {
    const int worker = awake.back();
    awake.pop_back();
    for (auto& [next, free] = worked[worker]; next < timetable[worker].size(); ++next) {
      const Action& action = timetable[worker][next];
      if (action.weights) {
        done.push_back({action, free, free + times[action.stage].weights});
        free = done.back().end;
        continue;
      }
      progress.resize(std::max<size_t>(progress.size(), action.micro_batch + 1));
      auto& [steps, ready] = progress[action.micro_batch];
      if (steps != (action.backward ? 2 * stages - 1 - action.stage : action.stage)) break;
      const double start = std::max(free, ready);
      const StageTimes& time = times[action.stage];
      free = ready = start + (action.backward ? time.backward : time.forward);
      ++steps;
      done.push_back({action, start, free});
      awake.push_back((worker + (action.backward ? workers - 1 : 1)) % workers);
    }
  }
  for (int worker = 0; worker < workers; ++worker) {
    if (worked[worker].first == timetable[worker].size()) continue;
    const Action& stuck = timetable[worker][worked[worker].first];
    fail("pipeline: the schedule never gets to micro-batch {} on stage {}.", stuck.micro_batch,
         stuck.stage);
  }
  std::ranges::stable_sort(done, {}, &TimedAction::start);
  return done;
}

}  // namespace blockgraph::detail
