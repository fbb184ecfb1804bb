#include <fstream>
#include <future>
#include <thread>

#include "models/bert.h"
#include "models/decoding.h"
#include "models/moe.h"
#include "models/resnet.h"
#include "support/inference.h"
#include "support/logs.h"
#include "support/memory.h"

namespace serving_test {

using support::near;
using support::refuses;
using support::same_bits;
using support::TensorMemory;

class Serving : public testing::Test {
  torch::NoGradGuard no_grad_;
};

const models::LlamaConfig kLlama{200, 64, 96, 2, 4, 2};

TEST_F(Serving, AnyShapeRunsFromSeveralThreads) {
  models::Bert bert(models::BertConfig{100, 64, 48, 96, 2, 4});
  models::ResNet resnet(models::ResNetConfig{.depths = {1, 1, 1, 1}, .classes = 10});
  support::unsettle(*bert);
  support::unsettle(*resnet);
  const auto embed = bg::optimize_for_inference(bg::wrap(bert));
  const auto classify = bg::optimize_for_inference(bg::wrap(resnet));
  std::vector<std::jthread> threads;
  for (int64_t t = 1; t <= 3; ++t) {
    threads.emplace_back([&, t] {
      for (const int64_t length : {1, 9, 33}) {
        const Tensor tokens = torch::randint(100, {t, length + t}, torch::kLong);
        const Tensor image = torch::randn({t, 3, 30 + length, 64});
        EXPECT_TRUE(near(embed(tokens), bert(tokens)));
        EXPECT_TRUE(near(classify(image), resnet(image)));
        EXPECT_FALSE(classify(image).requires_grad());
      }
    });
  }
}

TEST_F(Serving, MemoryStaysBoundedAndHoldsNoCopyOfTheWeights) {
  nn::Sequential model(nn::Linear(1024, 1024), nn::GELU(), nn::Linear(1024, 1024));
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  const int64_t peak = TensorMemory::get().peak_of([&] {
    for (int64_t rows = 1; rows <= 64; ++rows) fast(torch::ones({rows, 1024}));
  });
  EXPECT_LT(peak, 10 * 64 * 1024 * sizeof(float));
}

TEST_F(Serving, ResultsThatForwardDropsAreNeverStored) {
  nn::Sequential model(nn::Conv2d(1, 64, 1), nn::BatchNorm2d(64), nn::ReLU(), nn::Tanh());
  model->eval();
  const Tensor x = torch::randn({1, 1, 64, 64});
  const auto size = static_cast<int64_t>(64 * x.nbytes());
  EXPECT_GE(TensorMemory::get().peak_of([&] { model->forward(x); }), 2 * size);
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  EXPECT_LT(TensorMemory::get().peak_of([&] { fast(x); }), size * 1.1);
}

TEST_F(Serving, EachKindOfKeyCacheGivesTheLogitsOfTheWholeSequence) {
  using Kind = models::KeyCache::Kind;
  models::Llama model(kLlama);
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  const Tensor tokens = torch::randint(200, {2, 12}, torch::kLong);
  const Tensor logits = model(tokens);
  for (const Kind kind : {Kind::kGrowing, Kind::kIndexed, Kind::kMasked}) {
    models::KeyCache cache(kind, 16);
    for (int64_t begin = 0, end = 8; end <= 12; begin = end++) {
      EXPECT_TRUE(near(fast.call_with(models::decode, tokens.slice(1, begin, end), cache),
                       logits.select(1, end - 1).contiguous()));
    }
  }
}

struct Stateful : nn::Module {
  Tensor forward(const Tensor& x) {
    hidden = fc(x).relu_();
    if (++calls % 2 == 0) hidden = hidden.index({hidden > 0});
    return hidden.sum() * calls;
  }
  nn::Linear fc = register_module("fc", nn::Linear(4, 4));
  Tensor hidden;
  int calls = 0;
};

TEST_F(Serving, WhatNoStaticGraphHoldsGivesEagersResults) {
  const auto model = support::seeded<Stateful>();
  const auto eager = support::seeded<Stateful>();
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  for (int call = 0; call < 4; ++call) {
    const Tensor x = torch::randn({8, 4});
    EXPECT_TRUE(near(fast(x), eager->forward(x)));
    EXPECT_TRUE(near(model->hidden, eager->hidden));
  }
  models::Moe moe(models::MoeConfig{});
  moe->eval();
  const Tensor x = torch::randn({50, models::MoeConfig{}.features});
  EXPECT_TRUE(near(bg::optimize_for_inference(bg::wrap(moe))(x), moe(x)));
}

TEST_F(Serving, ForwardCannotTellThatAResultIsPending) {
  using Use = std::function<Tensor(nn::LinearImpl&, Tensor&, Tensor)>;
  const std::vector<Use> uses{
      [](auto&, auto&, Tensor y) { return torch::tensor(y.const_data_ptr<float>()[5]); },
      [](auto&, auto&, Tensor y) {
        return torch::tensor(static_cast<const float*>(y.storage().data())[5]);
      },
      [](auto&, auto&, Tensor y) { return y.data().clone(); },
      [](auto&, auto&, Tensor y) { return std::async([&] { return y * 2; }).get(); },
      [](auto&, auto&, Tensor y) {
        return torch::tensor(static_cast<float>(y.relu_().tanh_()._version()));
      },
      [](auto&, auto& x, Tensor y) { return y.set_data(x), y + 1; },
      [](auto&, auto& x, Tensor y) { return x.set_data(y), x + 1; },
      [](auto&, auto& x, Tensor y) {
        std::thread([&] { x.set_data(std::exchange(y, {})); }).join();
        return x + 1;
      },
      [](auto& layer, auto&, Tensor y) {
        std::thread([&] { layer.weight.data().zero_(); }).join();
        return y;
      },
      [](auto& layer, auto& x, const Tensor&) {
        auto* weights = layer.weight.template data_ptr<float>();
        const Tensor before = layer.forward(x);
        weights[1] = 9;
        return before + layer.forward(x);
      },
      [](auto&, auto& x, Tensor y) { return x.template data_ptr<float>()[0] = 9, y; },
      [](auto& layer, auto&, Tensor y) { return layer.weight.zero_(), layer.bias.zero_(), y; },
      [](auto& layer, auto&, Tensor y) {
        return layer.weight.template data_ptr<float>()[0] = 9, y;
      },
      [](auto& layer, auto&, Tensor y) {
        Tensor later = layer.forward(y);
        y.data_ptr<float>()[0] = 9;
        return later;
      },
      [](auto&, auto&, Tensor y) {
        for (int i = 0; i < 20'000; ++i) y = y * 1.0;
        return y;
      },
      [](auto& layer, auto&, Tensor y) {
        const torch::AutoGradMode grad(true);
        y.requires_grad_();
        return torch::autograd::grad({layer.forward(y).tanh().sum()}, {y})[0];
      }};
  for (size_t i = 0; i < uses.size(); ++i) {
    const auto call = [&](nn::LinearImpl& layer) {
      Tensor x = torch::linspace(-1, 1, 32).view({8, 4}).clone();
      return uses[i](layer, x, layer.forward(x));
    };
    const auto fast = bg::optimize_for_inference(bg::wrap(support::seeded<nn::LinearImpl>(4, 4)));
    EXPECT_TRUE(near(fast.call_with(call), call(*support::seeded<nn::LinearImpl>(4, 4)))) << i;
  }
}

TEST_F(Serving, EveryWriteToAWeightIsSeen) {
  nn::Sequential model(nn::Conv2d(16, 16, 3), nn::Linear(18, 64));
  const auto net = bg::wrap(model);
  const auto first = bg::optimize_for_inference(net);
  const auto second = bg::optimize_for_inference(net, {.weights = torch::kInt8});
  const Tensor x = torch::randn({1, 16, 20, 20});
  for (const auto& write : std::vector<std::function<void(Tensor&)>>{
           [](Tensor&) {}, [](Tensor& w) { w.neg_(); }, [](Tensor& w) { w.data().mul_(3); },
           [](Tensor& w) { w.set_data(w * -2); }, [](Tensor& w) { w._lazy_clone(); },
           [](Tensor& w) { w.mul_(2)._lazy_clone(); },
           [](Tensor& w) { w.data_ptr<float>()[0] += 4; }}) {
    for (Tensor& parameter : model->parameters()) write(parameter);
    const Tensor ours = first(x);
    const Tensor smaller = second(x);
    EXPECT_TRUE(near(ours, model->forward(x)));
    EXPECT_TRUE(near(smaller, ours, 2e-2));
  }
}

TEST_F(Serving, AWriteThroughAnOldPointerIsSeen) {
  nn::Sequential model(nn::Conv2d(16, 16, 3), nn::Linear(18, 64));
  std::vector<std::span<float>> weights;
  for (const Tensor& each : model->parameters())
    weights.emplace_back(each.data_ptr<float>(), each.numel());
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  const auto smaller = bg::optimize_for_inference(bg::wrap(model), {.weights = torch::kInt8});
  const Tensor x = torch::randn({1, 16, 20, 20});
  for (int round = 0; round < 3; ++round) {
    for (const std::span<float> each : weights) each[5] += 3;
    EXPECT_TRUE(near(fast(x), model->forward(x)));
    for (const std::span<float> each : weights) std::ranges::reverse(each);
    EXPECT_TRUE(near(smaller(x), model->forward(x), 3e-2));
  }
}

/// Returns the kernel of each node of `profile` but the views.
std::vector<std::string> kernels_of(const bg::Profile& profile) {
  std::vector<std::string> kernels;
  for (const bg::Node& node : profile.graph().nodes())
    kernels.emplace_back(profile.kernel(node.id()));
  std::erase(kernels, "view");
  return kernels;
}

TEST_F(Serving, AProfileSaysWhichKernelRanAlsoForInferenceTensorsWithTheirChannelsLast) {
  const c10::InferenceMode inference;
  nn::Sequential model(nn::Conv2d(3, 32, 3), nn::ReLU(),
                       nn::MaxPool2d(nn::MaxPool2dOptions(2).ceil_mode(true)),
                       nn::Linear(nn::LinearOptions(19, 200).bias(false)));
  const auto fast = bg::optimize_for_inference(bg::wrap(model), {.weights = torch::kInt8});
  const Tensor x = torch::randn({1, 40, 40, 3}).permute({0, 3, 1, 2});
  const bg::Profile profile = fast.profile(x);
  EXPECT_THAT(kernels_of(profile),
              testing::ElementsAre("convolution", "fused into convolution",
                                   "libtorch, since it has ceil_mode", "linear, int8"));
  EXPECT_GT(profile.seconds("0"), 0);
  EXPECT_THAT(c10::str(profile),
              testing::HasSubstr("2, aten::max_pool2d: libtorch, since it has ceil_mode"));
  const support::Scratch scratch;
  bg::draw(profile.graph(), scratch / "a.html", {.profile = profile});
  EXPECT_THAT((std::ostringstream() << std::ifstream(scratch / "a.html").rdbuf()).str(),
              testing::HasSubstr("fused into convolution"));
}

TEST_F(Serving, TheScoresOfAttentionByHandAreNeverStored) {
  const Tensor x = torch::randn({1, 4, 512, 16});
  const auto attend = [&](auto&&...) {
    const Tensor scores = x.matmul(x.transpose(2, 3)) * 0.25;
    const Tensor weights = scores.softmax(-1);
    return weights.matmul(x);
  };
  const auto fast = bg::optimize_for_inference(bg::wrap(nn::Identity()));
  EXPECT_LT(TensorMemory::get().peak_of([&] { fast.call_with(attend); }),
            512 * 512 * sizeof(float));
  EXPECT_TRUE(near(fast.call_with(attend), attend()));
}

TEST_F(Serving, AnOptionThatDoesNothingSaysSo) {
  const auto warnings = [](const auto& model, const bg::InferenceOptions& options) {
    return support::logged_by([&] { bg::optimize_for_inference(bg::wrap(model), options); });
  };
  EXPECT_THAT(warnings(nn::Conv2d(8, 8, 3), {torch::kInt8}), testing::HasSubstr("hold 0%"));
  EXPECT_THAT(warnings(nn::LSTM(8, 8), {torch::kBFloat16}), testing::HasSubstr("hold 0%"));
  EXPECT_THAT(warnings(nn::Linear(8, 8), {.full_precision = {"weight"}}),
              testing::HasSubstr("does nothing"));
  EXPECT_EQ(warnings(nn::Linear(8, 8), {torch::kInt8}), "");
}

TEST_F(Serving, SmallerWeightsLeaveOutChosenBlocks) {
  nn::Sequential model(nn::Linear(64, 64), nn::Linear(64, 64));
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({3, 64});
  const auto fast =
      bg::optimize_for_inference(net, {.weights = torch::kInt8, .full_precision = {"1"}});
  for (const size_t i : {0, 1}) {
    const auto layer = [&](nn::SequentialImpl& all) {
      return all[i]->as<nn::Linear>()->forward(x);
    };
    EXPECT_EQ(static_cast<bool>(near(fast.call_with(layer), layer(*model))), i == 1);
  }
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(net, {torch::kHalf}); }, {"Half", "kInt8"}));
  EXPECT_TRUE(
      refuses([&] { bg::optimize_for_inference(net, {torch::kInt8, {"head"}}); }, {"head"}));
}

TEST_F(Serving, ADeferredModelIsLoadedStraightIntoItsSmallerForm) {
  const auto construct = [] {
    models::Llama llama(models::LlamaConfig{200, 128, 256, 8, 4, 2});
    llama->lm_head->weight = llama->model->embed_tokens->weight;
    return llama;
  };
  const support::Scratch scratch;
  models::Llama eager = construct();
  bg::save_weights(bg::wrap(eager), scratch / "a.safetensors");
  const auto size = static_cast<double>(std::filesystem::file_size(scratch / "a.safetensors"));
  const Tensor tokens = torch::randint(200, {2, 9}, torch::kLong);
  for (const auto& [dtype, share] :
       {std::pair{torch::kFloat, 1.1}, {torch::kBFloat16, 0.6}, {torch::kInt8, 0.35}}) {
    const auto net = bg::wrap(bg::defer(construct));
    const auto fast = bg::optimize_for_inference(net, {.weights = dtype});
    EXPECT_TRUE(refuses([&] { fast(tokens); }, {"deferred", "load_weights"}));
    EXPECT_LT(TensorMemory::get().peak_of([&] { fast.load_weights(scratch / "a.safetensors"); }),
              size * share);
    bg::materialize(net);
    const double tolerance = dtype == torch::kFloat ? 1e-4 : 5e-2;
    EXPECT_TRUE(near(fast(tokens), eager(tokens), tolerance));
    const auto other_use = [](models::LlamaImpl& llama) {
      return llama.lm_head->weight.t().slice(1, 3).abs();
    };
    EXPECT_TRUE(near(fast.call_with(other_use), other_use(*eager), tolerance));
    const auto squares = [](models::LlamaImpl& llama) {
      const Tensor y = llama.lm_head(llama.lm_head->weight);
      return y * y;
    };
    EXPECT_TRUE(near(fast.call_with(squares), squares(*eager), tolerance));
    if (dtype == torch::kFloat) continue;
    EXPECT_TRUE(refuses([&] { net(tokens); }, {"stores it smaller", "load_weights"}));
    bg::load_weights(net, scratch / "a.safetensors");
    EXPECT_TRUE(same_bits(net(tokens), eager(tokens)));
  }
}

TEST_F(Serving, AnErrorNamesItsBlockAndTheLogSaysWhatLibtorchRuns) {
  nn::Sequential model(nn::ConvTranspose2d(nn::ConvTranspose2dOptions(4, 4, 3).groups(2)),
                       nn::Linear(7, 2));
  const auto fast = bg::optimize_for_inference(bg::wrap(model));
  EXPECT_TRUE(refuses([&] { fast(torch::ones({1, 4, 6, 6})); },
                      {"forward: 1 failed", "cannot be multiplied"}));
  const Tensor x = torch::randn({1, 4, 5, 5});
  bg::set_log_level(bg::LogLevel::kPhases);
  EXPECT_THAT(support::logged_by([&] { EXPECT_TRUE(near(fast(x), model->forward(x))); }),
              testing::HasSubstr("aten::conv_transpose2d runs in libtorch, since it has groups"));
  bg::set_log_level(bg::LogLevel::kWarnings);
  const c10::InferenceMode inference;
  EXPECT_TRUE(near(fast(x.clone()), model->forward(x)));
}

}  // namespace serving_test
