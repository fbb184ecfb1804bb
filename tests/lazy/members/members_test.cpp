// Forward keeps things in members, and users change members between calls.

#include "support/checks.h"

namespace members_test {

using support::refuses;
using support::same_bits;
using support::trains_like_eager;

struct Scaled : nn::Module {
  Tensor forward(const Tensor& x) { return drop(x * mask * temperature); }
  Tensor mask = torch::ones(2);
  double temperature = 1;
  nn::Dropout drop = register_module("drop", nn::Dropout(0.0));
};

TEST(Members, AnUnregisteredTensorIsReadLive) {
  const auto model = std::make_shared<Scaled>();
  const auto traced = bg::wrap(model).trace(torch::ones(2));
  model->mask.fill_(3);
  EXPECT_TRUE(same_bits(traced(torch::ones(2)), torch::full({2}, 3.0)));
}

TEST(Members, AChangedMemberIsNeverStale) {
  const Tensor x = torch::ones(2);
  const std::vector<std::pair<std::string, std::function<void(Scaled&)>>> changes{
      {"Scaled", [](Scaled& m) { m.temperature = 2; }},
      {"Scaled", [](Scaled& m) { m.mask = torch::zeros(2); }},
      {"drop", [](Scaled& m) { m.drop->options.p(1); }}};
  for (const auto& [block, change] : changes) {
    const auto model = std::make_shared<Scaled>();
    const Tensor kept = model->mask;
    const auto net = bg::wrap(model);
    const auto traced = net.trace(x);
    net(x);
    change(*model);
    EXPECT_TRUE(refuses([&] { traced(x); }, {"a member of " + block + " has changed"}));
    EXPECT_TRUE(same_bits(net(x), model->forward(x)));
  }
}

struct Unregistering : nn::Module {
  Tensor forward(const Tensor& x) { return listed[0](alone->forward(x)); }
  nn::Sequential alone{nn::Dropout(1.0)};
  std::vector<nn::LeakyReLU> listed{nn::LeakyReLU()};
};

TEST(Members, AModuleIsWatchedHoweverItWasAllocated) {
  const Tensor x = torch::ones(2);
  const std::shared_ptr<nn::Module> as_base(static_cast<nn::Module*>(new Scaled));
  for (const std::shared_ptr<Scaled>& model : {std::shared_ptr<Scaled>(std::make_unique<Scaled>()),
                                               std::dynamic_pointer_cast<Scaled>(as_base)}) {
    const auto traced = bg::wrap(model).trace(x);
    model->temperature = 2;
    EXPECT_TRUE(refuses([&] { traced(x); }, {"a member of Scaled has changed"}));
  }
}

TEST(Members, AnUnregisteredModuleIsWatchedToo) {
  const auto model = std::make_shared<Unregistering>();
  const auto net = bg::wrap(model);
  const Tensor x = -torch::ones(2);
  const std::vector<std::function<void()>> changes{
      [&] { model->alone[0]->eval(); }, [&] { model->listed[0]->options.negative_slope(0.5); }};
  for (const auto& change : changes) {
    const auto traced = net.trace(x);
    change();
    EXPECT_TRUE(refuses([&] { traced(x); }, {"a member of Unregistering has changed"}));
  }
  EXPECT_TRUE(same_bits(net(x), x * 0.5));
}

/// As an empty optional or the end of a heap block has them.
struct WithStaleWords : nn::Module {
  static Tensor forward(const Tensor& x) { return x * 2; }
  std::array<const void*, 256> words{};
};

TEST(Members, AStalePointerToADeletedTensorIsLeftAlone) {
  const Tensor x = torch::ones(2);
  for (int round = 0; round < 50; ++round) {
    const auto model = std::make_shared<WithStaleWords>();
    const auto net = bg::wrap(model);
    std::vector<c10::ExclusivelyOwned<Tensor>> tensors;  // It deletes them with their counts at 1.
    tensors.reserve(model->words.size());
    for (const void*& word : model->words) {
      tensors.emplace_back(at::detail::make_tensor<at::TensorImpl>(at::Storage(x.storage()),
                                                                   x.key_set(), x.dtype()));
      word = tensors.back()->unsafeGetTensorImpl();
    }
    tensors.clear();
    ASSERT_TRUE(same_bits(support::replayed(net, x), x * 2));
  }
}

struct Peeking : nn::Module {
  Tensor forward(const Tensor& x) { return x * *scale.data_ptr<float>(); }
  Tensor scale = register_buffer("scale", torch::ones(1));
};

TEST(Members, ABufferReadThroughAPointerIsNeverStale) {
  const auto model = std::make_shared<Peeking>();
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(model).trace(x);
  model->scale.fill_(3);
  EXPECT_TRUE(same_bits(traced(x), x * 3));
  model->scale.data().fill_(4);
  EXPECT_TRUE(same_bits(traced(x), x * 4));
}

TEST(Members, AReplacedTensorOutsideTheModelIsNeverStale) {
  Tensor outside = torch::ones(2);
  const auto net = support::wrap_lambda([&](const Tensor& x) { return x * outside; });
  const auto traced = net.trace(torch::ones(2));
  outside = torch::zeros(2);
  EXPECT_TRUE(refuses([&] { traced(torch::ones(2)); }, {"replaced or destroyed"}));
}

struct Variational : nn::Module {
  Tensor forward(const Tensor& x) {
    mean = fc(x);
    return mean + torch::randn_like(mean);
  }
  Tensor penalty() const { return mean.square().sum(); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor mean;
};

TEST(Members, AStoredActivationIsRightInAndAfterTheReplay) {
  const Tensor x = torch::randn({3, 2});
  const auto loss = [](Variational& m, const Tensor& input) {
    const Tensor y = m.forward(input);
    return y + m.penalty();
  };
  const auto eager = support::seeded<Variational>();
  const auto expected = support::train(*eager, [&] { return loss(*eager, x); });

  auto model = support::seeded<Variational>();
  const auto together = bg::wrap(model).trace_with(loss, x);
  EXPECT_FALSE(model->mean.defined());
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return together(x); })));

  model = support::seeded<Variational>();
  const auto apart = bg::wrap(model).trace(x);
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] {
                          const Tensor y = apart(x);
                          return y + model->penalty();
                        })));

  const Tensor last = model->mean.detach().clone();
  bg::wrap(model).trace(-x);
  EXPECT_TRUE(same_bits(model->mean, last));
}

struct WeightNorm : nn::Module {
  Tensor forward(const Tensor& x) {
    fc->weight = g * v / v.norm();
    return fc(x);
  }
  Tensor g = register_parameter("g", torch::ones(1));
  Tensor v = register_parameter("v", torch::randn({2, 2}));
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
};

struct Accumulating : nn::Module {
  Tensor forward(const Tensor& x) {
    state = state + x;
    return state * start * gain;
  }
  Tensor gain = register_parameter("gain", torch::ones(2));
  Tensor start = register_buffer("start", torch::ones(2));
  Tensor state = start;
};

struct Caching : nn::Module {
  Tensor forward(const Tensor& x) {
    for (Tensor& past : cache) past = torch::cat({past, x});
    return cache[1].sum() * gain;
  }
  Tensor gain = register_parameter("gain", torch::ones(2));
  std::vector<Tensor> cache{torch::zeros(0), torch::ones(1)};
};

struct Stepping : nn::Module {
  Tensor forward(const Tensor& x) { return x * gain * std::min(++step, 2); }
  Tensor gain = register_parameter("gain", torch::ones(2));
  int step = 0;
};

TEST(Members, StateThatForwardAssignsEqualsEagerOnEveryCall) {
  const Tensor x = torch::randn(2);
  EXPECT_TRUE(trains_like_eager<WeightNorm>(x));
  EXPECT_TRUE(trains_like_eager<Accumulating>(x));
  EXPECT_TRUE(trains_like_eager<Caching>(x));
  EXPECT_TRUE(trains_like_eager<Stepping>(x));
}

TEST(Members, TracingPutsTensorMembersBackAndSteadyStateNeedsNoNewTrace) {
  const auto model = std::make_shared<Accumulating>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones(2);
  net.trace(x);
  EXPECT_TRUE(model->state.is_same(model->start));
  net(x);
  int forwards = 0;
  const auto counted = [&](Accumulating& m, const Tensor& input) {
    return ++forwards, m.forward(input);
  };
  const auto traced = net.trace_with(counted, x);
  for (int i = 3; i < 8; ++i) EXPECT_TRUE(same_bits(traced(x), x * i));
  model->state = torch::zeros(2);
  EXPECT_TRUE(same_bits(traced(x), x));
  EXPECT_EQ(forwards, 1);

  const auto failing = [](Accumulating& m, const Tensor& input) {
    return m.forward(input).view({3});
  };
  EXPECT_TRUE(refuses([&] { net.trace_with(failing, x); }, {"invalid"}));
  EXPECT_TRUE(same_bits(model->state, x));
}

struct LazyMask : nn::Module {
  Tensor forward(const Tensor& x) {
    static const Tensor offsets = torch::arange(2);
    if (length != x.size(0)) {
      length = x.size(0);
      mask = torch::ones({length, length}).tril();
    }
    return mask.matmul(x) + offsets;
  }
  int64_t length = 0;
  Tensor mask;
};

TEST(Members, ACacheThatForwardFillsIsLeftUsable) {
  const auto model = std::make_shared<LazyMask>();
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor({2}));
  const Tensor expected = torch::tensor({1.F, 3.F});
  EXPECT_TRUE(same_bits({model->forward(x), traced(x), traced(x), traced(x)},
                        {expected, expected, expected, expected}));
}

struct Mapped : nn::Module {
  Tensor forward(const Tensor& x) { return states["h"] = states["h"] + x; }
  std::map<std::string, Tensor> states{{"h", torch::ones(2)}};
};

TEST(Members, StateOutOfReachMakesTheTraceCountAsACall) {
  const auto model = std::make_shared<Mapped>();
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(model).trace(x);
  EXPECT_EQ(traced.graph().nodes().size(), 1);
  EXPECT_TRUE(same_bits({model->states["h"], traced(x), model->forward(x)}, {x * 2, x * 3, x * 4}));
}

}  // namespace members_test
