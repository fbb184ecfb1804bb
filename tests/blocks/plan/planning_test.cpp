#include <regex>

#include "models/llama.h"
#include "support/memory.h"
#include "support/training.h"

namespace planning_test {

using support::refuses;

struct Gpt {
  std::shared_ptr<models::Gpt2Impl> model =
      std::make_shared<models::Gpt2Impl>(support::small_gpt(0.1, 6));
  bg::Net<models::Gpt2Impl> net = bg::wrap(model);
  // Each layer's input then has over 64 KiB, up to which a live call would copy it.
  Tensor x = support::tokens(17, 32);
  bg::Traced<Tensor> traced = net.trace_with(support::next_token_loss, x, x);

  int64_t predicted() const { return traced.summary().peak_training_bytes; }
  int64_t measured() const {
    model->zero_grad();
    int64_t bytes = 2 * x.nbytes();
    for (const Tensor& parameter : model->parameters()) bytes += parameter.nbytes();
    return bytes + support::TensorMemory::get().peak_of([&] { traced(x, x).backward(); });
  }
};

TEST(Memory, ThePredictionFollowsTheFlags) {
  const Gpt gpt;
  const int64_t plain = gpt.predicted();
  for (const char* path : {"h.0.mlp", "h.1", "h", "h.3.attn", ""}) {
    gpt.net[path].config().activation_checkpointing(true);
    EXPECT_NEAR(static_cast<double>(gpt.predicted()) / gpt.measured(), 1, 0.1) << path;
  }
  EXPECT_LT(gpt.predicted(), plain / 3);
  const torch::NoGradGuard no_grad;
  EXPECT_EQ(gpt.net.trace(gpt.x).summary().peak_training_bytes, 0);
}

TEST(Memory, AnLstmsHiddenWorkspaceCounts) {
  for (const auto& [inputs, width] : {std::pair(64, 64), std::pair(32, 128), std::pair(128, 48)}) {
    const nn::LSTM lstm(nn::LSTMOptions(inputs, width).num_layers(4));
    const Tensor x = torch::randn({32, 16, inputs});
    const auto traced = bg::wrap(lstm).trace_with(
        [](nn::LSTMImpl& m, const Tensor& t) { return std::get<0>(m.forward(t)).sum(); }, x);
    const int64_t measured = x.nbytes() + 4 * traced.summary().parameters +
                             support::TensorMemory::get().peak_of([&] { traced(x).backward(); });
    EXPECT_NEAR(static_cast<double>(traced.summary().peak_training_bytes) / measured, 1, 0.15)
        << width;
  }
}

int64_t smallest_budget(const bg::TracedGraph& traced) {
  const std::string message = refuses([&] { traced.checkpoint_to_fit(1); }, {}).message();
  std::smatch match;
  EXPECT_TRUE(std::regex_search(message, match, std::regex("smallest feasible budget is (\\d+)")))
      << message;
  return std::stoll(match[1]);
}

TEST(Budget, ATighterOneRecomputesMoreDownToTheSmallest) {
  const Gpt gpt;
  const int64_t plain = gpt.predicted();
  gpt.net["h.2"].config().activation_checkpointing(true);
  const int64_t smallest = smallest_budget(gpt.traced);
  EXPECT_EQ(gpt.net["h.2"].config().activation_checkpointing(), true);
  EXPECT_TRUE(gpt.traced.checkpoint_to_fit(plain).blocks.empty());
  double recomputed = 0;
  for (int step = 1; step <= 5; ++step) {
    const int64_t budget = plain - (plain - smallest) * step / 5;
    const bg::CheckpointReport report = gpt.traced.checkpoint_to_fit(budget);
    EXPECT_LE(report.peak_training_bytes, budget);
    EXPECT_EQ(report.peak_training_bytes, gpt.predicted());
    EXPECT_LE(gpt.measured(), budget * 1.1);
    EXPECT_GT(report.recomputed, std::exchange(recomputed, report.recomputed));
  }
  gpt.net["h.1"].config().activation_checkpointing(false);
  EXPECT_GT(smallest_budget(gpt.traced), smallest);
}

struct Widening : nn::Module {
  explicit Widening(int64_t width, int rounds) : rounds(rounds) {
    up = register_module("up", nn::Linear(8, width));
    down = register_module("down", nn::Linear(width, 8));
  }
  Tensor forward(const Tensor& x) {
    Tensor wide = torch::linear(x, up->weight);
    for (int i = 0; i < rounds; ++i) wide = (wide + 1).neg();
    return torch::linear(wide.sin(), down->weight);
  }
  int rounds;
  nn::Linear up{nullptr}, down{nullptr};
};

TEST(Budget, NoOtherChoiceThatFitsRecomputesLess) {
  const std::vector<std::pair<int64_t, int>> layers{{64, 9}, {40, 0}, {96, 3},
                                                    {24, 1}, {56, 0}, {80, 6}};
  nn::Sequential model;
  for (const auto& [width, rounds] : layers)
    model->push_back(std::make_shared<Widening>(width, rounds));
  const auto net = bg::wrap(model);
  const auto traced = net.trace(bg::lazy_tensor({4096, 8}));
  std::vector<std::pair<int64_t, double>> all;
  const auto cost_of = [&](unsigned chosen) {
    double cost = 0;  // Multiply-adds and 4 for each byte, per sample.
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto [width, rounds] = layers[i];
      if ((chosen >> i & 1) != 0)
        cost += 8 * width + 16 * (8 + width) + 32 * width * (2 * rounds + 1);
    }
    return cost;
  };
  for (unsigned chosen = 0; chosen < 1U << layers.size(); ++chosen) {
    for (size_t i = 0; i < layers.size(); ++i)
      net.children()[i].config().activation_checkpointing(
          (chosen >> i & 1) != 0 ? std::optional(true) : std::nullopt);
    all.emplace_back(traced.summary().peak_training_bytes, cost_of(chosen));
  }
  for (const auto& [budget, unused] : all) {
    double least = std::numeric_limits<double>::infinity();
    for (const auto& [peak, cost] : all) least = peak <= budget ? std::min(least, cost) : least;
    unsigned chosen = 0;
    for (const std::string& path : traced.checkpoint_to_fit(budget).blocks)
      chosen |= 1U << std::stoi(path);
    EXPECT_EQ(cost_of(chosen), least) << budget;
  }
  EXPECT_EQ(smallest_budget(traced), std::ranges::min(all).first);
}

TEST(Stages, TheDeferred70BModelBalancesOver8And64) {
  const auto net = bg::wrap(bg::defer([] { return models::Llama(models::llama_70b()); }));
  const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  for (const auto& [stages, most] : {std::pair(8, 1.04), std::pair(64, 1.15)}) {
    const bg::StageReport report = traced.balance_stages(stages, {.micro_batches = 4 * stages});
    ASSERT_EQ(report.stages.size(), stages);
    int64_t weights = 0;
    for (const bg::StageLoad& stage : report.stages) {
      EXPECT_LT(stage.load * stages, most) << stage.first_block;
      EXPECT_GT(stage.peak_bytes, 2 * stage.weight_bytes - 4096 * 8192 * 4);
      EXPECT_EQ(stage.sent_bytes > 0, &stage != &report.stages.back());
      weights += stage.weight_bytes;
    }
    EXPECT_NEAR(weights / (4.0 * traced.summary(0).parameters), 1, 1e-3);
    const double ideal = (stages - 1.0) / (5 * stages - 1);
    EXPECT_GE(report.bubble, ideal - 0.01);
    EXPECT_LT(report.bubble, ideal + 0.1);
    EXPECT_EQ(traced.summary(0).rows[0].stages.size(), stages);
  }
}

TEST(Stages, EqualLayersGetTheTextbookBubble) {
  nn::Sequential model;
  for (int layer = 0; layer < 8; ++layer) model->push_back(nn::Linear(16, 16));
  const auto net = bg::wrap(model);
  const auto traced = net.trace(bg::lazy_tensor({4, 16}));
  const bg::StageReport report = traced.balance_stages(4, {.micro_batches = 8});
  EXPECT_NEAR(report.bubble, 3.0 / 11, 1e-9);
  EXPECT_EQ(report.stages[3].first_block, "6");
  EXPECT_EQ(report.stages[0].sent_bytes, 4 * 16 * 4);
  EXPECT_EQ(report.stages[0].weight_bytes, 2 * 17 * 16 * 4);
  EXPECT_THAT(testing::PrintToString(report), testing::HasSubstr("Bubble: 27.3% with 8"));
  EXPECT_TRUE(refuses([&] { traced.balance_stages(9); }, {"at most 8 stages"}));
  EXPECT_EQ(net["6"].config().stage_id(), 3);
}

TEST(Stages, AProfileChangesNothingAndItsStagesTrain) {
  const Gpt gpt;
  const auto before = support::state_of(*gpt.model);
  const bg::Profile profile = gpt.traced.profile(gpt.x, gpt.x);
  EXPECT_TRUE(support::same_bits(before, support::state_of(*gpt.model)));
  for (const bg::Node& node : profile.graph().nodes()) EXPECT_GT(profile.seconds(node.id()), 0);
  EXPECT_TRUE(
      refuses([&] { gpt.net.trace(gpt.x).stage_report({.profile = profile}); }, {"another graph"}));

  EXPECT_EQ(gpt.traced.balance_stages(3, {.profile = profile}).stages.size(), 3);
  gpt.model->eval();
  EXPECT_TRUE(support::close({gpt.net.pipeline(support::next_token_loss).step(gpt.x, gpt.x)},
                             {support::next_token_loss(*gpt.model, gpt.x, gpt.x)}));
}

TEST(Planning, ReportsAndTimelinesTakeAPipelinesOwnOptions) {
  const Gpt gpt;
  support::split_evenly(gpt.net, 4);
  const auto options = bg::StageOptions::of({.schedule = bg::Schedule::kGPipe, .workers = 2});
  EXPECT_EQ(gpt.traced.stage_report(options).micro_batches, 4);
  EXPECT_EQ(gpt.traced.timeline(options).workers, 2);
  EXPECT_EQ(options.schedule, bg::Schedule::kGPipe);
}

}  // namespace planning_test
