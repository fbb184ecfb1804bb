#include "support/pictures.h"

namespace timeline_test {

using support::layers;
using support::refuses;
using testing::HasSubstr;
using Event = bg::Timeline::Event;
using enum bg::Timeline::Kind;

Tensor loss(nn::SequentialImpl& model, const Tensor& x) { return model.forward(x).mean(); }

bg::Net<nn::SequentialImpl> staged(int stages) {
  std::vector<std::string> names;
  while (std::ssize(names) < stages) names.push_back(std::to_string(names.size()));
  auto net = layers(names);
  for (int stage = 0; stage < stages; ++stage) net[names[stage]].config().stage_id(stage);
  return net;
}

auto count(const bg::Timeline& timeline, bg::Timeline::Kind kind) {
  return std::ranges::count(timeline.events, kind, &Event::kind);
}

/// A worker does one thing at a time, but for recomputing within a backward.
void expect_in_turn(const bg::Timeline& timeline) {
  std::vector<Event> last(timeline.workers);
  EXPECT_TRUE(std::ranges::is_sorted(timeline.events, {}, &Event::start));
  for (const Event& event : timeline.events) {
    Event& before = last[event.stage % timeline.workers];
    if (event.kind == kRecompute) {
      EXPECT_TRUE(before.kind == kBackward && before.micro_batch == event.micro_batch &&
                  event.end <= before.end);
    } else {
      EXPECT_LE(before.end, event.start);
      before = event;
    }
  }
}

// Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters Using
// Megatron-LM" (2021), give idle over busy time as (p - 1) / (v m).
TEST(Timeline, APlansBubbleIsThePublishedOne) {
  const auto traced = staged(4).trace(torch::ones({1, 2}));
  const bg::Profile even(traced.graph(), std::vector(12, 1.0));
  for (const auto& [schedule, idle] : {std::pair(bg::Schedule::kGPipe, 3.0 / 8),
                                       {bg::Schedule::k1F1B, 3.0 / 8},
                                       {bg::Schedule::kInterleaved1F1B, 1.0 / 16}}) {
    const bg::StageOptions options{.micro_batches = 8, .schedule = schedule, .profile = even};
    const bg::Timeline timeline = traced.timeline(options);
    EXPECT_NEAR(timeline.bubble(), idle / (1 + idle), 1e-9);
    EXPECT_NEAR(traced.stage_report(options).bubble, timeline.bubble(), 1e-9);
    EXPECT_EQ(count(timeline, kTransfer), 2 * 3 * 8);
    expect_in_turn(timeline);
  }
  EXPECT_DOUBLE_EQ(traced.timeline({.profile = even}).duration(), 9 * (4 + 3));
  EXPECT_DOUBLE_EQ(traced.timeline().duration(), 1);
  EXPECT_GT(traced.stage_report({.schedule = bg::Schedule::kGPipe}).stages[3].peak_bytes,
            traced.stage_report().stages[3].peak_bytes);
  EXPECT_TRUE(refuses([&] { traced.timeline({.workers = 3}); }, {"workers is 3", "1F1B"}));
}

TEST(Timeline, AMeasuredStepHasTheEventsOfItsPlan) {
  const auto net = staged(2);
  net["0"].config().activation_checkpointing(true);
  const auto pipeline = net.pipeline(loss, {.micro_batches = 3, .timeline = true});
  EXPECT_TRUE(refuses([&] { pipeline.timeline(); }, {"no call has been timed"}));
  pipeline.step(torch::ones({6, 2}));
  const auto outline = [](const bg::Timeline& timeline) {
    std::map<int, std::vector<std::tuple<bg::Timeline::Kind, int, int>>> rows;
    for (const Event& e : timeline.events)
      rows[e.stage].emplace_back(e.kind, e.micro_batch, e.from);
    return rows;
  };
  const bg::Timeline measured = pipeline.timeline();
  EXPECT_EQ(outline(measured),
            outline(net.trace_with(loss, torch::ones({2, 2})).timeline({.micro_batches = 3})));
  EXPECT_EQ(count(measured, kRecompute), 3);
  EXPECT_TRUE(measured.bubble() > 0 && measured.bubble() < 1);
  expect_in_turn(measured);

  pipeline.forward(torch::ones({6, 2}));
  EXPECT_EQ(count(pipeline.timeline(), kForward), 6);
  EXPECT_EQ(count(pipeline.timeline(), kBackward), 0);
}

TEST(Timeline, IsWrittenAsSvgAndAsAChromeTrace) {
  const support::Scratch scratch;
  bg::Timeline timeline{{{kForward, 0, 0, 0, 1},
                         {kTransfer, 1, 0, 1, 1.5, 0},
                         {kForward, 1, 0, 1.5, 2},
                         {kBackward, 1, 0, 2, 4},
                         {kRecompute, 1, 0, 2, 3}},
                        2,
                        true,
                        true};
  bg::draw(timeline, scratch / "new/a.svg");
  EXPECT_THAT(support::read_file(scratch / "new/a.svg"),
              AllOf(HasSubstr("Measured, 4 s: bubble 56.2%"), HasSubstr(">stage 1<"),
                    HasSubstr("recompute 0: 1 s"), HasSubstr("transfer 0 from stage 0: 500 ms")));
  bg::draw(timeline, scratch / "a.json");
  const nlohmann::json backward = support::read_json(scratch / "a.json")["traceEvents"][6];
  EXPECT_EQ(std::tuple(backward["name"], backward["tid"], backward["ts"], backward["dur"]),
            std::tuple("backward 0", 2, 2e6, 2e6));

  EXPECT_TRUE(refuses([&] { bg::draw(timeline, scratch / "a.gif"); }, {".svg, .png or .json"}));
  EXPECT_TRUE(refuses([&] { bg::draw(bg::Timeline(), scratch / "b.svg"); }, {"no events"}));
  timeline.events[0].end = NAN;
  EXPECT_TRUE(refuses([&] { bg::draw(timeline, scratch / "b.svg"); }, {"forward 0 on stage 0"}));
}

}  // namespace timeline_test
