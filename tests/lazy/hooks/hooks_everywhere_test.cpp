// A model with an adapter in a hook equals one that has it in its code, however it is run.

#include "support/ranks.h"
#include "support/training.h"

namespace hooks_everywhere_test {

using support::close;
using support::refuses;
using support::same_bits;
using Gpt = models::Gpt2Impl;

/// A GPT-2 whose layer 1 gets a scaled input, and whose layer 2 has an adapter beside its MLP.
struct Adapted {
  Adapted() {
    net["h.1"].register_forward_pre_hook(
        [](const bg::HookCall&, const Tensor& x) { return x * 0.5; });
    net["h.2.mlp"].register_forward_hook([this](const bg::HookCall& call, const Tensor& y) {
      ++calls;
      return y + call.inputs()[0].matmul(adapter);
    });
  }

  Tensor edited(const Tensor& tokens) const {
    Tensor x = model->wte(tokens) + model->wpe(torch::arange(tokens.size(1)));
    for (size_t i = 0; i < model->h->size(); ++i) {
      auto& layer = *model->h[i]->as<models::Gpt2Block>();
      if (i == 1) x = x * 0.5;
      x = x + layer.attn(layer.ln_1(x));
      const Tensor normed = layer.ln_2(x);
      const Tensor y = layer.mlp(normed);
      x = x + (i == 2 ? y + normed.matmul(adapter) : y);
    }
    return torch::linear(model->ln_f(x), model->wte->weight);
  }
  Tensor edited_loss(const Tensor& x) const {
    return torch::cross_entropy_loss(edited(x).flatten(0, 1), x.flatten());
  }
  std::vector<Tensor> gradients() const { return support::gradients_of(model->parameters()); }

  std::shared_ptr<Gpt> model = support::seeded<Gpt>(support::small_gpt());
  bg::Net<Gpt> net = bg::wrap(model);
  Tensor adapter = net["h.2.mlp"].register_parameter("adapter", torch::randn({32, 32}) / 8);
  int calls = 0;
};

TEST(HooksEverywhere, UnderCheckpointingAHookRunsOnce) {
  const Adapted eager;
  Adapted ours;
  ours.net["h"].config().activation_checkpointing(true);
  const Tensor x = support::tokens(2);
  for (int step = 1; step <= 2; ++step) {
    eager.edited_loss(x).backward();
    ours.net.call_with(support::next_token_loss, x, x).backward();
    EXPECT_EQ(ours.calls, step);
    EXPECT_TRUE(same_bits(ours.gradients(), eager.gradients()));
  }
}

TEST(HooksEverywhere, ATraceHasTheirOpsInTheHookedCall) {
  Adapted ours;
  const Tensor x = support::tokens(2);
  const auto traced = ours.net.trace(x);
  EXPECT_THAT(support::ops_of(traced.graph()),
              testing::IsSupersetOf({"h.1.forward_pre_hook mul", "h.2.mlp.forward_hook matmul"}));
  EXPECT_EQ(traced.summary().multiply_adds,
            bg::wrap(ours.model).trace(x).summary().multiply_adds + 2 * 8 * 32 * 32);
  const Tensor expected = ours.edited(x);
  EXPECT_TRUE(same_bits(traced(x), expected));
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), expected));
  EXPECT_TRUE(same_bits(support::edited(traced)(x), expected));
  traced.verify(x);
  std::ostringstream dot;
  bg::write_dot(traced.graph(), dot, {.depth = 4});
  EXPECT_THAT(dot.str(), testing::HasSubstr("Gpt2Mlp, hooked"));

  const auto outer = support::wrap_lambda([&](const Tensor& tokens) { return ours.net(tokens); });
  EXPECT_TRUE(same_bits(outer(x), expected));
  EXPECT_TRUE(refuses([&] { outer.trace(x); }, {"Gpt2 with hooks is called while another"}));
}

TEST(HooksEverywhere, AnOptimizedNetRunsThem) {
  Adapted ours;
  ours.model->eval();
  const auto fast = bg::optimize_for_inference(ours.net);
  const Tensor x = support::tokens(2);
  EXPECT_TRUE(torch::allclose(fast(x), ours.edited(x), 1e-4, 1e-5));
  ours.net.register_forward_hook([](const bg::HookCall&, const Tensor& y) { return -y; });
  EXPECT_TRUE(torch::allclose(fast(x), -ours.edited(x), 1e-4, 1e-5));
}

TEST(HooksEverywhere, APipelineTrainsTheAdapterWithAndWithoutStages) {
  for (const int stages : {1, 2, 4}) {
    const Adapted eager;
    Adapted ours;
    support::split_evenly(ours.net, stages);
    Tensor seen;
    ours.net["h.1"].register_forward_hook(
        [&](const bg::HookCall&, const Tensor& y) { return seen = y.detach(), y; });
    const Tensor x = support::tokens(4);
    const Tensor loss = eager.edited_loss(x);
    loss.backward();
    const auto pipeline = ours.net.pipeline(support::next_token_loss, {.micro_batches = 2});
    EXPECT_TRUE(close({pipeline.step(x, x)}, {loss})) << stages;
    EXPECT_TRUE(close(ours.gradients(), eager.gradients())) << stages;
    EXPECT_EQ(ours.calls, 2);
    EXPECT_GT(seen.abs().sum().item<float>(), 0);
  }
}

TEST(HooksEverywhere, ShardedReplicasWithStagesTrainAndClipTheAdapter) {
  support::on_ranks(4, [](const support::Backend& backend) {
    for (const int stages : {1, 2}) {
      const int replicas = 4 / stages;
      const int replica = backend->getRank() / stages;
      const Adapted eager;
      Adapted ours;
      support::split_evenly(ours.net, stages);
      ours.net.config().sharded(true);
      const auto pipeline = ours.net.pipeline(
          support::next_token_loss,
          {.backend = backend, .replicas = replicas, .store = support::shared_store()});
      const Tensor x = support::tokens(4);
      const Tensor share = x.chunk(replicas)[replica];
      const Tensor loss = eager.edited_loss(x);
      loss.backward();
      EXPECT_TRUE(close({pipeline.step(share, share)}, {loss}));
      EXPECT_NEAR(pipeline.clip_grad_norm(0.1),
                  nn::utils::clip_grad_norm_(eager.model->parameters(), 0.1), 1e-4);
      EXPECT_TRUE(bg::is_lazy(ours.adapter));
    }
  });
}

}  // namespace hooks_everywhere_test
