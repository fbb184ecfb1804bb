#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>

#include "support/training.h"

namespace zero_bubble_test {

using support::next_token_loss;
using support::same_bits;
using Gpt = models::Gpt2Impl;
using enum bg::Schedule;

/// Returns the loss and the gradients of a GPT in four stages.
std::vector<Tensor> gpt_step(bg::Schedule schedule, bool checkpointed) {
  const auto model = support::seeded<Gpt>(support::small_gpt(0.2));
  model->named_parameters()["h.2.mlp.c_fc.weight"].requires_grad_(false);
  const auto net = bg::wrap(model);
  support::split_evenly(net, 4);
  net["h"].config().activation_checkpointing(checkpointed);
  const Tensor x = support::tokens(6);
  const Tensor loss =
      net.pipeline(next_token_loss, {.micro_batches = 6, .schedule = schedule}).step(x, x);
  std::vector<Tensor> outcome = support::gradients_of(model->parameters());
  outcome.push_back(loss);
  return outcome;
}

int64_t products_in(const std::function<void()>& action) {
  static std::atomic<int64_t> count;
  count = 0;
  const auto handle = at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& op) -> std::unique_ptr<at::ObserverContext> {
        if (op.name() == std::string_view("aten::mm") ||
            op.name() == std::string_view("aten::addmm"))
          ++count;
        return nullptr;
      }));
  action();
  at::removeCallback(handle);
  return count;
}

TEST(ZeroBubble, GivesTheGradientsOf1F1BFromAsManyProducts) {
  for (const bool checkpointed : {false, true}) {
    EXPECT_TRUE(same_bits(gpt_step(k1F1B, checkpointed), gpt_step(kZeroBubble, checkpointed)));
    const int64_t usual = products_in([&] { gpt_step(k1F1B, checkpointed); });
    EXPECT_GT(usual, 250);
    EXPECT_EQ(products_in([&] { gpt_step(kZeroBubble, checkpointed); }), usual);
  }
}

TEST(ZeroBubble, WorksUnderAutocast) {
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto usual = gpt_step(k1F1B, false);
  const auto split = gpt_step(kZeroBubble, false);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  EXPECT_TRUE(same_bits(usual, split));
}

/// Its second stage has a convolution, a weight that it reads twice, and one that it computes.
struct Mixed : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor early = first(x);
    const bg::ScopeGuard late("late", bg::BlockConfig().stage_id(1));
    const Tensor features = norm(second(early)).relu_().mean({2, 3});
    return (twice(twice(features).tanh()).matmul(scaled * 2) + hooked(features)).square().mean();
  }
  nn::Conv2d first = register_module("first", nn::Conv2d(2, 3, 3));
  nn::Conv2d second = register_module("second", nn::Conv2d(3, 4, 3));
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(4));
  nn::Linear twice = register_module("twice", nn::Linear(4, 4));
  nn::Linear hooked = register_module("hooked", nn::Linear(4, 4));
  Tensor scaled = register_parameter("scaled", torch::randn({4, 4}));
};

TEST(ZeroBubble, ConvolutionsSharedWeightsAndHooksMatch1F1B) {
  const auto state_after = [](bg::Schedule schedule) {
    const auto model = support::seeded<Mixed>();
    model->hooked->weight.register_hook([](const Tensor& gradient) { return gradient.sign(); });
    bg::wrap(model)
        .pipeline(support::kForward, {.schedule = schedule, .workers = 2})
        .step(torch::randn({8, 2, 7, 7}));
    return support::state_of(*model);
  };
  EXPECT_TRUE(support::close(state_after(k1F1B), state_after(kZeroBubble)));
}

struct HalvesInPlace : torch::autograd::Function<HalvesInPlace> {
  static Tensor forward(torch::autograd::AutogradContext* /*context*/, const Tensor& x) {
    return x / 2;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 const torch::autograd::variable_list& given) {
    return {given[0].div_(2)};
  }
};

TEST(ZeroBubble, ABackwardThatOverwritesAWaitingGradientIsRefused) {
  const nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
  const auto net = bg::wrap(model);
  net["1"].config().stage_id(1);
  const auto loss = [](nn::SequentialImpl& m, const Tensor& x) {
    const Tensor early = m.at<nn::LinearImpl>(0).forward(x);
    const bg::ScopeGuard late("late", bg::BlockConfig().stage_id(1));
    const Tensor skipped = HalvesInPlace::apply(early);
    return (m.at<nn::LinearImpl>(1).forward(early) + skipped).square().mean();
  };
  const Tensor x = torch::randn({4, 4});
  EXPECT_TRUE(support::refuses([&] { net.pipeline(loss, {.schedule = kZeroBubble}).step(x); },
                               {"has written", "k1F1B"}));
  net.pipeline(loss).step(x);
  const std::vector<Tensor> gradients = support::gradients_of(model->parameters());
  model.ptr()->zero_grad();
  loss(*model.ptr(), x).backward();
  EXPECT_TRUE(support::close(gradients, support::gradients_of(model->parameters())));
}

TEST(ZeroBubble, TimelinesShowBothPartsAndLessIdling) {
  const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
  support::split_evenly(net, 4);
  const Tensor x = support::tokens(8);
  const auto traced = net.trace_with(next_token_loss, x.narrow(0, 0, 1), x.narrow(0, 1, 1));
  const auto pipeline = net.pipeline(
      next_token_loss, {.micro_batches = 8, .schedule = kZeroBubble, .timeline = true});
  pipeline.step(x, x);
  for (const bg::Timeline& timeline :
       {pipeline.timeline(), traced.timeline({.micro_batches = 8, .schedule = kZeroBubble})}) {
    EXPECT_EQ(std::ranges::count(timeline.events, bg::Timeline::Kind::kBackward,
                                 &bg::Timeline::Event::kind),
              4 * 8);
    EXPECT_EQ(std::ranges::count(timeline.events, bg::Timeline::Kind::kWeightBackward,
                                 &bg::Timeline::Event::kind),
              3 * 8);
  }
  const bg::StageReport usual = traced.stage_report();
  const bg::StageReport split = traced.stage_report({.schedule = kZeroBubble});
  EXPECT_LT(split.bubble, 0.8 * usual.bubble);
  EXPECT_EQ(split.stages[0].peak_bytes, usual.stages[0].peak_bytes);
  EXPECT_GT(split.stages[3].peak_bytes, usual.stages[3].peak_bytes);
  EXPECT_TRUE(
      support::refuses([&] { traced.stage_report({.schedule = kZeroBubble, .workers = 2}); },
                       {"one worker for each stage"}));
}

}  // namespace zero_bubble_test
