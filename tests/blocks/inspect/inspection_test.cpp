#include <torch/csrc/autograd/profiler.h>

#include <fstream>

#include "support/training.h"

namespace inspection_test {

using support::next_token_loss;
using testing::HasSubstr;
using Gpt = models::Gpt2Impl;

struct Root : nn::Module {
  Tensor forward(const Tensor& x) { return x.sqrt(); }
};

Tensor sum_of(nn::SequentialImpl& model, const Tensor& x) { return model.forward(x).sum(); }

std::string text_of(const std::filesystem::path& file) {
  return c10::str(std::ifstream(file).rdbuf());
}

TEST(NonFinite, IsFoundWhereItIsMadeInForwardOrBackward) {
  const auto net = bg::wrap(nn::Sequential(nn::Tanh(), Root(), nn::Tanh()));
  const auto find = [&](float value) {
    const auto found =
        bg::find_non_finite(net, sum_of, torch::tensor({1.0F, value}).requires_grad_());
    return found ? c10::str(*found) : "nothing";
  };
  EXPECT_EQ(find(2), "nothing");
  EXPECT_THAT(find(-1), testing::MatchesRegex(
                            R"(aten::sqrt in 1 \(inspection_test.cpp:[0-9]+\) makes a NaN.)"));
  EXPECT_THAT(find(0),
              testing::MatchesRegex("The backward of aten::sqrt in 1 .* makes an infinity."));
  EXPECT_THAT(find(NAN), testing::MatchesRegex("aten::tanh in 0 .*is given a NaN.*"));
  net["1"].register_forward_pre_hook(
      [](const bg::HookCall&, const Tensor& x) { return (-x).log(); });
  EXPECT_EQ(find(2), "aten::log in 1.forward_pre_hook makes a NaN.");
}

TEST(NonFinite, AMaskCountsOnlyOnceItGivesANan) {
  const auto net = bg::wrap(nn::Softmax(0));
  const auto masked = [](nn::SoftmaxImpl& softmax, const Tensor& x) {
    return softmax.forward(x.masked_fill(x < 0, -INFINITY) * 2);
  };
  EXPECT_FALSE(bg::find_non_finite(net, masked, torch::tensor({1.0F, -1.0F})));
  EXPECT_EQ(bg::find_non_finite(net, masked, -torch::ones(2)).value_or(bg::NonFinite()).op,
            "aten::softmax");
}

TEST(StepStatistics, AreThoseOfEachOutputAndItsGradient) {
  torch::manual_seed(0);
  nn::Linear first(3, 50);
  nn::Linear last(50, 2);
  nn::Sequential model;
  model->push_back("a<b>", first);
  model->extend(*nn::Sequential(nn::ReLU(true), last));
  const Tensor x = torch::randn({4, 3});
  const Tensor y = first(x);
  const Tensor gradient = torch::autograd::grad({last(y.relu()).sum()}, {y})[0];

  const bg::StepStatistics statistics = bg::step_statistics(bg::wrap(model), sum_of, x);
  ASSERT_EQ(statistics.calls.size(), 4);
  const auto expect = [](const bg::TensorStatistics& ours, const Tensor& tensor) {
    EXPECT_NEAR(ours.mean, tensor.mean().item<double>(), 1e-6);
    EXPECT_NEAR(ours.deviation, tensor.std(false).item<double>(), 1e-6);
    EXPECT_NEAR(ours.zeros, (tensor == 0).to(torch::kDouble).mean().item<double>(), 1e-9);
    EXPECT_NEAR(ours.norm, tensor.norm().item<double>(), 1e-5);
  };
  expect(statistics.calls[1].activation, y);
  expect(statistics.calls[1].gradient.value_or(bg::TensorStatistics()), gradient);
  expect(statistics.calls[2].activation, y.relu());
  EXPECT_TRUE(first->weight.grad().defined());
  EXPECT_THAT(c10::str(statistics), HasSubstr("|   a<b>\n"));
  const support::Scratch folder;
  bg::draw(statistics, folder / "step.svg");
  EXPECT_THAT(text_of(folder / "step.svg"), HasSubstr("a&lt;b&gt;"));
}

TEST(StepProfile, HasForwardBackwardAndRecomputationByBlock) {
  const auto eager = support::seeded<Gpt>(support::small_gpt());
  const auto model = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(model);
  net["h.1"].config().activation_checkpointing(true);
  const Tensor x = support::tokens(2);
  const bg::Profile profile = bg::profile_step(net, next_token_loss, x, x);
  next_token_loss(*eager, x, x).backward();
  EXPECT_TRUE(support::same_bits(support::gradients_of(model->parameters()),
                                 support::gradients_of(eager->parameters())));
  EXPECT_GT(profile.times("h.0.attn").forward, 0);
  EXPECT_GT(profile.times("h.0.attn").backward, 0);
  EXPECT_EQ(profile.times("h.0").recomputation, 0);
  EXPECT_GT(profile.times("h.1.mlp").recomputation, 0);
  EXPECT_THAT(c10::str(profile), HasSubstr("Recomputed"));

  const support::Scratch folder;
  profile.save(folder / "step.json");
  EXPECT_THAT(text_of(folder / "step.json"), HasSubstr("backward of h.1.mlp"));
  EXPECT_DOUBLE_EQ(bg::Profile::load(profile.graph(), folder / "step.json").times("h.1").backward,
                   profile.times("h.1").backward);
  bg::draw(profile.graph(), folder / "step.html", {.profile = profile});
  EXPECT_THAT(text_of(folder / "step.html"), HasSubstr("\"step\":["));
  EXPECT_TRUE(
      support::refuses([&] { bg::Program(profile.graph())({x, x}); }, {"cannot run itself"}));
}

TEST(StepProfile, LibtorchsProfilerShowsARangeForEachBlock) {
  namespace profiler = torch::autograd::profiler;
  const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  profiler::prepareProfiler(config, {profiler::ActivityType::CPU});
  profiler::enableProfiler(config, {profiler::ActivityType::CPU});
  net(support::tokens(2));
  const auto result = profiler::disableProfiler();
  std::multiset<std::string> names;
  for (const auto& event : result->events()) names.insert(event.name());
  EXPECT_EQ(names.count("h.3.attn"), 1);
  EXPECT_EQ(names.count("h.3.attn.c_proj"), 1);
}

}  // namespace inspection_test
