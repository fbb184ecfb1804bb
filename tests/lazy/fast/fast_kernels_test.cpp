#include <malloc.h>

#include <thread>

#include "support/memory.h"
#include "support/ranks.h"
#include "support/training.h"

namespace fast_kernels_test {

using support::gradients_of;
using support::same_bits;
using Tensors = std::vector<Tensor>;

/// Has an op of each kind that the fast kernels take.
struct Mixed : nn::Module {
  Tensor forward(const Tensor& images) {
    const Tensor words = vision->forward(images).flatten(2).transpose(1, 2);
    const Tensor recalled = std::get<0>(memory(words));
    return head(torch::rms_norm(recalled, 24, gain)).flatten(0, 1);
  }

  nn::Sequential vision = register_module(
      "vision",
      nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 32, 3).padding(1)), nn::GroupNorm(4, 32),
                     nn::SiLU(), nn::Conv2d(32, 32, 3), nn::GELU(), nn::MaxPool2d(2)));
  nn::GRU memory = register_module("memory", nn::GRU(nn::GRUOptions(32, 24).batch_first(true)));
  Tensor gain = register_parameter("gain", torch::rand(24) + 1);
  nn::Linear head = register_module("head", nn::Linear(24, 400));
};

Tensor loss_of(Mixed& model, const Tensor& x) {
  const Tensor logits = model.forward(x);
  return torch::cross_entropy_loss(logits, torch::arange(logits.size(0)) % 25);
}

class FastKernels : public testing::Test {
 protected:
  /// Returns the loss of `step` and the gradients that it leaves.
  Tensors outcome_of(const std::function<Tensor()>& step) const {
    model_->zero_grad();
    Tensors all{step()};
    if (all[0].requires_grad()) all[0].backward();
    std::ranges::copy(gradients_of(model_->parameters()), std::back_inserter(all));
    return all;
  }
  Tensors live() const {
    return outcome_of([&] { return net_.call_with(loss_of, x_); });
  }

  std::shared_ptr<Mixed> model_ = support::seeded<Mixed>();
  bg::Net<Mixed> net_ = bg::wrap(model_);
  Tensor x_ = torch::randn({4, 3, 12, 12});
  Tensors eager_ = outcome_of([&] { return loss_of(*model_, x_); });
};

TEST_F(FastKernels, ChangeOnlyTheRoundingAndOnlyWhereTheyAreSet) {
  net_.config().fast_kernels(true);
  EXPECT_THAT(net_.to_string(), testing::HasSubstr("fast_kernels=true"));
  const Tensors fast = live();
  EXPECT_TRUE(support::close(fast, eager_));
  EXPECT_FALSE(same_bits(fast, eager_));
  EXPECT_TRUE(same_bits(fast, live()));
  EXPECT_TRUE(same_bits(eager_, outcome_of([&] { return loss_of(*model_, x_); })));
  net_.config().fast_kernels(false);
  EXPECT_TRUE(same_bits(eager_, live()));
}

TEST_F(FastKernels, ABlockThatCancelsThemHasEagersBitsInForwardAndBackward) {
  nn::Sequential model(nn::Conv2d(32, 32, 3), nn::Conv2d(32, 32, 3));
  const Tensor x = torch::randn({2, 32, 14, 14});
  const Tensor weights = torch::randn({2, 32, 10, 10});
  const auto net = bg::wrap(model);
  const auto gradients = [&](const Tensor& y) {
    return torch::autograd::grad({y}, model->parameters(), {weights});
  };
  const Tensors eager = gradients(model->forward(x));
  net.config().fast_kernels(true);
  net["0"].config().fast_kernels(false);
  const auto traced = net.trace(x);
  for (const Tensor& y : {net(x), net(x), support::frozen(traced)(x)}) {
    // The second layer's input is eager's, and so its gradient differs only if backward is fast.
    const Tensors mixed = gradients(y);
    EXPECT_FALSE(same_bits(mixed[2], eager[2]));
    EXPECT_TRUE(torch::allclose(mixed[2], eager[2], 1e-4, 1e-4));
  }
  net["0"].config().fast_kernels(true);
  net["1"].config().fast_kernels(false);
  // What the second layer hands back does not depend on its input.
  Tensor handed_back;
  net["0"].register_forward_hook([&](const bg::HookCall&, const Tensor& y) {
    y.register_hook([&](const Tensor& gradient) { handed_back = gradient; });
    return y;
  });
  gradients(net(x));
  const Tensor hidden = torch::zeros({2, 32, 12, 12}).requires_grad_();
  EXPECT_TRUE(
      same_bits(handed_back, torch::autograd::grad({model[1]->as<nn::Conv2d>()->forward(hidden)},
                                                   {hidden}, {weights})[0]));
}

TEST_F(FastKernels, BackwardGetsThemOnAnyThreadAndAfterOtherCalls) {
  net_.config().fast_kernels(true);
  const Tensors fast = live();
  EXPECT_TRUE(same_bits(fast, outcome_of([&] {
                          const Tensor loss = net_.call_with(loss_of, x_);
                          loss_of(*model_, x_);
                          net_(x_);
                          std::thread([&] { loss.backward(); }).join();
                          return loss.detach();
                        })));
}

TEST_F(FastKernels, CheckpointingHooksAndGraphsKeepTheirBits) {
  net_.config().fast_kernels(true);
  const Tensors fast = live();
  net_.config().activation_checkpointing(true);
  EXPECT_TRUE(same_bits(fast, live()));
  net_["vision.3"].register_forward_hook(
      [](const bg::HookCall&, const Tensor& y) { return y * 1; });
  EXPECT_TRUE(same_bits(fast, live()));
  const auto traced = net_.trace_with(loss_of, x_);
  EXPECT_TRUE(same_bits(fast, outcome_of([&] { return support::frozen(traced)(x_); })));
  EXPECT_NO_THROW(traced.verify(x_));
  const Tensor loss = net_.call_with(loss_of, x_);
  const support::Scratch scratch;
  EXPECT_NO_THROW(bg::draw_backward(loss, scratch / "backward.svg"));
}

TEST_F(FastKernels, AGraphThatHoldsForItsTracedValuesStillRuns) {
  nn::Linear layer(200, 200);
  const auto net = bg::wrap(layer);
  net.config().fast_kernels(true);
  const auto scaled = [](nn::LinearImpl& m, const Tensor& x) {
    return x * m.forward(x).pow(3).sum().item<float>();
  };
  const Tensor x = torch::randn({50, 200});
  EXPECT_TRUE(same_bits(support::frozen(net.trace_with(scaled, x))(x), scaled(*layer, x)));
}

TEST_F(FastKernels, StagesGiveTheSameGradientsUnderEachSchedule) {
  net_.config().fast_kernels(true);
  const Tensors fast = live();
  net_["memory"].config().stage_id(1);
  for (const bg::Schedule schedule : {bg::Schedule::k1F1B, bg::Schedule::kZeroBubble}) {
    const auto pipeline = net_.pipeline(loss_of, {.micro_batches = 1, .schedule = schedule});
    const Tensors staged = outcome_of([&] { return pipeline.step(x_); });
    EXPECT_TRUE(support::close(staged, fast));
    EXPECT_FALSE(same_bits(staged, eager_));
  }
}

TEST_F(FastKernels, ShardedReplicasTrainAsEager) {
  support::on_ranks(2, [&](const support::Backend& backend) {
    const auto model = support::seeded<Mixed>();
    const auto net = bg::wrap(model);
    net.config().fast_kernels(true).sharded(true);
    const auto pipeline = net.pipeline(loss_of, {.backend = backend, .replicas = 2});
    EXPECT_TRUE(support::close({pipeline.step(x_.chunk(2)[backend->getRank()])}, {eager_[0]}));
    EXPECT_TRUE(support::holds_part_of(*model_, pipeline, backend->getRank(), 2));
  });
}

TEST_F(FastKernels, AHeadsGradientTakesThePlaceOfItsLogitsUnlessTheyAreHeld) {
  nn::Linear head(8, 4000);
  const Tensor x = torch::randn({250, 8});
  const auto net = bg::wrap(head);
  net.config().fast_kernels(true);
  Tensor held;
  const auto loss = [&](nn::LinearImpl& m, bool holds) {
    const Tensor logits = m.forward(x.unsqueeze(0)).flatten(0, 1);
    if (holds) held = logits;
    return torch::cross_entropy_loss(logits, torch::arange(250));
  };
  constexpr int64_t kLogits = int64_t{4} * 250 * 4000;
  auto& memory = support::TensorMemory::get();
  const Tensor value = net.call_with(loss, false);
  EXPECT_LT(memory.peak_of([&] { value.backward(); }), kLogits / 4);
  const Tensor expected = head->weight.grad().clone();

  head->zero_grad();
  const Tensor again = net.call_with(loss, true);
  const Tensor before = held.clone();
  again.backward({}, /*retain_graph=*/true);
  again.backward();
  EXPECT_TRUE(same_bits(held, before));
  EXPECT_TRUE(same_bits(head->weight.grad(), 2 * expected));
  EXPECT_THROW(again.backward(), c10::Error);
}

TEST(KeptMemory, IsUsedAgainAndGoesWithTheLastNet) {
  // Other tests put an allocator of their own in its place, so this one needs a new process.
  support::on_ranks(1, [](const support::Backend& /*backend*/) {
    constexpr int64_t kBytes = 40 << 20;
    const auto allocated = [] {
      const auto heap = mallinfo2();
      return static_cast<int64_t>(heap.hblkhd + heap.uordblks);
    };
    const Tensor x = torch::ones(kBytes / 4);
    const int64_t before = allocated();
    if (before < kBytes) GTEST_SKIP() << "this is not glibc's malloc";
    {
      Tensor outlives_the_net;
      const auto net = support::wrap_lambda([](const Tensor& y) { return y + 1; });
      net.config().fast_kernels(true);
      const void* first = net(x).const_data_ptr();
      EXPECT_GT(allocated(), before + kBytes - (1 << 20));
      EXPECT_EQ(net(x).const_data_ptr(), first);
      for (int64_t length = kBytes / 8; length < kBytes / 4; length += kBytes / 80)
        net(x.narrow(0, 0, length));
      EXPECT_LT(allocated(), before + 3 * kBytes / 2);
      outlives_the_net = net(x);
    }
    EXPECT_LT(allocated(), before + kBytes / 8);
  });
}

TEST_F(FastKernels, InvalidArgumentsGetEagersError) {
  net_.config().fast_kernels(true);
  const auto fails_alike = [&](const std::function<Tensor()>& op) {
    std::string expected;
    try {
      op();
    } catch (const c10::Error& error) {
      expected = error.what_without_backtrace();
    }
    return !expected.empty() &&
           support::refuses([&] { net_.call_with([&](Mixed&) { return op(); }); }, {expected});
  };
  const Tensor square = torch::ones({200, 200});
  EXPECT_TRUE(fails_alike([&] { return square.mm(square.narrow(0, 0, 199)); }));
  EXPECT_TRUE(
      fails_alike([&] { return torch::cross_entropy_loss(square, torch::full(200, 200)); }));
  EXPECT_TRUE(fails_alike([&] { return torch::conv2d(x_, torch::ones({4, 3, 13, 13})); }));
  EXPECT_TRUE(fails_alike([&] { return torch::layer_norm(square, 199); }));
}

TEST_F(FastKernels, DropoutBetweenRecurrentLayersDrawsEagersMasks) {
  nn::GRU layers(
      nn::GRUOptions(5, 20).num_layers(3).dropout(0.4).batch_first(true).bidirectional(true));
  const auto net = bg::wrap(layers);
  net.config().fast_kernels(true);
  const Tensor x = torch::randn({3, 6, 5});
  torch::manual_seed(3);
  const Tensor expected = std::get<0>(layers(x));
  torch::manual_seed(3);
  EXPECT_TRUE(support::close({std::get<0>(net(x))}, {expected}));
}

}  // namespace fast_kernels_test
