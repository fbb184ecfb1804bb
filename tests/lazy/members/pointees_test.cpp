// State behind a member: in a shared object, a string or a map.

#include "support/checks.h"

namespace pointees_test {

using support::refuses;
using support::same_bits;

struct Options {
  double scale = 1;
  std::vector<double> shifts{0, 0};
};

struct Configured : nn::Module {
  Tensor forward(const Tensor& x) {
    const double named = activation.ends_with("relu") ? 1 : 2;
    return x * (made->scale * adopted->scale * named * sorted["e"] * hashed["e"]->scale) *
               masks["causal"] +
           made->shifts[1];
  }
  std::shared_ptr<Options> made = std::make_shared<Options>();
  std::shared_ptr<Options> adopted = std::make_unique<Options>();
  std::string activation = "torch::nn::functional::relu";
  std::map<std::string, double> sorted{{"a", 0}, {"b", 0}, {"c", 0}, {"d", 0}, {"e", 1}};
  std::unordered_map<std::string, std::shared_ptr<Options>> hashed{
      {"a", nullptr}, {"e", std::make_shared<Options>()}, {"z", nullptr}};
  std::map<std::string, Tensor> masks{{"causal", torch::ones(2)}};
};

TEST(Pointees, AChangeBehindAMemberIsNeverStale) {
  const Tensor x = torch::ones(2);
  const std::vector<std::function<void(Configured&)>> changes{
      [](Configured& m) { m.made->scale = 2; },
      [](Configured& m) { m.made->shifts[1] = 1; },
      [](Configured& m) { m.adopted->scale = 2; },
      [](Configured& m) { m.activation.replace(m.activation.size() - 4, 4, "gelu"); },
      [](Configured& m) { m.sorted["e"] = 2; },
      [](Configured& m) { m.hashed["e"]->scale = 2; },
      [](Configured& m) { m.masks["causal"] = torch::full({2}, 2.0); }};
  for (size_t i = 0; i < changes.size(); ++i) {
    const auto model = std::make_shared<Configured>();
    const Tensor kept = model->masks["causal"];
    const auto net = bg::wrap(model);
    const auto traced = net.trace(x);
    EXPECT_TRUE(same_bits({net(x), net(x), traced(x)}, {x, x, x}));
    EXPECT_EQ(net.cache_size(), 1);
    changes[i](*model);
    EXPECT_TRUE(same_bits({net(x), traced(x)}, {x * 2, x * 2})) << "change " << i;
    EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(traced); }, {"Configured has changed"}));
  }
}

struct Switched : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = steps.back().forward(first.forward(x));
    return enabled[69] ? y : y * 2;
  }
  std::vector<bool> enabled = std::vector<bool>(70, true);
  nn::AnyModule first{nn::Dropout(1.0)};
  std::vector<nn::AnyModule> steps{nn::AnyModule(nn::LeakyReLU())};
};

TEST(Pointees, BitsAndUnregisteredAnyModulesAreWatched) {
  const Tensor x = torch::full({2}, -1.0);
  const auto model = std::make_shared<Switched>();
  const auto net = bg::wrap(model);
  const std::vector<std::function<void()>> changes{
      [&] { model->first.ptr()->eval(); }, [&] { model->enabled[69] = false; },
      [&] { model->steps[0].get<nn::LeakyReLU>()->options.negative_slope(0.5); }};
  for (const auto& change : changes) {
    const auto traced = net.trace(x);
    const Tensor before = traced(x);
    change();
    EXPECT_FALSE(same_bits(traced(x), before));
    EXPECT_TRUE(same_bits(traced(x), model->forward(x)));
  }
}

struct Cache {
  Tensor keys = torch::zeros({8, 2});
  int64_t position = 0;
};

struct Decoding : nn::Module {
  Tensor forward(const Tensor& x) {
    cache->keys[cache->position++].copy_(x);
    return cache->keys.cumsum(0) * gain;
  }
  Tensor gain = register_parameter("gain", torch::ones(2));
  std::shared_ptr<Cache> cache = std::make_shared<Cache>();
};

TEST(Pointees, APositionInASharedCacheAdvancesAsInEager) {
  const Tensor x = torch::randn(2);
  EXPECT_TRUE(support::trains_like_eager<Decoding>(x));
}

TEST(Pointees, AnotherHolderOfASharedObjectIsNoChange) {
  const auto model = std::make_shared<Configured>();
  const auto net = bg::wrap(model);
  const auto traced = net.trace(torch::ones(2));
  const std::shared_ptr<Options> held = model->made;
  const std::weak_ptr<Options> watched = model->adopted;
  EXPECT_NO_THROW(bg::optimize_for_inference(traced));
}

struct Tokenizing : nn::Module {
  Tokenizing() {
    for (int i = 0; i < 10'000; ++i) (*vocabulary)[std::to_string(i)] = i;
    for (auto& table : tables) {
      for (int i = 0; i < 200; ++i) table[i] = 1;
    }
  }
  Tensor forward(const Tensor& x) { return x * tables.back()[199]; }
  std::shared_ptr<std::map<std::string, int>> vocabulary =
      std::make_shared<std::map<std::string, int>>();
  std::array<std::map<int, double>, 12> tables;
};

TEST(Pointees, ThousandsOfBlocksAreWatchedBesideALargeVocabulary) {
  const auto model = std::make_shared<Tokenizing>();
  const auto traced = bg::wrap(model).trace(torch::ones(2));
  model->tables.back()[199] = 3;
  EXPECT_TRUE(same_bits(traced(torch::ones(2)), torch::full({2}, 3.0)));
}

}  // namespace pointees_test
