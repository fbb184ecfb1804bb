// What real models do in forward, beyond calling their children.

#include <ATen/autocast_mode.h>

#include <numeric>

#include "support/checks.h"

namespace idioms_test {

using support::frozen;
using support::refuses;
using support::replayed;
using support::same_bits;
using support::trains_like_eager;
using support::wrap_lambda;

/// Replays twice, spoiling the first result, in case that is kept.
testing::AssertionResult replays(const std::function<Tensor(Tensor)>& body, const Tensor& x) {
  const auto traced = frozen(wrap_lambda(body).trace(bg::lazy_tensor(x.sizes(), x.options())));
  traced(x.clone()).detach().fill_(-1);
  return same_bits(traced(x.clone()), body(x.clone()));
}

TEST(Idioms, TracingLeavesTheModelAsItWas) {
  nn::Sequential model(nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Dropout(0.5));
  const Tensor x = torch::randn({8, 4});
  const auto versions = [&] {
    std::vector<int64_t> found{x._version()};
    for (const Tensor& tensor : model->parameters()) found.push_back(tensor._version());
    for (const Tensor& tensor : model->buffers()) found.push_back(tensor._version());
    return found;
  };
  const auto state = support::state_of(*model);
  const auto versions_before = versions();
  bg::wrap(model).trace(x).summary();
  EXPECT_TRUE(same_bits(state, support::state_of(*model)));
  EXPECT_EQ(versions(), versions_before);
  EXPECT_TRUE(model->is_training());
}

TEST(Idioms, HostDataIsKept) {
  const Tensor x = torch::randn(1000);
  const auto ramp = [] {
    std::vector<float> values(1000);
    std::iota(values.begin(), values.end(), 0.F);
    return values;
  };
  EXPECT_TRUE(
      replays([&](const Tensor& y) { return y + torch::from_blob(ramp().data(), {1000}); }, x));
  EXPECT_TRUE(
      replays([&](const Tensor&) { return torch::from_blob(ramp().data(), {1000}).clone(); }, x));
  EXPECT_TRUE(replays([&](const Tensor& y) { return y * torch::tensor(ramp()); }, x));
  EXPECT_TRUE(replays([&](const Tensor&) { return torch::tensor(ramp()); }, x));
  EXPECT_TRUE(
      replays([&](const Tensor& y) { return y + torch::tensor(std::vector<float>(1000)); }, x));
  EXPECT_TRUE(replays(
      [](const Tensor& y) {
        return y.index({torch::tensor({{1, 2}, {3, 4}})}) * torch::tensor(2.5);
      },
      x));
}

TEST(Idioms, WritesThroughAPointerAreKept) {
  EXPECT_TRUE(replays(
      [](Tensor y) {
        const Tensor table = torch::zeros({2, 2});
        auto cells = table.accessor<float, 2>();
        const Tensor row = table[1];
        for (int i = 0; i < 2; ++i) {
          cells[1][i] = 3.F + static_cast<float>(i);
          y = y + row;
        }
        return y;
      },
      torch::randn(2)));
  EXPECT_TRUE(replays(
      [](Tensor y) {
        float value = 0;
        const Tensor borrowed = torch::from_blob(&value, {1});
        for (int i = 0; i < 3; ++i) {
          value += 1;
          y = y * borrowed;
        }
        return y;
      },
      torch::randn(2)));
}

TEST(Idioms, OtherUsesOfAPointerAreRefused) {
  const Tensor x = bg::lazy_tensor({2});
  EXPECT_TRUE(refuses(
      [&] { wrap_lambda([](const Tensor& y) { return y * *y.data_ptr<float>(); }).trace(x); },
      {"Lambda (idioms_test.cpp:", "data pointer"}));
  EXPECT_TRUE(refuses(
      [&] { wrap_lambda([](const Tensor& y) { return y * y.is_alias_of(y + 1); }).trace(x); },
      {"Lambda (idioms_test.cpp:", "is_alias_of", "value.view({1})"}));
#if TORCH_VERSION_MINOR >= 16
  const auto put = [](const Tensor& y) {
    return y.view({1, -1}).clone().index_put_({0, 0}, y.sum());
  };
  EXPECT_TRUE(refuses([&] { wrap_lambda(put).trace(x); }, {"idioms_test.cpp:", "value.view({1})"}));
#endif
  const auto into_host = wrap_lambda([](const Tensor& y) {
    std::array<float, 2> host{};
    torch::from_blob(host.data(), {2}).copy_(y);
    return y * host[0];
  });
  EXPECT_TRUE(
      refuses([&] { replayed(into_host, torch::ones(2)); }, {"idioms_test.cpp:", "from_blob"}));
}

TEST(Idioms, ADiscardedWriteIsKept) {
  const auto body = [](const Tensor& x) {
    x.slice(0, 1, 3).exp_().mul_(2);
    return x + 1;
  };
  const Tensor x = torch::randn(4);
  const Tensor copy = x.clone();
  EXPECT_TRUE(same_bits(replayed(wrap_lambda(body), x), body(copy)));
  EXPECT_TRUE(same_bits(x, copy));
}

struct SelfUpdating : nn::Module {
  Tensor forward(const Tensor& x) {
    {
      const torch::NoGradGuard no_grad;
      weight.clamp_(-0.5, 0.5);
      average.lerp_(x.mean(0), 0.1);
    }
    weight.data().mul_(0.9);
    count.set_data(count + 1);
    return (x - average) * weight * count;
  }
  Tensor weight = register_parameter("weight", torch::randn(4));
  Tensor average = register_buffer("average", torch::zeros(4));
  Tensor count = register_buffer("count", torch::zeros(1));
};

TEST(Idioms, WritesToStateHappenOncePerReplay) {
  EXPECT_TRUE(trains_like_eager<SelfUpdating>(torch::randn({3, 4})));
}

struct Reshaping : nn::Module {
  Tensor forward(const Tensor& x) {
    buffer.unsqueeze_(0);
    return buffer.add_(x) * buffer.dim();
  }
  Tensor buffer = register_buffer("buffer", torch::ones(3));
};

TEST(Idioms, ABuffersShapeIsUnchangedByTracingEvenOnAnError) {
  const auto model = std::make_shared<Reshaping>();
  const auto net = bg::wrap(nn::Sequential(model));
  EXPECT_TRUE(refuses([&] { net.trace(torch::ones({2, 3})); },
                      {"0 (idioms_test.cpp:", "doesn't match the broadcast shape"}));
  net.trace(torch::ones(3));
  EXPECT_TRUE(same_bits(model->buffer, torch::ones(3)));
  Reshaping eager;
  for (int i = 0; i < 2; ++i)
    EXPECT_TRUE(same_bits(replayed(net, torch::ones(3)), eager.forward(torch::ones(3))));
}

class Autocast {
 public:
  Autocast() { at::autocast::set_autocast_enabled(at::kCPU, true); }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
  }
};

struct Modes : nn::Module {
  Tensor forward(const Tensor& x) {
    Tensor teacher;
    {
      const torch::InferenceMode inference;
      teacher = a(x);
    }
    Tensor low;
    {
      const Autocast autocast;
      low = b(b(x));
    }
    return a(low.to(torch::kFloat)) + teacher.clone();
  }
  nn::Linear a = register_module("a", nn::Linear(4, 4));
  nn::Linear b = register_module("b", nn::Linear(4, 4));
};

TEST(Idioms, ModesInsideForwardAreReplayed) {
  EXPECT_TRUE(trains_like_eager<Modes>(torch::randn({3, 4})));
}

TEST(Idioms, AnEditedTraceFollowsAutocastAroundIt) {
  nn::Linear model(4, 4);
  const Tensor x = torch::randn({3, 4});
  const auto traced = support::edited(bg::wrap(model).trace(x));
  const Autocast autocast;
  EXPECT_EQ(traced(x).dtype(), torch::kBFloat16);
  EXPECT_TRUE(same_bits(traced(x), model(x)));
}

TEST(Idioms, RequiresGradSetInsideForwardIsReplayed) {
  const auto traced = wrap_lambda([](const Tensor& x) {
                        return x * torch::ones(2, torch::requires_grad());
                      }).trace(torch::ones(2));
  EXPECT_TRUE(frozen(traced)(torch::ones(2)).requires_grad());
}

TEST(Idioms, ASparseConstantWorks) {
  const Tensor adjacency = torch::eye(3).to_sparse();
  EXPECT_TRUE(replays([&](const Tensor& x) { return torch::mm(adjacency, x).relu(); },
                      torch::randn({3, 2})));
}

TEST(Idioms, SeedingInsideForwardIsRefusedAndUndone) {
  const auto net = wrap_lambda([](const Tensor& x) {
    torch::manual_seed(123);
    return x + torch::rand(2);
  });
  const Tensor before = support::generator_state();
  EXPECT_TRUE(refuses([&] { replayed(net, torch::ones(2)); }, {"manual_seed"}));
  EXPECT_TRUE(same_bits(before, support::generator_state()));
}

TEST(Idioms, AnErrorOfAnyTypeLeavesTheThreadUsable) {
  EXPECT_THROW(wrap_lambda([](const Tensor&) -> Tensor { throw 42; }).trace(torch::ones(1)), int);
  try {
    wrap_lambda([](const Tensor&) -> Tensor {
      throw std::out_of_range("mine");
    }).trace(torch::ones(1));
    ADD_FAILURE();
  } catch (const bg::Error& error) {
    EXPECT_THAT(error.what(),
                testing::ContainsRegex("Lambda .idioms_test.cpp:[0-9]+. failed: mine"));
    EXPECT_THROW(std::rethrow_if_nested(error), std::out_of_range);
  }
  EXPECT_EQ(torch::ones(2).sum().item<float>(), 2);
}

TEST(Idioms, AnErrorAtReplayNamesTheBlock) {
  const auto net = bg::wrap(nn::Sequential(nn::Embedding(3, 2)));
  EXPECT_TRUE(
      refuses([&] { net(torch::tensor({7})); }, {"aten::embedding in 0", "index out of range"}));
  EXPECT_TRUE(refuses([&] { replayed(net, torch::tensor({7})); },
                      {"aten::embedding in 0", "index out of range"}));
}

}  // namespace idioms_test
