// net(...) runs forward itself, so whatever works in eager works through it.

#include <ATen/CPUGeneratorImpl.h>

#include <deque>
#include <future>
#include <thread>

#include "support/training.h"

namespace live_test {

using support::refuses;
using support::same_bits;
using support::wrap_lambda;

/// Runs `check` on a net without config, and on one that is checkpointed.
template <class Model, class Check>
void with_and_without_config(Check check) {
  for (const bool checkpointed : {false, true}) {
    SCOPED_TRACE(checkpointed ? "checkpointed" : "plain");
    const auto model = support::seeded<Model>();
    const auto net = bg::wrap(model);
    if (checkpointed) net.config().activation_checkpointing(true);
    check(*model, net);
  }
}

template <class Model>
void expect_training_like_eager(const Tensor& x) {
  const auto eager = support::seeded<Model>();
  const auto expected = support::train(*eager, [&] { return eager->forward(x); }, 6);
  with_and_without_config<Model>([&](Model& model, const auto& net) {
    EXPECT_TRUE(same_bits(expected, support::train(model, [&] { return net(x); }, 6)));
  });
}

struct Layer : nn::Module {
  nn::Linear fc = register_module("fc", nn::Linear(4, 4));
};

TEST(Live, RandomNumbersFromCppTakeEagersBranches) {
  // NOLINTBEGIN(concurrency-mt-unsafe,cert-msc*,misc-predictable-rand): as old models do.
  const auto body = [](const Tensor& x) { return std::rand() % 2 != 0 ? x + 1 : x; };
  const auto hundred_calls = [](const auto& forward) {
    std::srand(1);
    std::vector<Tensor> results(100);
    for (Tensor& result : results) result = forward(torch::zeros(1));
    return torch::cat(results);
  };
  // NOLINTEND(concurrency-mt-unsafe,cert-msc*,misc-predictable-rand)
  const Tensor expected = hundred_calls(body);
  EXPECT_NEAR(expected.mean().item<float>(), 0.5, 0.2);
  EXPECT_TRUE(same_bits(hundred_calls(wrap_lambda(body)), expected));
}

struct Routing : Layer {
  Tensor forward(const Tensor& x) {
    Tensor y = torch::dropout(fc(x).tanh(), 0.3, true);
    if (y.isinf().any().item<bool>() || torch::rand({1}).item<float>() < 0.4) return y;
    const Tensor rows = (y.sum(1) > 0).nonzero().squeeze(1);
    return y.clone().index_add_(0, rows, fc(y.index_select(0, rows)).sin()) +
           y.index({y > 0}).square().sum();
  }
};

struct Packed : nn::Module {
  Tensor forward(const Tensor& x) {
    namespace rnn = nn::utils::rnn;
    const auto packed = rnn::pack_padded_sequence(x, torch::tensor({2, 5, 3}), true, false);
    return std::get<0>(
        rnn::pad_packed_sequence(std::get<0>(lstm->forward_with_packed_input(packed))));
  }
  nn::LSTM lstm = register_module(
      "lstm", nn::LSTM(nn::LSTMOptions(4, 3).num_layers(2).dropout(0.2).bidirectional(true)));
};

TEST(Live, ShapesAndBranchesMayDependOnValues) {
  expect_training_like_eager<Routing>(torch::randn({6, 4}));
  expect_training_like_eager<Packed>(torch::randn({3, 5, 4}));
}

struct Potential : Layer {
  Tensor forward(const Tensor& positions) {
    const Tensor x = positions.detach().requires_grad_();
    const Tensor energy = fc(fc(x).tanh()).sigmoid().sum();
    return torch::autograd::grad({energy}, {x}, {}, true, true)[0] * energy;
  }
};

TEST(Live, ForwardMayTakeGradientsWhichAreThenDifferentiated) {
  expect_training_like_eager<Potential>(torch::randn({3, 4}));
}

struct Seeding : Layer {
  Tensor forward(const Tensor& x) {
    const Tensor noise = torch::randn({4}, at::make_generator<at::CPUGeneratorImpl>(++calls));
    torch::manual_seed(calls);
    at::globalContext().setUserEnabledMkldnn(false);
    const Tensor y = torch::gelu(fc(x * noise));
    at::globalContext().setUserEnabledMkldnn(true);
    return torch::dropout(y, 0.5, true).sin();
  }
  int calls = 0;
};

TEST(Live, ForwardMaySeedAndChooseKernels) {
  expect_training_like_eager<Seeding>(torch::randn({3, 4}));
}

TEST(Live, ArgumentsAndResultsArePassedAsInEager) {
  const auto net = bg::wrap(std::make_shared<Layer>());
  const auto take = [](Layer&, std::unique_ptr<Tensor> owned, std::deque<Tensor>& cache,
                       int* count) {
    cache.push_back(*owned * ++*count);
    return owned;
  };
  std::deque<Tensor> cache;
  int count = 0;
  const Tensor x = torch::ones(2);
  for (int call = 0; call < 3; ++call)
    EXPECT_TRUE(net.call_with(take, std::make_unique<Tensor>(x), cache, &count)->is_same(x));
  EXPECT_TRUE(same_bits({cache.begin(), cache.end()}, {x, x * 2, x * 3}));
  net.call_with([&](Layer&) { count = 0; });
  EXPECT_EQ(count, 0);
  // A trace lets a constant be passed for a reference, and so must a call.
  EXPECT_TRUE(same_bits(net.call_with([](Layer&, Tensor& t) { return t = t * 2; }, x), x * 2));
}

struct Serving : Layer {
  Tensor forward(const Tensor& x) {
    const std::scoped_lock lock(mutex);
    return fc(x).tanh();
  }
  std::atomic<int64_t> requests = 0;
  std::mutex mutex;
};

TEST(Live, ThreadsLoseNoCountAndLeaveNoMutexLocked) {
  const Tensor x = torch::randn({2, 4});
  with_and_without_config<Serving>([&](Serving& model, const auto& net) {
    const Tensor expected = torch::autograd::grad({model.forward(x).sum()}, {model.fc->weight})[0];
    const auto serve = [&] {
      for (int i = 0; i < 300; ++i) {
        ++model.requests;
        ASSERT_TRUE(
            same_bits(torch::autograd::grad({net(x).sum()}, {model.fc->weight})[0], expected));
      }
    };
    std::unique_lock held(model.mutex);
    std::array threads{std::thread(serve), std::thread(serve)};
    while (model.requests < 2) std::this_thread::yield();
    held.unlock();
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(model.requests, 600);
    EXPECT_TRUE(held.try_lock());
  });
}

TEST(Live, WithoutConfigOnlyTheFirstCallIsIntercepted) {
  struct Stepped : Layer {
    Tensor forward(const Tensor& x) {
      intercepted.push_back(
          c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::DeferredInit));
      EXPECT_FALSE(bg::is_lazy_mode() || bg::is_lazy(x));
      return fc(x);
    }
    int64_t step = 0;
    std::vector<bool> intercepted;
  };
  const auto model = std::make_shared<Stepped>();
  const auto net = bg::wrap(model);
  for (model->step = 1; model->step < 5; ++model->step) net(torch::ones({model->step, 4}));
  EXPECT_THAT(model->intercepted, testing::ElementsAre(true, false, false, false));
  EXPECT_EQ(net.cache_size(), 1);
  net.set_cache_capacity(0);
  net(torch::ones(4));
  EXPECT_EQ(net.cache_size(), 0);
}

TEST(Live, BuildersRunOnceACallInTheirScope) {
  const auto model = std::make_shared<Layer>();
  const auto net = bg::wrap(model);
  const Tensor mask = torch::eye(4);
  int builds = 0;
  net["fc.weight"].set_lazy_origin_builder([&](const Tensor& weight) {
    ++builds;
    EXPECT_EQ(bg::current_scope()->path(), "fc.weight");
    return weight * mask;
  });
  const auto twice = [&](Layer& m, const Tensor& x) {
    const Tensor y = m.fc(m.fc(x).tanh());
    return y + net["fc.weight"].lazy_origin().sum();
  };
  const Tensor x = torch::randn({2, 4});
  const auto observe = [&](const Tensor& y) {
    return std::vector{y, torch::autograd::grad({y.sum()}, {model->fc->weight})[0]};
  };
  const auto expected = observe(support::frozen(net.trace_with(twice, x))(x));
  for (const bool checkpointed : {false, false, true, true}) {
    net.config().activation_checkpointing(checkpointed);
    EXPECT_TRUE(same_bits(observe(net.call_with(twice, x)), expected));
  }
  EXPECT_EQ(builds, 7);
  EXPECT_TRUE(same_bits(expected[1], expected[1] * mask));

  const auto outer = wrap_lambda([&](const Tensor& input) { return net.call_with(twice, input); });
  for (int call = 0; call < 2; ++call) EXPECT_TRUE(same_bits(observe(outer(x)), expected));
  model->register_module("late", nn::ReLU());
  EXPECT_TRUE(refuses([&] { net.call_with(twice, x); }, {"Wrap the model again"}));
}

TEST(Live, GuardsAndContextsEnterScopes) {
  const auto net = bg::wrap(std::make_shared<Layer>());
  net["fc"].config().stage_id(3);
  for (int call = 0; call < 2; ++call) {
    net.call_with([](Layer& m) {
      EXPECT_EQ(bg::current_scope()->class_name(), "Layer");
      const bg::ScopeGuard module(*m.fc);
      const bg::ScopeGuard region("part");
      EXPECT_EQ(bg::current_scope()->path(), "fc.part");
      EXPECT_EQ(bg::current_scope()->stage_id(), 3);
    });
    EXPECT_EQ(bg::current_scope(), nullptr);
  }
}

struct Picky : Layer {
  Tensor forward(const Tensor& x) {
    if (fussy) throw std::domain_error("too fussy");
    return fc(x);
  }
  bool fussy = false;
};

TEST(Live, AnErrorNamesTheBlockAndTheLineAndNestsTheOriginal) {
  nn::Sequential model;
  std::vector<std::shared_ptr<Picky>> layers;
  for (int i = 0; i < 5; ++i) model->push_back(layers.emplace_back(std::make_shared<Picky>()));
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones({2, 4});
  const Tensor weight = std::exchange(layers[3]->fc->weight, torch::ones({4, 5}));
  EXPECT_TRUE(refuses([&] { net(torch::ones({2, 3})); },
                      {"aten::addmm in 0.fc (live_test.cpp:", "cannot be multiplied"}));
  layers[3]->fc->weight = weight;
  net(x);

  // From here on no op is watched, and the block is told from the stack alone.
  for (const int wrong : {2, 0, 4, 1}) {
    layers[wrong]->fussy = true;
    EXPECT_TRUE(
        refuses([&] { net(x); }, {c10::str("probably ", wrong, " (live_test.cpp:"), "too fussy"}));
    layers[wrong]->fussy = false;
    layers[wrong]->to(torch::kDouble);
    EXPECT_TRUE(
        refuses([&] { net(x); }, {c10::str("probably ", wrong, ".fc (live_test.cpp:"), "dtype"}));
    layers[wrong]->to(torch::kFloat);
  }
  layers[2]->fussy = true;
  try {
    net(x);
    ADD_FAILURE();
  } catch (const bg::Error& error) {
    EXPECT_THROW(std::rethrow_if_nested(error), std::domain_error);
  }
  EXPECT_EQ(bg::current_scope(), nullptr);
  EXPECT_THROW(net.call_with([](auto&) { C10_THROW_ERROR(OutOfMemoryError, "full"); }),
               c10::OutOfMemoryError);
}

TEST(Live, ATraceKeepsCallsOnOtherThreadsOut) {
  struct Storing : Layer {
    Tensor forward(const Tensor& x) {
      const Tensor seen = std::exchange(last, fc(x));
      if (bg::is_lazy_mode()) during_trace();
      return seen.defined() && !bg::is_lazy_mode() ? seen + 0 : last;
    }
    Tensor last;
    std::function<void()> during_trace;
  };
  const auto model = std::make_shared<Storing>();
  const Tensor x = torch::ones({1, 4});
  std::future<Tensor> call;
  model->during_trace = [&] {
    call = std::async(std::launch::async, [&] { return bg::wrap(model)(x); });
    EXPECT_EQ(call.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  };
  const auto net = bg::wrap(model);
  net.trace(x);
  EXPECT_TRUE(same_bits(call.get(), model->fc(x)));
  EXPECT_TRUE(refuses([&] { net.call_with([&](Storing&) { net.trace(x); }); },
                      {"inside a call of the same model"}));
}

}  // namespace live_test
