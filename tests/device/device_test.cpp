#include <ATen/autocast_mode.h>

#include "device/cards.h"
#include "support/autocast.h"

namespace device_test {

using namespace cards;
using support::next_token_loss;
using support::refuses;
using support::same_bits;

TEST(Device, TracingRunsNothingAndReplayEqualsEager) {
  const auto model = gpt_on(card1, 0.2);
  const Tensor x = support::tokens(2).to(card1);
  const Tensor lazy = bg::lazy_tensor(x.sizes(), x.options());
  fake::take_streams_used();
  const auto traced = bg::wrap(model).trace_with(next_token_loss, lazy, lazy);
  EXPECT_THAT(fake::take_streams_used(), testing::IsEmpty());
  EXPECT_TRUE(same_bits(
      outcome_of(
          *model, [&] { return differentiated(support::frozen(traced)(x, x)); }, card1),
      outcome_of(*model, [&] { return differentiated(next_token_loss(*model, x, x)); }, card1)));
  EXPECT_NO_THROW(traced.verify(x, x));
  EXPECT_TRUE(
      refuses([&] { support::frozen(traced)(x.to(card0), x.to(card0)); }, {"@card:0", "@card:1"}));
}

TEST(Device, CheckpointingWithDropoutEqualsEagerOnAnyStream) {
  const c10::StreamGuard stream(fake::stream(card0, 3));
  const auto model = gpt_on(card0, 0.2);
  const Tensor x = support::tokens(2).to(card0);
  const auto expected =
      outcome_of(*model, [&] { return differentiated(next_token_loss(*model, x, x)); });
  const auto net = bg::wrap(model);
  net["h"].config().activation_checkpointing(true);
  const auto traced = net.trace_with(next_token_loss, x, x);
  for (int call = 0; call < 2; ++call) {
    const int64_t waits = fake::host_waits();
    net.call_with(next_token_loss, x, x).backward();
    EXPECT_EQ(fake::host_waits(), waits);
    EXPECT_TRUE(same_bits(expected, outcome_of(*model, [&] {
                            return differentiated(net.call_with(next_token_loss, x, x));
                          })));
    EXPECT_TRUE(same_bits(expected, outcome_of(*model, [&] {
                            return differentiated(support::frozen(traced)(x, x));
                          })));
  }
}

TEST(Device, ValuesThatForwardReadsAreComputedThere) {
  const auto body = [](const Tensor& x) {
    const Tensor rows = (x > 0).nonzero() * 2;
    return (torch::rand({1}, x.options()) < 2).item<bool>() ? rows : -rows;
  };
  const Tensor x = torch::tensor({1.F, -1.F, 2.F}).to(card1);
  const auto traced = support::wrap_lambda(body).trace(x);
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), body(x)));
}

TEST(Device, AutocastOfTheCardIsPartOfATrace) {
  const auto body = [](const Tensor& x) {
    at::autocast::set_autocast_enabled(fake::kCard, true);
    Tensor y = x + 1;
    at::autocast::set_autocast_enabled(fake::kCard, false);
    return y;
  };
  auto passing = MAKE_TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1);
  passing.fallback(torch::CppFunction::makeFallthrough());
  EXPECT_THAT(c10::str(support::wrap_lambda(body).trace(torch::ones(1, card0)).graph()),
              testing::HasSubstr("autocast to float16"));
}

TEST(Device, PrecisionAndAFusedStepWorkOnTheCard) {
  auto passing = MAKE_TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1);
  passing.fallback(torch::CppFunction::makeFallthrough());
  auto m = MAKE_TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1);
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  const auto make = [] {
    torch::manual_seed(0);
    nn::Sequential model(nn::Linear(8, 8), nn::Linear(8, 8));
    model->to(card1);
    return model;
  };
  nn::Sequential eager = make();
  const auto net = bg::wrap(make());
  net["0"].config().precision(torch::kFloat16).fast_kernels(true);
  const auto pipeline = net.pipeline(
      [](nn::SequentialImpl& model, const Tensor& x) { return model.forward(x).square().mean(); });
  torch::optim::AdamW optimizer(pipeline.parameters(), 0.01);
  torch::optim::AdamW eager_optimizer(eager->parameters(), 0.01);
  const Tensor x = torch::randn({4, 8}).to(card1);
  for (int step = 0; step < 3; ++step) {
    eager_optimizer.zero_grad();
    const Tensor hidden = support::in_precision(
        torch::kHalf, [&] { return eager->at<nn::LinearImpl>(0).forward(x); }, fake::kCard);
    ASSERT_EQ(hidden.dtype(), torch::kHalf);
    (eager->at<nn::LinearImpl>(1).forward(hidden.to(torch::kFloat)).square().mean() *
     pipeline.loss_scale())
        .backward();
    for (const Tensor& parameter : eager->parameters())
      parameter.grad().div_(pipeline.loss_scale());
    eager_optimizer.step();
    optimizer.zero_grad();
    pipeline.step(x);
    const int64_t waits = fake::host_waits();
    bg::fused_step(optimizer);
    EXPECT_EQ(fake::host_waits(), waits);
  }
  EXPECT_TRUE(support::close(pipeline.parameters(), eager->parameters()));
}

TEST(Device, DeferredTensorsAreMaterializedSavedAndLoadedThere) {
  const auto construct = [] { return support::seeded<Gpt>(support::small_gpt(0, 2)); };
  const auto expect_on = [&](at::Device device, const auto& model) {
    for (const Tensor& parameter : model->parameters()) EXPECT_EQ(parameter.device(), device);
    EXPECT_TRUE(same_bits(construct()->parameters(), model->parameters()));
  };
  const auto moved = bg::defer(construct);
  bg::materialize(bg::wrap(moved), {.device = card1});
  expect_on(card1, moved);

  const auto placed = bg::defer([] { return gpt_on(card1); });
  bg::materialize(bg::wrap(placed));
  expect_on(card1, placed);

  const support::Scratch scratch;
  bg::save_weights(bg::wrap(moved), scratch / "model.safetensors");
  const auto loaded = bg::defer(construct);
  bg::load_weights(bg::wrap(loaded), scratch.path(), {.device = card0});
  expect_on(card0, loaded);
}

TEST(Device, ADeferredDrawOnTheCardEqualsEager) {
  const auto construct = [] {
    fake::seed(1);
    auto model = std::make_shared<nn::Module>();
    for (const char* name : {"a", "b"}) model->register_parameter(name, torch::randn({20}, card1));
    return model;
  };
  const auto model = bg::defer(construct);
  const auto net = bg::wrap(model);
  bg::materialize(net["b"]);
  bg::materialize(net["a"]);
  EXPECT_TRUE(same_bits(construct()->parameters(), model->parameters()));
}

TEST(Device, InferenceServesSeveralStreamsAtOnce) {
  const auto model = gpt_on(card1);
  model->eval();
  const Tensor x = support::tokens(2).to(card1);
  const Tensor y = support::tokens(2).to(card1);
  const Tensor of_x = model->forward(x).cpu();
  const Tensor of_y = model->forward(y).cpu();
  const auto fast = bg::optimize_for_inference(bg::wrap(model).trace(x));

  // The two calls run op by op in turn, so each would overwrite any buffer that they shared.
  const c10::Stream first = fake::stream(card1, 11);
  const c10::Stream second = fake::stream(card1, 12);
  const auto on = [](c10::Stream stream, const std::function<Tensor()>& work) {
    const c10::StreamGuard guard(stream);
    return work();
  };
  fake::interleave(first, second);
  const Tensor from_first = on(first, [&] { return fast(x); });
  const Tensor from_second = on(second, [&] { return fast(y); });
  EXPECT_TRUE(support::close({on(first, [&] { return from_first.cpu(); })}, {of_x}));
  EXPECT_TRUE(support::close({on(second, [&] { return from_second.cpu(); })}, {of_y}));
}

TEST(Device, ProfilesAndActivationsWaitForTheCard) {
  const auto model = gpt_on(card0);
  const Tensor x = support::tokens(1).to(card0);
  const auto traced = bg::wrap(model).trace(x);
  const int64_t waits = fake::host_waits();
  traced.profile(x);
  EXPECT_GE(fake::host_waits() - waits, std::ssize(traced.graph().nodes()));
  const support::Scratch scratch;
  EXPECT_THAT(traced.draw_activations(scratch / "a.png", {}, x), testing::SizeIs(1));
}

}  // namespace device_test
