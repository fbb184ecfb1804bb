#include <sys/wait.h>

#include "support/logs.h"
#include "support/training.h"

namespace everyday_test {

using support::close;
using support::gradients_of;
using support::kForward;
using support::kPadding;
using support::logged_by;
using support::next_token_loss;
using support::refuses;
using support::summed_loss;
using testing::HasSubstr;
using Gpt = models::Gpt2Impl;

struct Twins {
  Twins() { support::split_evenly(net, 2); }
  testing::AssertionResult have_one_gradient() const {
    return close(gradients_of(eager->parameters()), gradients_of(model->parameters()));
  }

  std::shared_ptr<Gpt> eager = support::seeded<Gpt>(support::small_gpt());
  std::shared_ptr<Gpt> model = support::seeded<Gpt>(support::small_gpt());
  bg::Net<Gpt> net = bg::wrap(model);
};

TEST(SummedLoss, GivesTheWholeBatchsGradientHoweverItIsPadded) {
  for (const Tensor& targets :
       {torch::tensor({1L, 2L, 3L, kPadding}), torch::tensor({1L, 2L, kPadding, kPadding})}) {
    const Twins twins;
    const Tensor x = support::tokens(4, 1);
    const Tensor y = targets.unsqueeze(1);
    const auto pipeline = twins.net.pipeline(summed_loss, {.micro_batches = 2});
    // The second step adds to the gradients of the first, which must not be scaled again.
    for (int step = 0; step < 2; ++step) {
      const Tensor loss = next_token_loss(*twins.eager, x, y);
      loss.backward();
      EXPECT_EQ(logged_by([&] { EXPECT_TRUE(close({pipeline.step(x, y)}, {loss})); }), "");
      EXPECT_TRUE(twins.have_one_gradient());
    }
  }
}

TEST(SummedLoss, MetricsAreSummedInStepAndInForward) {
  const Twins twins;
  const Tensor x = support::tokens(7);
  const Tensor y =
      torch::where(support::padded(x) == kPadding, kPadding, twins.eager->forward(x).argmax(2));
  const bg::Loss expected = summed_loss(*twins.eager, x, y);
  const auto pipeline = twins.net.pipeline(summed_loss, {.micro_batches = 3});
  pipeline.step(x, y);
  EXPECT_EQ(pipeline.metrics().at("right").item<int64_t>(), 20);
  const bg::Loss loss = pipeline.forward(x, y);
  EXPECT_TRUE(close({loss.sum, loss.count, loss.metrics.at("right")},
                    {expected.sum, expected.count, expected.metrics.at("right")}));
}

TEST(SummedLoss, ABatchOfOnlyPaddingHasNoGradientAsInEager) {
  const Twins twins;
  const Tensor x = support::tokens(4);
  const Tensor y = torch::full_like(x, kPadding);
  next_token_loss(*twins.eager, x, y).backward();
  EXPECT_TRUE(twins.net.pipeline(summed_loss).step(x, y).isnan().item<bool>());
  EXPECT_TRUE(twins.have_one_gradient());
}

TEST(SummedLoss, HooksAndArgumentsGetTheScaledGradient) {
  const auto model = support::seeded<nn::LinearImpl>(3, 1);
  Tensor hooked;
  model->bias.register_hook([&](const Tensor& gradient) { hooked = gradient.clone(); });
  const auto loss = [](nn::LinearImpl& m, const Tensor& x, const Tensor& weights) {
    return bg::Loss{.sum = (m.forward(x).squeeze(1) * weights).sum(), .count = weights.sum()};
  };
  const Tensor x = torch::randn({4, 3}).requires_grad_();
  const Tensor weights = torch::tensor({1.F, 2.F, 0.F, 4.F});
  bg::wrap(model).pipeline(loss, {.micro_batches = 2}).step(x, weights);
  EXPECT_TRUE(
      close({hooked, x.grad()}, {torch::ones(1), weights.unsqueeze(1) / 7 * model->weight}));
}

TEST(SummedLoss, AMalformedOneIsRefused) {
  const auto net = support::wrap_lambda(std::identity());
  const auto step_with = [&](const std::function<bg::Loss(const Tensor&)>& make) {
    return [&net, make] {
      net.pipeline([&](support::Lambda&, const Tensor& x) { return make(x); }, {.micro_batches = 2})
          .step(torch::ones(3).requires_grad_());
    };
  };
  EXPECT_TRUE(refuses(step_with([](const Tensor& x) { return bg::Loss{x, x.detach().sum()}; }),
                      {"the sum", "float32[2]"}));
  EXPECT_TRUE(refuses(step_with([](const Tensor& x) { return bg::Loss{x.sum(), {}}; }),
                      {"the count", "undefined"}));
  EXPECT_TRUE(
      refuses(step_with([](const Tensor& x) { return bg::Loss{x.sum(), x.sum()}; }), {"Detach"}));
  EXPECT_TRUE(refuses(
      step_with([](const Tensor& x) { return bg::Loss{x.sum(), x.detach().sum(), {{"each", x}}}; }),
      {"a metric", "Sum it"}));
}

TEST(Samples, AMeanOverSomeTargetsIsRefusedWithNothingChanged) {
  const Twins twins;
  const Tensor x = support::tokens(4);
  const auto pipeline = twins.net.pipeline(next_token_loss, {.micro_batches = 2});
  pipeline.step(x, x);
  const std::vector<Tensor> before = support::state_of(*twins.net.origin().module);
  EXPECT_TRUE(refuses([&] { pipeline.step(x, support::padded(x)); }, {"bg::Loss", "training.h:"}));
  EXPECT_TRUE(support::same_bits(before, support::state_of(*twins.net.origin().module)));
}

template <class Layer, class Function>
void expect_time_to_be_kept_whole(const Layer& layer, Function loss, const std::string& op) {
  const auto net = bg::wrap(layer);
  for (const int64_t length : {6, 2}) {
    const Tensor x = torch::randn({length, 4, 8});
    EXPECT_TRUE(
        refuses([&] { net.pipeline(loss, {.micro_batches = 2}).step(x); }, {op, "split_dims"}));
    const auto remedied = net.pipeline(loss, {.micro_batches = 2, .split_dims = {1}});
    EXPECT_EQ(logged_by([&] { EXPECT_TRUE(close({remedied.step(x)}, {loss(*layer.ptr(), x)})); }),
              "");
  }
}

TEST(Samples, ADefaultSplitAlongTimeIsRefused) {
  const auto recurrent = [](auto& m, const Tensor& x) {
    return std::get<0>(m.forward(x)).square().mean();
  };
  expect_time_to_be_kept_whole(nn::LSTM(8, 8), recurrent, "lstm");
  expect_time_to_be_kept_whole(nn::GRU(8, 8), recurrent, "gru");
  expect_time_to_be_kept_whole(
      nn::TransformerEncoderLayer(
          nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(8).dropout(0)),
      [](auto& m, const Tensor& x) { return m.forward(x).sin().mean(); }, "self_attn");
  const nn::LSTM batch_first(nn::LSTMOptions(8, 8).batch_first(true));
  EXPECT_EQ(logged_by([&] {
              bg::wrap(batch_first)
                  .pipeline(recurrent, {.micro_batches = 2})
                  .step(torch::randn({4, 6, 8}));
            }),
            "");
}

std::string warnings_of(const std::function<Tensor(Tensor)>& body) {
  const auto pipeline = support::wrap_lambda(body).pipeline(kForward, {.micro_batches = 2});
  return logged_by([&] {
    for (const int64_t samples : {4, 6}) pipeline.step(torch::ones({samples, 5}).requires_grad_());
  });
}

TEST(Samples, OpsThatMixThemAreWarnedOfOnce) {
  const std::string text = warnings_of([](const Tensor& x) { return x.cumsum(0).mean(); });
  EXPECT_THAT(text, testing::AllOf(HasSubstr("cumsum"), HasSubstr("mixes samples"),
                                   HasSubstr("everyday_test.cpp:")));
  EXPECT_EQ(std::ranges::count(text, '\n'), 1);
  EXPECT_THAT(warnings_of([](const Tensor& x) { return x.t().softmax(1).mean(); }),
              HasSubstr("softmax"));
  EXPECT_THAT(warnings_of([](const Tensor& x) { return (x - x.mean(0)).square().mean(); }),
              HasSubstr("aten::sub"));
  EXPECT_THAT(warnings_of([](const Tensor& x) { return x.matmul(x.t()).mean(); }),
              HasSubstr("matmul"));

  EXPECT_EQ(warnings_of([](const Tensor& x) {
              return x.cumsum(1).softmax(-1).sum(1).mean() + x.square().mean();
            }),
            "");
  EXPECT_EQ(warnings_of([](const Tensor& x) {
              return torch::batch_norm(x, {}, {}, {}, {}, true, 0.1, 1e-5, false).mean();
            }),
            "");
}

TEST(Samples, AShortBatchUsesFewerMicroBatches) {
  const Twins twins;
  const auto pipeline = twins.net.pipeline(next_token_loss, {.micro_batches = 4, .timeline = true});
  for (const int64_t samples : {8, 3, 1}) {
    const Tensor x = support::tokens(samples);
    next_token_loss(*twins.eager, x, x).backward();
    pipeline.step(x, x);
    EXPECT_TRUE(twins.have_one_gradient());
    EXPECT_EQ(std::ranges::count(pipeline.timeline().events, bg::Timeline::Kind::kForward,
                                 &bg::Timeline::Event::kind),
              2 * std::min(samples, 4L));
  }
  EXPECT_TRUE(
      refuses([&] { pipeline.step(support::tokens(0), support::tokens(0)); }, {"no samples"}));
}

TEST(Gradients, AreClippedAsInEagerAndLeftAloneIfNotFinite) {
  const Twins twins;
  const Tensor x = support::tokens(4);
  const auto pipeline = twins.net.pipeline(next_token_loss);
  EXPECT_EQ(pipeline.clip_grad_norm(1), 0);
  next_token_loss(*twins.eager, x, x).backward();
  pipeline.step(x, x);
  for (const double most : {100.0, 0.1}) {
    EXPECT_NEAR(pipeline.clip_grad_norm(most),
                nn::utils::clip_grad_norm_(twins.eager->parameters(), most), 1e-5);
    EXPECT_TRUE(twins.have_one_gradient());
  }
  EXPECT_TRUE(pipeline.has_finite_gradients());
  for (const double bad : {INFINITY, NAN}) {
    for (const auto& model : {twins.eager, twins.model}) model->ln_f->bias.grad()[3].fill_(bad);
    EXPECT_FALSE(pipeline.has_finite_gradients());
    EXPECT_FALSE(std::isfinite(pipeline.clip_grad_norm(0.01)));
    EXPECT_TRUE(close({twins.eager->wte->weight.grad()}, {twins.model->wte->weight.grad()}));
  }
  EXPECT_TRUE(refuses([&] { pipeline.clip_grad_norm(-1); }, {"-1", "at least 0"}));
}

TEST(Fork, AChildIsToldToMakeItsOwnPipeline) {
  const Twins twins;
  const Tensor x = support::tokens(4);
  std::optional pipeline = twins.net.pipeline(next_token_loss);
  pipeline->step(x, x);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const bool refused = refuses([&] { pipeline->step(x, x); }, {"forked", "new pipeline"});
    pipeline.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace everyday_test
