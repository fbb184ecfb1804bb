#include <ATen/autocast_mode.h>

#include <thread>

#include "models/resnet.h"
#include "support/memory.h"
#include "support/training.h"

namespace checkpoint_test {

using support::held_by;
using support::refuses;
using support::same_bits;
using Flags = std::vector<std::pair<std::string, bool>>;

void set_flags(const bg::Block& net, const Flags& flags) {
  for (const auto& [path, on] : flags) net[path].config().activation_checkpointing(on);
}

template <class Model, class... Args>
testing::AssertionResult trains_like_eager(const Flags& flags, const Tensor& x,
                                           const Args&... args) {
  const auto eager = support::seeded<Model>(args...);
  const auto expected = support::train(*eager, [&] { return eager->forward(x); });
  for (const bool replay : {false, true}) {
    const auto model = support::seeded<Model>(args...);
    const auto net = bg::wrap(model);
    set_flags(net, flags);
    const auto traced = net.trace(x);
    auto same = same_bits(expected, support::train(*model, [&] {
                            return replay ? support::frozen(traced)(x) : net(x);
                          }));
    if (!same) return same << (replay ? " (replayed)" : " (run for real)");
  }
  return testing::AssertionSuccess();
}

const std::vector<Flags> kGptFlags{{{"h", true}},
                                   {{"", true}},
                                   {{"h.0", true}, {"h.1.mlp", true}, {"drop", true}},
                                   {{"", true}, {"h", true}, {"h.1.attn", true}},
                                   {{"", true}, {"h.1", false}, {"h.1.mlp", true}},
                                   {{"h", true}, {"h.2.attn", false}}};

TEST(Checkpoint, GptWithDropoutTrainsLikeEagerUnderAnyFlags) {
  const Tensor x = support::tokens(2);
  for (const Flags& flags : kGptFlags)
    EXPECT_TRUE(trains_like_eager<models::Gpt2Impl>(flags, x, support::small_gpt(0.2)));
}

TEST(Checkpoint, ResNetWithInPlaceOpsAndBatchNormTrainsLikeEager) {
  const models::ResNetConfig config{.bottleneck = false, .depths = {2, 1, 1, 1}, .classes = 10};
  const Tensor x = torch::randn({2, 3, 32, 32});
  for (const Flags& flags :
       std::vector<Flags>{{{"", true}, {"layer1.1", true}},
                          {{"bn1", true}, {"layer1.0.bn1", true}, {"layer2", true}}})
    EXPECT_TRUE(trains_like_eager<models::ResNetImpl>(flags, x, config));
}

TEST(Checkpoint, BatchNormChangesItsStateOnce) {
  const nn::BatchNorm1d norm(1);
  const auto net = bg::wrap(norm);
  net.config().activation_checkpointing(true);
  net(torch::tensor({{1.F}, {3.F}})).square().sum().backward();
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 0.2F);
  EXPECT_FLOAT_EQ(norm->running_var.item<float>(), 1.1F);
  EXPECT_EQ(norm->num_batches_tracked.item<int64_t>(), 1);
}

struct Pair : nn::Module {
  std::pair<Tensor, Tensor> forward(const Tensor& x, const Tensor& y) {
    x.select(1, 0).mul_(2);
    cache.mul_(0.5).add_(x.detach());
    const Tensor mixed = (fc((x * 2).sin()) * (cache + 1)).tanh();
    return {mixed.t(), (mixed * y).exp()};
  }
  nn::Linear fc = register_module("fc", nn::Linear(3, 3));
  Tensor cache = register_buffer("cache", torch::ones({2, 3}));
};

struct Paired : nn::Module {
  Tensor gain = register_parameter("gain", torch::ones(3));
  std::shared_ptr<Pair> pair = register_module("pair", std::make_shared<Pair>());
};

struct Outer : Paired {
  Tensor forward(const Tensor& x) {
    const Tensor y = x * gain;
    const auto [a, b] = pair->forward(y + 1, y);
    const auto [c, d] = pair->forward(b + 1, a.t());
    y.add_(1);
    return c.t() + d.detach();
  }
};

TEST(Checkpoint, AnOverwrittenSavedTensorFailsAsInEager) {
  const auto model = std::make_shared<Outer>();
  const Tensor x = torch::randn({2, 3});
  EXPECT_THROW(model->forward(x).sum().backward(), c10::Error);
  const auto net = bg::wrap(model);
  net.config().activation_checkpointing(true);
  EXPECT_TRUE(
      refuses([&] { net(x).sum().backward(); }, {"aten::mul in pair", "modified by an inplace"}));
}

struct Twice : Paired {
  Tensor forward(const Tensor& x) {
    const Tensor y = x * gain;
    const Tensor first = y + 1;
    const auto [a, b] = pair->forward(first, y);
    const auto [c, d] = pair->forward(b + 1, a.t());
    return c.t() + d + first.mul_(3);
  }
};

TEST(Checkpoint, SeveralInputsAndOutputsViewsWritesAndCaches) {
  for (const Flags& flags : std::vector<Flags>{{{"pair", true}}, {{"", true}, {"pair", true}}})
    EXPECT_TRUE(trains_like_eager<Twice>(flags, torch::randn({2, 3})));
}

TEST(Checkpoint, GradRetainedGraphsAndSecondOrderEqualThePlainReplay) {
  const auto model = support::seeded<Twice>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({2, 3}, torch::requires_grad());
  const auto traced = net.trace(x);
  const auto derivatives = [&] {
    model->pair->cache.fill_(1);
    const Tensor first = support::frozen(traced)(x).sum();
    const Tensor loss = first + support::frozen(traced)(x).sum();
    std::vector<Tensor> all = torch::autograd::grad({loss}, model->parameters(), {}, true);
    all.push_back(torch::autograd::grad({loss}, {x}, {}, true, /*create_graph=*/true)[0]);
    all.push_back(torch::autograd::grad({all.back().square().sum()}, {model->gain})[0]);
    return all;
  };
  const auto plain = derivatives();
  set_flags(net, {{"", true}, {"pair", true}});
  EXPECT_TRUE(same_bits(plain, derivatives()));
}

TEST(Checkpoint, AutocastInsideOrAround) {
  const auto lowered = [](const auto& function) {
    at::autocast::set_autocast_enabled(at::kCPU, true);
    Tensor result = function();
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    return result;
  };
  const Tensor x = support::tokens(2);
  const auto eager = support::seeded<models::Gpt2Impl>(support::small_gpt(0.1));
  const auto expected =
      support::train(*eager, [&] { return lowered([&] { return eager->forward(x); }); });
  for (const bool inside : {true, false}) {
    const auto model = support::seeded<models::Gpt2Impl>(support::small_gpt(0.1));
    const auto net = bg::wrap(model);
    set_flags(net, {{"h", true}});
    const auto traced = net.trace_with(
        [&](models::Gpt2Impl& m, const Tensor& t) { return lowered([&] { return m.forward(t); }); },
        x);
    EXPECT_TRUE(same_bits(expected, support::train(*model, [&] {
                            return inside ? support::frozen(traced)(x)
                                          : lowered([&] { return net(x); });
                          })));
  }
}

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x * x});
    return x * x * x;
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& g) {
    return {g[0] * 3 * context->get_saved_variables()[0]};
  }
};

TEST(Checkpoint, OnlyEachRegionsInputsAreKept) {
  // A live call also keeps a copy of an input of up to 64 KiB, so these are larger.
  constexpr int64_t kActivation = 2048 * 16 * sizeof(float);
  nn::Sequential model;
  for (int layer = 0; layer < 4; ++layer) {
    nn::Sequential inner(nn::Linear(16, 16),
                         nn::Functional([](const Tensor& x) { return Cube::apply(x); }),
                         nn::Dropout(0.5), nn::GELU());
    struct Layer : nn::Module {
      explicit Layer(const nn::Sequential& inside) : body(register_module("body", inside)) {}
      Tensor forward(const Tensor& x) { return body->forward(x); }
      nn::Sequential body;
    };
    model->push_back(std::make_shared<Layer>(inner));
  }
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({2048, 16});
  const auto traced = net.trace(x);
  const auto held = [&] {
    const int64_t replayed = held_by([&] { return support::frozen(traced)(x); }) / kActivation;
    // A first call cuts its regions as it goes, and a later one as a trace does.
    net.set_cache_capacity(0);
    net.set_cache_capacity(1);
    for (int call = 0; call < 2; ++call)
      EXPECT_EQ(held_by([&] { return net(x); }) / kActivation, replayed);
    return replayed;
  };
  EXPECT_EQ(held(), 15);
  for (const bg::Block& layer : net.children()) layer.config().activation_checkpointing(true);
  EXPECT_EQ(held(), 3);
  net["1.body.3"].config().activation_checkpointing(false);
  EXPECT_EQ(held(), 4);
  net["1.body.3"].config().activation_checkpointing(std::nullopt);
  net.config().activation_checkpointing(true);
  EXPECT_EQ(held(), 0);
}

TEST(Checkpoint, AnInputChangedBeforeBackwardIsRefused) {
  const auto net = bg::wrap(nn::Sequential(nn::Tanh(), nn::Linear(2, 2)));
  net.config().activation_checkpointing(true);
  const Tensor x = torch::ones({2, 2});
  for (const bool replay : {false, true}) {
    const Tensor y = replay ? support::replayed(net, x) : net(x);
    x.zero_();
    EXPECT_TRUE(
        refuses([&] { y.sum().backward(); }, {"argument 0", "changed in place since forward"}));
  }
}

TEST(Checkpoint, WhatChangesWithoutAVersionIsRecomputedFromACopy) {
  const auto gradients = [](std::string_view how) {
    torch::manual_seed(0);
    nn::Sequential model(nn::Tanh(), nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Tanh());
    const auto net = bg::wrap(model);
    net.config().activation_checkpointing(true);
    auto next = [x = Tensor()]() mutable {
      const c10::InferenceMode inference;
      return x = x.defined() ? x.normal_(3) : torch::randn({8, 4});
    };
    Tensor loss = torch::zeros({});
    for (const bool train : {false, true}) {
      model->train(train);
      const Tensor x = next();
      const Tensor y = how == "eager" ? model->forward(x)
                       : how == "net" ? net(x)
                                      : support::replayed(net, x);
      loss = loss + y.square().sum();
    }
    loss.backward();
    return support::gradients_of(model->parameters());
  };
  EXPECT_TRUE(same_bits(gradients("net"), gradients("eager")));
  EXPECT_TRUE(same_bits(gradients("replay"), gradients("eager")));
}

TEST(Checkpoint, OtherKernelsInBackwardThanInForwardAreRefused) {
  const auto net = bg::wrap(nn::Sequential(nn::Conv1d(2, 2, 1), nn::Tanh()));
  net.config().activation_checkpointing(true);
  at::globalContext().setUserEnabledMkldnn(false);
  const Tensor loss = net(torch::ones({1, 2, 3})).sum();
  at::globalContext().setUserEnabledMkldnn(true);
  EXPECT_TRUE(refuses([&] { loss.backward(); }, {"Sequential", "oneDNN", "until backward"}));
}

TEST(Checkpoint, BackwardMayOutliveTheTraceAndTheTree) {
  const auto model = support::seeded<Twice>();
  Tensor loss;
  {
    const auto net = bg::wrap(model);
    net.config().activation_checkpointing(true);
    loss = net(torch::ones({2, 3})).sum();
  }
  loss.backward();
  const auto eager = support::seeded<Twice>();
  eager->forward(torch::ones({2, 3})).sum().backward();
  EXPECT_TRUE(same_bits(model->gain.grad(), eager->gain.grad()));
}

TEST(Checkpoint, MasksRepeatWhileAnotherThreadDraws) {
  const auto net = bg::wrap(nn::Dropout(0.5));
  net.config().activation_checkpointing(true);
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) torch::rand(1);
  });
  for (int i = 0; i < 200; ++i) {
    const Tensor x = torch::ones(64, torch::requires_grad());
    const Tensor y = net(x);
    y.sum().backward();
    ASSERT_TRUE(same_bits(x.grad(), y));
  }
}

struct Ambiguous : nn::Module {
  Tensor forward(const Tensor& x) { return q(p(x * gain)); }
  Tensor gain = register_parameter("gain", torch::ones(2));
  nn::Tanh p = register_module("one", nn::Tanh());
  nn::Tanh q = register_module("two", nn::Tanh());
};

TEST(Checkpoint, AGuessIsRefusedOnlyWhereItMatters) {
  const auto net = bg::wrap(std::make_shared<Ambiguous>());
  const Tensor x = torch::ones(2);
  net.config().activation_checkpointing(true);
  EXPECT_NO_THROW(support::replayed(net, x));
  net["two"].config().activation_checkpointing(false);
  EXPECT_NO_THROW(net(x).sum().backward());
  EXPECT_TRUE(refuses([&] { support::replayed(net, x); },
                      {"checkpoint_test.cpp:", "one or in two", "ScopeGuard"}));
  net["two"].config().activation_checkpointing(std::nullopt).stage_id(1);
  const auto pipeline = net.pipeline(support::kForward, {.micro_batches = 1});
  EXPECT_TRUE(refuses([&] { pipeline.forward(x); }, {"differ in stage", "ScopeGuard"}));
}

}  // namespace checkpoint_test
