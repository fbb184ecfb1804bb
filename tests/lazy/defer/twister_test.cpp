#include "blockgraph/lazy/defer/twister.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <utility>

namespace blockgraph::detail {
namespace {

at::mt19937 stepped(at::mt19937 engine, uint64_t count) {
  for (; count > 0; --count) engine();
  return engine;
}

at::mt19937 discarded(at::mt19937 engine, uint64_t count) {
  discard(engine, count);
  return engine;
}

bool same_state(const at::mt19937& a, const at::mt19937& b) {
  const auto x = a.data(), y = b.data();
  return x.seed_ == y.seed_ && x.seeded_ == y.seeded_ && x.left_ == y.left_ && x.next_ == y.next_ &&
         x.state_ == y.state_;
}

/// The parameter is the number of draws made since seeding.
class TwisterFrom : public testing::TestWithParam<uint64_t> {
 protected:
  void expect_equal_to_stepping(uint64_t first, uint64_t last, uint64_t stride) const {
    const at::mt19937 start = stepped(at::mt19937(7 + GetParam()), GetParam());
    at::mt19937 reference = stepped(start, first);
    for (uint64_t count = first; count <= last; count += stride) {
      ASSERT_TRUE(same_state(discarded(start, count), reference)) << count << " draws";
      reference = stepped(reference, stride);
    }
  }
};

TEST_P(TwisterFrom, SmallCountsEqualStepping) { expect_equal_to_stepping(0, 2000, 1); }

TEST_P(TwisterFrom, CountsAroundTheThresholdEqualStepping) {
  expect_equal_to_stepping(kJumpThreshold - 1, kJumpThreshold + 1, 1);
}

TEST_P(TwisterFrom, JumpsToTheEdgeOfABlockEqualStepping) {
  const uint64_t edge = (kJumpThreshold / 624 + 9) * 624 - GetParam();
  expect_equal_to_stepping(edge - 1, edge + 1, 1);
}

INSTANTIATE_TEST_SUITE_P(Positions, TwisterFrom, testing::Values(0, 1, 300, 623, 624, 625));

TEST(Twister, ALongJumpEqualsManyShortSteps) {
  const at::mt19937 start(1);
  at::mt19937 reference = start;
  for (int i = 0; i < 20; ++i) discard(reference, kJumpThreshold - 1);
  EXPECT_TRUE(same_state(discarded(start, 20 * (kJumpThreshold - 1)), reference));
}

TEST(Twister, HugeCountsAddUp) {
  constexpr uint64_t kMost = std::numeric_limits<uint64_t>::max();
  const std::pair<uint64_t, uint64_t> cases[] = {{70'000'000'000, 1000},
                                                 {31'415'926'535, 38'584'073'465},
                                                 {kMost / 3, kMost / 2},
                                                 {kMost - 700, 700}};
  const at::mt19937 start = stepped(at::mt19937(2), 17);
  for (const auto& [a, b] : cases) {
    const at::mt19937 whole = discarded(start, a + b);
    EXPECT_TRUE(same_state(discarded(discarded(start, a), b), whole)) << a << " + " << b;
    EXPECT_NE(whole.data().state_, start.data().state_);
  }
}

TEST(Twister, AGeneratorSavesTheSameStateAsAfterDrawing) {
  constexpr int64_t kDraws = kJumpThreshold + 12'345;
  at::Generator drawn = at::detail::createCPUGenerator(3);
  at::empty({kDraws}, at::kFloat).uniform_(0, 1, drawn);

  at::Generator skipped = at::detail::createCPUGenerator(3);
  auto* impl = skipped.get<at::CPUGeneratorImpl>();
  impl->set_engine(discarded(impl->engine(), kDraws));

  EXPECT_TRUE(skipped.get_state().equal(drawn.get_state()));
}

}  // namespace
}  // namespace blockgraph::detail
