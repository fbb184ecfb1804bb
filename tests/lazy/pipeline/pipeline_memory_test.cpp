// Pipelines and memory that is shared: views, written arguments, buffers and gradients.

#include <ATen/autocast_mode.h>

#include "support/training.h"

namespace pipeline_memory_test {

using support::gradients_of;
using support::refuses;
using support::same_bits;

struct Two : nn::Module {
  Tensor forward(const Tensor& x) { return b(a(x)); }
  nn::Linear a = register_module("a", nn::Linear(16, 16));
  nn::Linear b = register_module("b", nn::Linear(16, 16));
  Tensor total = register_buffer("total", torch::zeros(16));
};

class TwoStages : public testing::Test {
 protected:
  TwoStages() { net["b"].config().stage_id(1); }

  /// Of a step in two micro-batches, against eager accumulation.
  testing::AssertionResult has_eagers_gradients(const std::function<Tensor(Two&, Tensor)>& loss) {
    support::accumulate(2, [&](const Tensor& part) { return loss(*eager, part); }, x);
    net.pipeline(loss, {.micro_batches = 2}).step(x);
    return same_bits(gradients_of(eager->parameters()), gradients_of(model->parameters()));
  }

  std::shared_ptr<Two> eager = support::seeded<Two>();
  std::shared_ptr<Two> model = support::seeded<Two>();
  bg::Net<Two> net = bg::wrap(model);
  Tensor x = torch::randn({8, 9, 16});
};

TEST_F(TwoStages, FillOneResultBetweenThem) {
  EXPECT_TRUE(has_eagers_gradients([](Two& m, const Tensor& input) {
    const Tensor both = torch::zeros({input.size(0), 9, 32});
    both.narrow(2, 0, 16).copy_(m.a(input));
    both.narrow(2, 16, 16).copy_(m.b(input));
    return both.square().mean();
  }));
}

TEST_F(TwoStages, PassAGradientOnWithItsStrides) {
  EXPECT_TRUE(has_eagers_gradients([](Two& m, const Tensor& input) {
    const Tensor early = m.a(input);
    const bg::ScopeGuard late("late", bg::BlockConfig().stage_id(1));
    return early.transpose(1, 2).contiguous().square().mean();
  }));
}

TEST_F(TwoStages, CastAnActivationForEachUseUnderAutocast) {
  EXPECT_TRUE(has_eagers_gradients([](Two& m, const Tensor& input) {
    const Tensor early = m.a(input);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const bg::ScopeGuard late("late", bg::BlockConfig().stage_id(1));
    const Tensor first = early.matmul(m.b->weight.t());
    const Tensor product = first * early.matmul(m.b->weight.flip(0));
    at::autocast::set_autocast_enabled(at::kCPU, false);
    return product.to(at::kFloat).square().mean();
  }));
}

TEST_F(TwoStages, CastALeafThatIsPassedWholeOnceUnderAutocast) {
  const auto loss = [](Two& m, const Tensor& input, const Tensor& prompt) {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const Tensor first = input.matmul(prompt);
    const Tensor product = first * input.flip(1).matmul(prompt);
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    return m.forward(product.to(at::kFloat)).square().mean();
  };
  const Tensor prompt = torch::randn({16, 16}, torch::requires_grad());
  const Tensor twin = prompt.detach().requires_grad_();
  support::accumulate(2, [&](const Tensor& part) { return loss(*eager, part, twin); }, x);
  net.pipeline(loss, {.micro_batches = 2, .split_dims = {0, std::nullopt}}).step(x, prompt);
  EXPECT_TRUE(same_bits(prompt.grad(), twin.grad()));
}

TEST_F(TwoStages, ReturnAViewOfABufferAsEachMicroBatchLeftIt) {
  const auto running = [](Two& m, const Tensor& input) {
    return m.total.add_(m.forward(input).mean(0).mean(0)).expand_as(input);
  };
  const torch::NoGradGuard no_grad;
  const Tensor first = running(*eager, x.narrow(0, 0, 4)).clone();
  EXPECT_TRUE(same_bits(net.pipeline(running, {.micro_batches = 2}).forward(x),
                        torch::cat({first, running(*eager, x.narrow(0, 4, 4))})));
}

TEST_F(TwoStages, RefuseAWriteToAnArgumentThatOverlapsOrHasAHistory) {
  const auto pipeline = net.pipeline([](Two& m, const Tensor& input, const Tensor& target) {
    return (m.forward(input.mul_(2)) - target).square().mean();
  });
  const Tensor data = torch::ones({4, 17});
  EXPECT_TRUE(refuses([&] { pipeline.step(data.narrow(1, 0, 16), data.narrow(1, 1, 16)); },
                      {"aten::mul_", "argument 0", "shares memory with argument 1"}));
  EXPECT_TRUE(same_bits(data, torch::ones({4, 17})));
  EXPECT_TRUE(refuses([&] { pipeline.step(eager->a(x), x); }, {"argument 0", "has a history"}));
  const Tensor apart = torch::ones({4, 16});
  pipeline.step(apart, data.narrow(1, 1, 16));
  EXPECT_TRUE(same_bits(apart, torch::full({4, 16}, 2.0)));
}

TEST_F(TwoStages, RefuseAFunctionThatZeroesGradients) {
  model->forward(x).sum().backward();
  const auto before = support::state_of(*model);
  for (const bool drop : {true, false}) {
    const auto pipeline = net.pipeline([drop](Two& m, const Tensor& input) {
      m.zero_grad(drop);
      return m.forward(input).mean();
    });
    EXPECT_TRUE(refuses([&] { pipeline.step(x); }, {"grad() of a.weight", "before the step"}));
  }
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
}

Tensor summed_loss(Two& m, const Tensor& input, const Tensor& target) {
  return torch::cross_entropy_loss(m.forward(input), target, {}, at::Reduction::Sum);
}

TEST_F(TwoStages, LeaveABucketOfGradientsAsItWasWhenTheyFail) {
  const Tensor bucket = torch::ones(256);
  model->b->weight.mutable_grad() = bucket.view({16, 16});
  const Tensor past_the_classes = torch::tensor({1, 2, 3, 99});
  EXPECT_THROW(net.pipeline(summed_loss).step(torch::randn({4, 16}), past_the_classes), bg::Error);
  EXPECT_TRUE(same_bits(bucket, torch::ones(256)));
  EXPECT_TRUE(model->b->weight.grad().is_alias_of(bucket));
}

TEST_F(TwoStages, GiveTheMeanOverSomeTargetsByTheManualsRecipe) {
  const auto loss = [](Two& m, const Tensor& input, const Tensor& target, const Tensor& scale) {
    return summed_loss(m, input, target) / input.size(0) * scale;
  };
  const Tensor input = torch::randn({5, 16});
  const Tensor target = torch::tensor({1, 2, -100, 3, 4});
  const Tensor expected = torch::cross_entropy_loss(eager->forward(input), target);
  expected.backward();
  const Tensor mean = net.pipeline(loss).step(input, target, 5 / target.ne(-100).sum(at::kFloat));
  EXPECT_TRUE(support::close({mean, model->a->weight.grad()}, {expected, eager->a->weight.grad()}));
}

TEST(Stages, AreNotBalancedBetweenTwoUsesOfAWrittenBuffer) {
  const Tensor steps = torch::zeros({});
  nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    model->push_back(nn::Linear(16, 16));
    if (layer % 2 == 0)
      model->push_back(nn::Functional([steps](const Tensor& x) { return x * steps.add_(1); }));
  }
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor({4, 16}));
  EXPECT_THAT(traced.balance_stages(2).stages[1].first_block, testing::AnyOf("1", "5"));
  EXPECT_TRUE(refuses([&] { traced.balance_stages(4); }, {"at most 3 stages", "buffer"}));
}

struct WritesToAView : nn::Module {
  Tensor forward(Tensor x) {
    x = a(x).view({-1, 2, 4});
    x += b(x.flatten(1)).view({-1, 2, 4});
    return c(x);
  }
  nn::Linear a = register_module("a", nn::Linear(16, 8));
  nn::Linear b = register_module("b", nn::Linear(8, 8));
  nn::Linear c = register_module("c", nn::Linear(4, 1));
};

TEST(Stages, AreNotBalancedBetweenTwoViewsOfWhichOneIsWrittenLater) {
  const torch::NoGradGuard no_grad;
  const auto model = std::make_shared<WritesToAView>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({8, 16});
  EXPECT_EQ(net.trace(x).balance_stages(2).stages[1].first_block, "c");
  EXPECT_TRUE(support::close({net.pipeline(support::kForward).forward(x)}, {model->forward(x)}));
}

}  // namespace pipeline_memory_test
