// Forward changes C++ and autograd state that no op shows. A trace must not, and a call of it must.

#include <ATen/CPUGeneratorImpl.h>

#include "support/checks.h"

namespace state_test {

using support::frozen;
using support::refuses;
using support::replayed;
using support::same_bits;

/// Tracing first, with other data, changes nothing of what eager steps and calls of a trace give.
template <class Model>
testing::AssertionResult is_untouched_by_tracing() {
  const Tensor x = torch::arange(6.0).view({3, 2});
  const auto eager = support::seeded<Model>();
  const auto expected = support::train(*eager, [&] { return eager->forward(x); }, 4);
  const auto model = support::seeded<Model>();
  bg::wrap(model).trace(bg::lazy_tensor({3, 2}));
  bg::wrap(model).trace(-x);
  auto same = same_bits(expected, support::train(*model, [&] { return model->forward(x); }, 4));
  return same ? support::calls_train_like_eager<Model>(x) : same << " (eager, after two traces)";
}

struct Gained : nn::Module {
  Tensor gain = register_parameter("gain", torch::ones(2));
};

struct ActNorm : Gained {
  Tensor forward(const Tensor& x) {
    if (!std::exchange(initialised, true)) gain.data().copy_(x.mean(0));
    return x * gain;
  }
  bool initialised = false;
};

struct FirstCall : Gained {
  Tensor forward(const Tensor& x) { return std::exchange(first, false) ? fc(x) : fc(x) * gain; }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  bool first = true;
};

struct Counting : Gained {
  Tensor forward(const Tensor& x) { return x * gain / (rates[step++ % 2] += 1); }
  std::vector<double> rates{4, 8};
  int step = 0;
};

struct Grid : Gained {
  Tensor forward(const Tensor& x) {
    if (height != 416) grid = x.detach() * 0.1;
    height = width = 416;
    return grid * gain;
  }
  Tensor grid;
  int height = 0, width = 0;
};

struct Frozen : nn::Module {
  Tensor forward(const Tensor& x) {
    norm->eval();
    return norm(x);
  }
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(2));
};

TEST(State, PlainMembersArePutBackAndChangeOnACall) {
  EXPECT_TRUE(is_untouched_by_tracing<ActNorm>());
  EXPECT_TRUE(is_untouched_by_tracing<FirstCall>());
  EXPECT_TRUE(is_untouched_by_tracing<Counting>());
  EXPECT_TRUE(is_untouched_by_tracing<Grid>());
  EXPECT_TRUE(is_untouched_by_tracing<Frozen>());
  const auto frozen = std::make_shared<Frozen>();
  bg::wrap(frozen).trace(torch::ones({3, 2}));
  EXPECT_TRUE(frozen->norm->is_training());
}

/// As on a heap block that has been used before.
template <class Value>
struct WithStalePadding : Gained {
  WithStalePadding() {
    const void* const stale = this;
    std::memcpy(values.data(), static_cast<const void*>(&stale), sizeof(stale));
    values[0] = 0;
  }
  Tensor forward(const Tensor& x) { return x * gain * (std::exchange(values[0], 1) + 1); }
  std::array<Value, sizeof(void*) / sizeof(Value)> values{};
};

TEST(State, WhatLiesInThePaddingPlaysNoPart) {
  EXPECT_TRUE(is_untouched_by_tracing<WithStalePadding<uint8_t>>());
  EXPECT_TRUE(is_untouched_by_tracing<WithStalePadding<int>>());
}

struct Recurrent : nn::Module {
  Tensor forward(const Tensor& x) {
    const auto [h, c] = cell->forward(x, state);
    state = {h.detach(), c.detach()};
    return h;
  }
  nn::LSTMCell cell = register_module("cell", nn::LSTMCell(2, 2));
  std::optional<std::tuple<Tensor, Tensor>> state;
};

struct Collecting : Gained {
  Tensor forward(const Tensor& x) {
    maps.clear();
    maps.push_back(x * gain);
    past.push_back(maps[0].detach());
    return torch::cat(past).mean(0) * maps[0];
  }
  std::vector<Tensor> maps, past;
};

struct Layered : Gained {
  struct Layer {
    Tensor sum = torch::zeros(2);
    int64_t calls = 0;
  };
  Tensor forward(const Tensor& x) {
    for (Layer& layer : layers) layer = {layer.sum + x.mean(0), layer.calls + 1};
    return layers[1].sum * gain / layers[0].calls;
  }
  std::vector<Layer> layers{2};
};

TEST(State, OptionalsAndVectorsArePutBackAndChangeOnACall) {
  EXPECT_TRUE(is_untouched_by_tracing<Recurrent>());
  EXPECT_TRUE(is_untouched_by_tracing<Collecting>());
  EXPECT_TRUE(is_untouched_by_tracing<Layered>());
}

TEST(State, AnOptionalCanBeResetBetweenEditedCalls) {
  const auto eager = support::seeded<Recurrent>();
  const auto model = support::seeded<Recurrent>();
  const auto traced = support::edited(bg::wrap(model).trace(bg::lazy_tensor({3, 2})));
  for (int call = 0; call < 12; ++call) {
    const Tensor x = torch::randn({3, 2});
    if (call % 3 == 0) eager->state = model->state = std::nullopt;
    EXPECT_TRUE(same_bits(traced(x), eager->forward(x))) << call;
  }
}

struct Owning : Gained {
  Tensor forward(const Tensor& x) {
    seen[static_cast<int>(seen.size()) % 2 == 0 ? 50 + seen.size() : 50 - seen.size()] = 1;
    note.reset();
    return x * gain * static_cast<int64_t>(seen.size());
  }
  std::map<size_t, int> seen{{0, 0}, {100, 0}};
  std::optional<std::string> note = std::string(100, 'x');
};

TEST(State, AContainerIsNeverHalfRestored) {
  const auto model = std::make_shared<Owning>();
  const Tensor x = torch::ones(2);
  for (int size = 4; size < 14; size += 2) {
    EXPECT_TRUE(same_bits(bg::wrap(model).trace(x)(x), x * size));
    EXPECT_EQ(std::ranges::distance(model->seen.begin(), model->seen.end()), size);
    EXPECT_FALSE(model->note.has_value());
  }
}

struct Toggling : nn::Module {
  Tensor forward(const Tensor& x) {
    for (Tensor& parameter : critic->parameters()) parameter.set_requires_grad(false);
    const Tensor y = critic(actor(x));
    critic->weight.set_requires_grad(true);
    return y;
  }
  nn::Linear actor = register_module("actor", nn::Linear(2, 2));
  nn::Linear critic = register_module("critic", nn::Linear(2, 2));
};

TEST(State, RequiresGradIsPutBackAndSetByTheGraph) {
  const auto model = std::make_shared<Toggling>();
  const auto traced = bg::wrap(model).trace(torch::ones(2));
  EXPECT_TRUE(model->critic->bias.requires_grad());
  frozen(traced)(torch::ones(2));
  EXPECT_FALSE(model->critic->bias.requires_grad());
  EXPECT_TRUE(model->critic->weight.requires_grad());
}

TEST(State, ZeroGradInsideTheFunctionActsOnCallsOnly) {
  for (const bool set_to_none : {true, false}) {
    const auto model = std::make_shared<Gained>();
    const auto step = [=](Gained& m, const Tensor& x) {
      m.zero_grad(set_to_none);
      return (x * m.gain).sum();
    };
    const Tensor x = torch::ones(2);
    const auto traced = bg::wrap(model).trace_with(step, x);
    for (int i = 0; i < 3; ++i) support::edited(traced)(x).backward();
    EXPECT_TRUE(same_bits(model->gain.grad(), x));
    bg::wrap(model).trace_with(step, x);
    EXPECT_TRUE(same_bits(model->gain.grad(), x));
  }
}

TEST(State, AFrozenParametersOldGradientIsPutBackAndDropped) {
  const auto model = std::make_shared<Gained>();
  const Tensor x = torch::ones(2);
  model->gain.sum().backward();
  model->gain.set_requires_grad(false);
  const auto traced = bg::wrap(model).trace_with(
      [](Gained& m, const Tensor& t) {
        m.zero_grad();
        return t * m.gain;
      },
      x);
  EXPECT_TRUE(same_bits(model->gain.grad(), x));
  traced(x);
  EXPECT_FALSE(model->gain.grad().defined());
}

TEST(State, AnOptimizersStepIsRefusedBeforeItChangesAnything) {
  const auto model = std::make_shared<Gained>();
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.5).momentum(0.9));
  model->gain.sum().backward();
  const auto stepping = [&](Gained& m, const Tensor& t) {
    optimizer.step();
    return t * m.gain;
  };
  EXPECT_TRUE(refuses([&] { bg::wrap(model).trace_with(stepping, torch::ones(2)); },
                      {"state_test.cpp:", "optimizer's step", "outside the traced function"}));
  optimizer.step();
  EXPECT_TRUE(same_bits(model->gain, torch::full({2}, 0.5)));
}

TEST(State, DataFollowsAParameterThatGetsNewMemory) {
  const auto model = std::make_shared<Gained>();
  const Tensor x = torch::ones(2);
  const auto traced =
      bg::wrap(model).trace_with([](Gained& m, const Tensor& t) { return t * m.gain.data(); }, x);
  const auto program = frozen(traced);
  model->gain.set_data(x * 3);
  EXPECT_TRUE(same_bits(program(x), x * 3));
}

TEST(State, AHookOnAParameterIsTakenOffAndRefused) {
  const auto model = std::make_shared<Gained>();
  const Tensor x = torch::ones(2);
  const auto hooking = [](Gained& m, const Tensor& t) {
    m.gain.register_hook([](const Tensor& gradient) { return gradient * 2; });
    return t * m.gain;
  };
  const auto traced = bg::wrap(model).trace_with(hooking, x);
  EXPECT_TRUE(refuses([&] { frozen(traced)(x); }, {"gradient hook on gain"}));
  model->gain.sum().backward();
  EXPECT_TRUE(same_bits(model->gain.grad(), x));
}

TEST(State, SeedingInsideForwardIsRefusedInEveryForm) {
  const Tensor x = torch::ones(2);
  const auto local = support::wrap_lambda(
      [](const Tensor& t) { return t + torch::randn({2}, at::detail::createCPUGenerator(3)); });
  EXPECT_TRUE(refuses([&] { replayed(local, x); }, {"generator of its own making"}));

  const auto same_seed = support::wrap_lambda([](const Tensor& t) {
    torch::manual_seed(3);
    return t + torch::randn({2});
  });
  torch::manual_seed(3);
  const Tensor state = support::generator_state();
  EXPECT_TRUE(refuses([&] { replayed(same_seed, x); }, {"manual_seed"}));
  EXPECT_TRUE(same_bits(support::generator_state(), state));
}

TEST(State, APointerTakenBeforeAFillStillWrites) {
  const auto net = support::wrap_lambda([](const Tensor& x) {
    const Tensor mask = torch::empty(3);
    auto items = mask.accessor<float, 1>();
    mask.fill_(2);
    items[1] = 0;
    return x * mask;
  });
  EXPECT_TRUE(same_bits(replayed(net, torch::ones(3)), torch::tensor({2.F, 0.F, 2.F})));
}

struct Position {
  int64_t value = 0;
};

TEST(State, AStructArgumentChangesOnACallAndNotOnTrace) {
  const auto advance = [](Gained&, const Tensor& x, Position& at) { return x * ++at.value; };
  const Tensor x = torch::ones(2);
  Position position;
  const auto traced = bg::wrap(std::make_shared<Gained>()).trace_with(advance, x, position);
  EXPECT_EQ(position.value, 0);
  traced(x, position);
  EXPECT_TRUE(same_bits(traced(x, position), x * 2));
  EXPECT_EQ(position.value, 2);
}

TEST(State, ALoopThatReadsAtEveryStepEqualsEager) {
  const auto settle = [](Tensor x) {
    while (x.sum().item<float>() > 1) x = x * 0.99;
    return x;
  };
  const Tensor x = torch::ones(8);
  EXPECT_TRUE(same_bits(replayed(support::wrap_lambda(settle), x), settle(x)));
}

TEST(State, ALoopMayRunOverATemporaryTrace) {
  std::vector<std::string> names;
  for (const bg::Node& node : bg::wrap(nn::ReLU()).trace(torch::ones(2)).graph().nodes())
    names.push_back(node.op_name());
  EXPECT_THAT(names, testing::ElementsAre("aten::relu"));
}

}  // namespace state_test
