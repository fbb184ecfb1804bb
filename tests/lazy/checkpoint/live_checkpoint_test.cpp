// Checkpointing of a forward that runs for real, with C++ code between its ops.

#include "models/llama.h"
#include "models/moe.h"
#include "models/resnet.h"
#include "support/memory.h"
#include "support/training.h"

namespace live_checkpoint_test {

using support::held_by;
using support::refuses;
using support::same_bits;
using support::TensorMemory;

/// The first call cuts its regions as it goes, and later ones as a trace does.
template <class Model>
void expect_memory_of_a_replay(const std::shared_ptr<Model>& model,
                               const std::vector<std::string>& lists, const Tensor& x) {
  const auto net = bg::wrap(model);
  const int64_t plain = held_by([&] { return model->forward(x); });
  for (const std::string& list : lists) {
    for (const bg::Block& block : net[list].children())
      block.config().activation_checkpointing(true);
  }
  const auto step = [&](const auto& forward) {
    model->zero_grad();
    return TensorMemory::get().peak_of([&] { forward(x).sum().backward(); });
  };
  const int64_t first = step(net);
  const int64_t later = step(net);
  const auto traced = net.trace(x);
  const auto replayed = static_cast<double>(step(support::frozen(traced)));
  EXPECT_NEAR(first / replayed, 1, 0.03);
  EXPECT_NEAR(later / replayed, 1, 0.03);
  EXPECT_LT(held_by([&] { return net(x); }), plain * 2 / 3);
}

TEST(LiveCheckpoint, EveryCallTakesTheMemoryOfAReplay) {
  expect_memory_of_a_replay(std::make_shared<models::Gpt2Impl>(support::small_gpt(0.1, 6)), {"h"},
                            support::tokens(32, 32));
  // Its layers begin with ops that read no parameter.
  const models::LlamaConfig llama{50, 32, 96, 6, 4, 2};
  expect_memory_of_a_replay(std::make_shared<models::LlamaImpl>(llama), {"model.layers"},
                            support::tokens(32, 32));
  const models::ResNetConfig resnet{.depths = {2, 2, 1, 1}, .classes = 10};
  expect_memory_of_a_replay(std::make_shared<models::ResNetImpl>(resnet),
                            {"layer1", "layer2", "layer3", "layer4"}, torch::randn({4, 3, 64, 64}));
}

TEST(LiveCheckpoint, AMixtureOfExpertsTakesAnotherPathAtEveryStep) {
  const models::MoeConfig config{.width = 16, .experts = 12};
  const auto eager = support::seeded<models::MoeImpl>(config);
  const auto model = support::seeded<models::MoeImpl>(config);
  const auto net = bg::wrap(model);
  net["layers"].config().activation_checkpointing(true);
  const auto batch = [&](int64_t tokens) { return torch::randn({tokens, config.features}); };
  EXPECT_TRUE(same_bits(support::train(
                            *eager, [&] { return eager->forward(batch(4)); }, 8),
                        support::train(*model, [&] { return net(batch(4)); }, 8)));
  const Tensor x = batch(512);
  EXPECT_LT(10 * held_by([&] { return net(x); }), held_by([&] { return eager->forward(x); }));
}

struct Gained : nn::Module {
  Tensor gain = register_parameter("gain", torch::randn(1));
};
using Body = std::function<Tensor(Gained&, const Tensor&)>;

/// Two forwards and then their backward, on a small tensor and on a large one.
void expect_gradients_of_eager(const Body& body, const std::vector<int64_t>& sizes = {8, 40'000}) {
  for (const int64_t size : sizes) {
    const auto observe = [&](bool checkpointed) {
      const auto model = support::seeded<Gained>();
      const auto net = bg::wrap(model);
      net.config().activation_checkpointing(true);
      const auto call = [&] {
        const Tensor x = torch::randn(size);
        return (checkpointed ? net.call_with(body, x) : body(*model, x)).sum();
      };
      const Tensor first = call();
      const Tensor loss = first + call();
      loss.backward();
      return std::vector{loss, model->gain.grad()};
    };
    EXPECT_TRUE(same_bits(observe(false), observe(true))) << size << " elements";
  }
}

void round_in_place(const Tensor& tensor) {
  for (float& value : std::span(tensor.data_ptr<float>(), tensor.numel()))
    value = std::round(value);
}

struct RawSquare : torch::autograd::Function<RawSquare> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    Tensor y = torch::empty_like(x);
    const std::span in(x.data_ptr<float>(), x.numel());
    std::ranges::transform(in, y.data_ptr<float>(), [](float value) { return value * value; });
    return y;
  }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext* context,
                                      const std::vector<Tensor>& g) {
    return {g[0] * 2 * context->get_saved_variables()[0]};
  }
};

TEST(LiveCheckpoint, WritesThroughPointersAreNeverLost) {
  expect_gradients_of_eager([](Gained& m, const Tensor& x) {
    return RawSquare::apply((x * m.gain).sin()).add(1).cos() * m.gain;
  });
  // A straight-through estimator.
  expect_gradients_of_eager([](Gained& m, const Tensor& x) {
    const Tensor y = x * m.gain * 3;
    round_in_place(y);
    return (y + 0.5).sin();
  });
  // Eager's backward sees a change to what tanh saved, also if no op reads that again.
  expect_gradients_of_eager([](Gained& m, const Tensor& x) {
    const Tensor y = (x * m.gain).tanh();
    const Tensor z = y + 1;
    round_in_place(y);
    return z;
  });
  // The pointer is older than the ops that read the memory.
  expect_gradients_of_eager(
      [](Gained& m, const Tensor& x) {
        const Tensor mask = torch::zeros_like(x);
        auto items = mask.accessor<float, 1>();
        Tensor y = x * m.gain;
        for (int i = 0; i < 3; ++i) {
          items[i] = 1;
          y = (y + mask).sin();
        }
        return y;
      },
      {8});
}

TEST(LiveCheckpoint, BorrowedMemoryMayBeGoneByBackward) {
  expect_gradients_of_eager([](Gained& m, const Tensor& x) {
    std::vector<float> offsets(x.numel(), 2);
    const Tensor y = (x * m.gain + torch::from_blob(offsets.data(), x.sizes())).sin();
    std::ranges::fill(offsets, 7);
    return y;
  });
}

TEST(LiveCheckpoint, ALargeInputThatAPointerOverwritesIsRefusedAndAClonePasses) {
  const Tensor scratch = torch::zeros(40'000);
  const auto reusing = [&](bool cloned) -> Body {
    return [=](Gained& m, const Tensor& x) {
      std::ranges::fill(std::span(scratch.data_ptr<float>(), scratch.numel()), x[0].item<float>());
      const bg::ScopeGuard plain("plain", bg::BlockConfig().activation_checkpointing(false));
      const Tensor offset = cloned ? scratch.clone() : scratch;
      const bg::ScopeGuard region("region", bg::BlockConfig().activation_checkpointing(true));
      return (x * m.gain + offset).sin();
    };
  };
  EXPECT_TRUE(refuses([&] { expect_gradients_of_eager(reusing(false), {40'000}); },
                      {"region is recomputed from a tensor", "pass a clone"}));
  expect_gradients_of_eager(reusing(true), {40'000});
}

int counted_calls = 0;
#pragma GCC diagnostic ignored "-Wpedantic"  // The macro uses __COUNTER__.
TORCH_LIBRARY(live_checkpoint_test, library) {
  library.def("counted", [](const Tensor& x) { return x + ++counted_calls; });
}

TEST(LiveCheckpoint, ACustomOpRunsOnce) {
  const auto counted = c10::Dispatcher::singleton()
                           .findSchemaOrThrow("live_checkpoint_test::counted", "")
                           .typed<Tensor(const Tensor&)>();
  expect_gradients_of_eager([&](Gained& m, const Tensor& x) {
    counted_calls = 0;
    return counted.call(x * m.gain).sin();
  });
  EXPECT_EQ(counted_calls, 1);
}

TEST(LiveCheckpoint, SparseTensorsAndTangentsKeepWhatTheySaved) {
  expect_gradients_of_eager(
      [](Gained& m, const Tensor& x) {
        const Tensor adjacency = torch::eye(x.size(0)).flip(0).to_sparse();
        return torch::mm(adjacency, (x * m.gain).sin().unsqueeze(1)).cos();
      },
      {8});
  expect_gradients_of_eager([](Gained& m, const Tensor& x) {
    const auto level = static_cast<int64_t>(torch::autograd::forward_ad::enter_dual_level());
    const Tensor y = (torch::_make_dual(x, x.cos(), level) * m.gain).sin().exp();
    Tensor tangent = std::get<1>(torch::_unpack_dual(y, level));
    torch::autograd::forward_ad::exit_dual_level(level);
    return tangent;
  });
}

TEST(LiveCheckpoint, AGuardCheckpointsAlsoInACallThatIsNotWatched) {
  const auto net = bg::wrap(std::make_shared<Gained>());
  const auto body = [](Gained& m, const Tensor& x, bool checkpointed) {
    const Tensor y = x * m.gain;
    Tensor z;
    {
      const bg::ScopeGuard region("region",
                                  bg::BlockConfig().activation_checkpointing(checkpointed));
      z = (y + 1).sin().sin().sin().sin();
    }
    return y.add_(z);
  };
  const Tensor x = torch::randn(1024);
  const auto held = [&](bool checkpointed) {
    return held_by([&] { return net.call_with(body, x, checkpointed); }) / 4096;
  };
  EXPECT_EQ(held(false), 4);
  EXPECT_EQ(held(true), 1);
  const auto gradient = [&](bool checkpointed) {
    return torch::autograd::grad({net.call_with(body, x, checkpointed).sum()},
                                 {net["gain"].origin().tensor});
  };
  EXPECT_TRUE(same_bits(gradient(true), gradient(false)));
}

TEST(LiveCheckpoint, ReplaysAndOtherNetsMayRunInsideARegion) {
  torch::manual_seed(0);
  const nn::Sequential inner(nn::Linear(8, 8), nn::Dropout(0.5), nn::Tanh());
  const auto net = bg::wrap(inner);
  const auto traced = support::frozen(net.trace(torch::ones(8, torch::requires_grad()) * 1));
  for (const bool checkpointed : {false, true}) {
    if (checkpointed) net.config().activation_checkpointing(true);
    expect_gradients_of_eager(
        [&](Gained& m, const Tensor& x) { return traced(net((x * m.gain).sin()) * 1).sin(); }, {8});
  }
}

TEST(LiveCheckpoint, ALongRegionNeedsNoDeepStack) {
  expect_gradients_of_eager(
      [](Gained& m, const Tensor& x) {
        Tensor y = x;
        for (int step = 0; step < 40'000; ++step) y = -y;
        return (y * m.gain).sin();
      },
      {2});
}

}  // namespace live_checkpoint_test
