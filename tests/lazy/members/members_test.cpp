// Forward keeps things in members, and a trace puts them back.

#include "support/checks.h"

namespace members_test {

using support::calls_train_like_eager;
using support::refuses;
using support::same_bits;

struct Scaled : nn::Module {
  Tensor forward(const Tensor& x) { return drop(x * mask * temperature); }
  Tensor mask = torch::ones(2);
  double temperature = 1;
  nn::Dropout drop = register_module("drop", nn::Dropout(0.0));
};

TEST(Members, AnUnregisteredTensorIsReadLive) {
  const auto model = std::make_shared<Scaled>();
  const auto traced = support::frozen(bg::wrap(model).trace(torch::ones(2)));
  model->mask.fill_(3);
  EXPECT_TRUE(same_bits(traced(torch::ones(2)), torch::full({2}, 3.0)));
}

TEST(Members, AModuleIsPutBackHoweverItWasAllocated) {
  const std::shared_ptr<nn::Module> as_base(static_cast<nn::Module*>(new Scaled));
  for (const std::shared_ptr<Scaled>& model : {std::shared_ptr<Scaled>(std::make_unique<Scaled>()),
                                               std::dynamic_pointer_cast<Scaled>(as_base)}) {
    bg::wrap(model).trace_with([](Scaled& m, const Tensor& x) { return x * ++m.temperature; },
                               torch::ones(2));
    EXPECT_EQ(model->temperature, 1);
  }
}

struct Unregistering : nn::Module {
  Tensor forward(const Tensor& x) {
    alone[0]->eval();
    listed[0]->options.negative_slope(0.5);
    return listed[0](alone->forward(x));
  }
  nn::Sequential alone{nn::Dropout(1.0)};
  std::vector<nn::LeakyReLU> listed{nn::LeakyReLU()};
};

TEST(Members, AnUnregisteredModuleIsPutBackToo) {
  const auto model = std::make_shared<Unregistering>();
  bg::wrap(model).trace(torch::ones(2));
  EXPECT_TRUE(model->alone[0]->is_training());
  EXPECT_EQ(model->listed[0]->options.negative_slope(), 0.01);
}

struct Cache {
  Tensor keys = torch::zeros({8, 2});
  int64_t position = 0;
};

struct Decoding : nn::Module {
  Tensor forward(const Tensor& x) {
    own.keys[own.position++].copy_(x);
    shared->keys[shared->position++].copy_(x);
    return (own.keys + shared->keys).cumsum(0) * gain;
  }
  Tensor gain = register_parameter("gain", torch::ones(2));
  Cache own;
  std::shared_ptr<Cache> shared = std::make_shared<Cache>();
};

TEST(Members, AKeyCacheWithAPositionIsUntouchedByALazyTrace) {
  const auto model = std::make_shared<Decoding>();
  bg::wrap(model).trace(bg::lazy_tensor({2}));
  for (const Cache& cache : {model->own, *model->shared}) {
    EXPECT_EQ(cache.position, 0);
    EXPECT_TRUE(same_bits(cache.keys, torch::zeros({8, 2})));
  }
  EXPECT_TRUE(calls_train_like_eager<Decoding>(torch::randn(2)));
}

struct Tokenizing : nn::Module {
  Tokenizing() {
    for (int i = 0; i < 10'000; ++i) (*vocabulary)[std::to_string(i)] = i;
    for (auto& table : tables) {
      for (int i = 0; i < 200; ++i) table[i] = 1;
    }
  }
  Tensor forward(const Tensor& x) { return x * ++tables.back()[199] * calls.add_(1); }
  std::shared_ptr<std::map<std::string, int>> vocabulary =
      std::make_shared<std::map<std::string, int>>();
  std::array<std::map<int, double>, 12> tables;
  Tensor calls = register_buffer("calls", torch::zeros(1));
};

TEST(Members, AChangeIsSeenAmongThousandsOfBlocksBesideALargeVocabulary) {
  const auto model = std::make_shared<Tokenizing>();
  bg::wrap(model).trace(torch::ones(2));
  EXPECT_EQ(model->tables.back()[199], 2);
  EXPECT_EQ(model->calls.item<float>(), 1);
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

TEST(Members, AReplacedTensorOutsideTheModelIsNeverStale) {
  Tensor outside = torch::ones(2);
  const auto net = support::wrap_lambda([&](const Tensor& x) { return x * outside; });
  const auto traced = support::frozen(net.trace(torch::ones(2)));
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

TEST(Members, AStoredActivationIsRightInAndAfterAnEditedCall) {
  const Tensor x = torch::randn({3, 2});
  const auto loss = [](Variational& m, const Tensor& input) {
    const Tensor y = m.forward(input);
    return y + m.penalty();
  };
  const auto eager = support::seeded<Variational>();
  const auto expected = support::train(*eager, [&] { return loss(*eager, x); });

  auto model = support::seeded<Variational>();
  const auto together = support::edited(bg::wrap(model).trace_with(loss, x));
  EXPECT_FALSE(model->mean.defined());
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return together(x); })));

  model = support::seeded<Variational>();
  const auto apart = support::edited(bg::wrap(model).trace(x));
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
  EXPECT_TRUE(calls_train_like_eager<WeightNorm>(x));
  EXPECT_TRUE(calls_train_like_eager<Accumulating>(x));
  EXPECT_TRUE(calls_train_like_eager<Caching>(x));
  EXPECT_TRUE(calls_train_like_eager<Stepping>(x));
}

TEST(Members, TracingPutsTensorMembersBackEvenOnAnError) {
  const auto model = std::make_shared<Accumulating>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones(2);
  net.trace(x);
  EXPECT_TRUE(model->state.is_same(model->start));
  model->state = x;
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
