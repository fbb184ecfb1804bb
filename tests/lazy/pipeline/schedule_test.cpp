#include "blockgraph/lazy/pipeline/schedule.h"

#include <gtest/gtest.h>

#include <map>

#include "blockgraph/scope/error.h"

namespace schedule_test {

using blockgraph::Schedule;
using namespace blockgraph::detail;

/// Every action once, after the one it needs, with no more under way on a worker than `bound` says.
void validate(Schedule schedule, int workers, int chunks, int count,
              const std::function<int(int)>& bound) {
  SCOPED_TRACE(testing::Message() << workers << " workers, " << chunks << " chunks, " << count);
  const int stages = workers * chunks;
  const Timetable timetable = make_timetable(schedule, stages, workers, count);
  for (int worker = 0; worker < workers; ++worker) {
    int live = 0;
    std::map<std::pair<int, bool>, int> next;
    for (const Action& action : timetable[worker]) {
      ASSERT_EQ(action.stage % workers, worker);
      // In order, so that gradients add up as in eager accumulation.
      ASSERT_EQ(action.micro_batch, (next[{action.stage, action.backward}]++));
      live += action.backward ? -1 : 1;
      ASSERT_LE(live, bound(worker));
    }
    ASSERT_EQ(std::ssize(timetable[worker]), 2 * chunks * count);
  }
  const std::vector<StageTimes> times(stages);
  std::vector<double> ready(count);
  for (const TimedAction& action : simulate(timetable, times)) {
    ASSERT_GE(action.start, ready[action.micro_batch]);
    ready[action.micro_batch] = action.end;
  }
  ASSERT_EQ(std::ssize(simulate(forward_only(timetable), times)), stages * count);
}

TEST(Schedule, NoneDeadlocksAndLiveActivationsAreBounded) {
  for (int workers = 1; workers <= 8; ++workers) {
    for (int count = 1; count <= 34; ++count) {
      validate(Schedule::k1F1B, workers, 1, count, [&](int worker) { return workers - worker; });
      for (int chunks = 1; chunks <= 4; ++chunks) {
        validate(Schedule::kGPipe, workers, chunks, count, [&](int) { return chunks * count; });
        validate(Schedule::kInterleaved1F1B, workers, chunks, count,
                 [&](int) { return 2 * chunks * workers; });
      }
    }
  }
}

double bubble(Schedule schedule, int workers, int chunks, int count) {
  const auto actions = simulate(make_timetable(schedule, workers * chunks, workers, count),
                                std::vector<StageTimes>(workers * chunks));
  return actions.back().end / (3.0 * chunks * count) - 1;
}

// Narayanan et al., 2021: (p - 1) / m, and that over v when interleaved.
TEST(Schedule, BubblesAreThePublishedOnes) {
  EXPECT_DOUBLE_EQ(bubble(Schedule::kGPipe, 4, 1, 8), 3.0 / 8);
  EXPECT_DOUBLE_EQ(bubble(Schedule::k1F1B, 4, 1, 8), 3.0 / 8);
  EXPECT_DOUBLE_EQ(bubble(Schedule::kInterleaved1F1B, 4, 2, 8), 3.0 / 16);
}

// Qi and others, 2024: ZB-H1 idles for (p - 1)(F + B - W), within the memory of 1F1B's first stage.
TEST(Schedule, ZeroBubbleHasThePublishedBubbleAndMemory) {
  for (int workers = 1; workers <= 8; ++workers) {
    for (int count = 1; count <= 20; ++count) {
      const Timetable timetable = make_timetable(Schedule::kZeroBubble, workers, workers, count);
      for (int worker = 0; worker < workers; ++worker) {
        std::map<blockgraph::Timeline::Kind, int> done;
        int live = 0;
        for (const Action& action : timetable[worker]) {
          ASSERT_EQ(action.micro_batch, done[action.kind()]++);
          live += !action.backward ? 1 : action.weights || worker == 0 ? -1 : 0;
          ASSERT_LE(live, workers);
        }
        ASSERT_EQ(live, 0);
      }
      std::vector<StageTimes> times(workers, {1, 1, 1});
      times[0] = {1, 2};
      const double end = std::ranges::max(simulate(timetable, times), {}, &TimedAction::end).end;
      EXPECT_TRUE(count < workers || end == 3 * count + workers - 1)
          << workers << " workers, " << count << ": " << end;
    }
  }
}

TEST(Schedule, ADeadlockIsFound) {
  Timetable timetable = make_timetable(Schedule::k1F1B, 2, 2, 2);
  std::swap(timetable[1][0], timetable[1][1]);
  EXPECT_THROW(simulate(timetable, std::vector<StageTimes>(2)), blockgraph::Error);
}

}  // namespace schedule_test
