#include <ATen/CPUGeneratorImpl.h>

#include "models/gpt2.h"
#include "support/checks.h"

namespace deferred_test {

using support::refuses;
using support::same_bits;
using support::state_of;

const models::Gpt2Config kSmall{
    .vocabulary = 50, .context = 8, .width = 12, .layers = 4, .heads = 2};

/// Compares a deferred construction with an eager one, the generator included.
template <class Construct>
testing::AssertionResult builds_like_eager(Construct construct) {
  torch::manual_seed(3);
  auto eager = construct();
  const auto expected = state_of(*eager);
  torch::manual_seed(3);
  auto model = bg::defer(construct);
  if (!same_bits(expected[0], support::generator_state()))
    return testing::AssertionFailure() << "the generator differs";
  if (!bg::is_lazy(model->parameters().at(0))) return testing::AssertionFailure() << "it has data";
  bg::materialize(bg::wrap(model));
  return same_bits(expected, state_of(*model));
}

struct Varied : nn::Module {
  Varied() {
    const auto add = [&](const Tensor& tensor) {
      return register_parameter(std::to_string(parameters().size()), tensor);
    };
    add(torch::randn({5, 7}) * 0.1);
    add(torch::randn(3));
    add(torch::rand({4, 5}, torch::kDouble));
    add(torch::randn(17, torch::kDouble));
    nn::init::orthogonal_(add(torch::empty({6, 6})));
    nn::init::normal_(add(torch::empty({8, 8})).t());
    add(torch::empty(40).uniform_(-0.9, 0.9).erfinv_());
    add(torch::tensor(std::vector<float>{1, 2, 3}));
    add(torch::full({2}, torch::rand(1).item<double>()));
    add(torch::randn(20, at::detail::createCPUGenerator(5)));
    register_buffer("order", torch::randperm(9));
    const Tensor table = register_buffer("table", torch::zeros({2, 2}));
    table.accessor<float, 2>()[1][0] = 4;
    std::vector<float> host{5, 6};
    register_buffer("host", torch::from_blob(host.data(), {2}) + torch::ones(2));
    add(torch::rand(3));
  }
};

TEST(Deferred, MaterializesBitEqualToEagerConstruction) {
  EXPECT_TRUE(builds_like_eager([] { return models::Gpt2(kSmall); }));
  EXPECT_TRUE(builds_like_eager([] { return std::make_shared<Varied>(); }));
  EXPECT_TRUE(builds_like_eager(
      [] { return nn::Transformer(nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(8)); }));
  EXPECT_TRUE(builds_like_eager([] { return nn::LSTM(nn::LSTMOptions(3, 4).num_layers(2)); }));
  EXPECT_TRUE(builds_like_eager(
      [] { return nn::Embedding(nn::EmbeddingOptions(2000, 1000).padding_idx(1)); }));
  EXPECT_TRUE(builds_like_eager([] {
    nn::Sequential model(nn::Conv2d(2, 3, 3), nn::BatchNorm2d(3));
    model->to(torch::kBFloat16);
    model->to(torch::kCPU);
    return model;
  }));
  EXPECT_TRUE(builds_like_eager([] {
    const nn::Linear first(3, 3);
    torch::manual_seed(3);
    return nn::Sequential(first, nn::Linear(3, 3));
  }));
}

TEST(Deferred, TheConstructorMaySaveRestoreAndCloneTheGenerator) {
  EXPECT_TRUE(builds_like_eager([] {
    nn::Sequential model(nn::Linear(4, 4));
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const Tensor saved = generator.get_state();
    const at::Generator clone = generator.clone();
    for (const char* name : {"once", "again"}) {
      torch::manual_seed(5);
      model->register_buffer(name, torch::randn({4, 4}));
      generator.set_state(saved);
      model->push_back(nn::Linear(4, 4));
    }
    model->register_buffer("cloned", torch::rand(7, clone));
    model->register_buffer("order", torch::randperm(5));
    model->push_back(nn::Linear(4, 4));
    return model;
  }));
}

TEST(Deferred, ADrawThatIsNoOpIsRefusedOnceOpsHaveDrawn) {
  const auto draw = [] {
    return at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>()->random();
  };
  EXPECT_TRUE(builds_like_eager([&] { return nn::Linear(2, 1 + draw() % 50); }));
  EXPECT_TRUE(refuses(
      [&] {
        bg::defer([&] {
          nn::Sequential model(nn::Linear(2, 2));
          model->push_back(nn::Linear(2, 1 + draw() % 50));
          return model;
        });
      },
      {"draws from a generator without an op", "torch::randint"}));
}

TEST(Deferred, FillsABlockOrAStageAlone) {
  torch::manual_seed(3);
  const auto eager = models::Gpt2(kSmall)->named_parameters();
  torch::manual_seed(3);
  const auto net = bg::wrap(bg::defer([] { return models::Gpt2(kSmall); }));
  const auto filled = [&] {
    std::set<std::string> blocks;
    for (const bg::Block& block : net.parameters()) {
      if (bg::is_lazy(block.origin().tensor)) continue;
      EXPECT_TRUE(same_bits(block.origin().tensor, eager[block.path()])) << block.path();
      blocks.insert(block.path().substr(0, 3));
    }
    return blocks;
  };
  const Tensor generator = support::generator_state();
  bg::materialize(net["h.1"]);
  EXPECT_THAT(filled(), testing::ElementsAre("h.1"));
  net["h.3"].config().stage_id(1);
  const auto traced = net.trace(bg::lazy_tensor({1, 8}, torch::kLong));
  bg::materialize(traced.stage(1));
  EXPECT_THAT(filled(), testing::ElementsAre("h.1", "h.3", "ln_", "wte"));
  EXPECT_TRUE(same_bits(generator, support::generator_state()));
  EXPECT_TRUE(refuses([&] { traced.stage(2); }, {"no op is in stage 2"}));
}

struct Tied : nn::Module {
  Tensor forward(const Tensor& x) { return hidden(x.matmul(transposed.detach()) * mask); }
  Tensor weight = register_parameter("weight", torch::randn({2, 2}));
  Tensor again = register_parameter("again", weight);
  Tensor transposed = weight.t();
  Tensor mask = torch::arange(2);
  nn::Linear hidden{2, 2};
};

TEST(Deferred, KeepsTiesViewsAndUnregisteredTensorsAndTheTrace) {
  const Tensor x = torch::randn({1, 2});
  const auto eager = support::seeded<Tied>();
  const auto model = bg::defer([] { return support::seeded<Tied>(); });
  const auto net = bg::wrap(model);
  const auto traced = net.trace(x);
  EXPECT_TRUE(refuses([&] { support::frozen(traced)(x); }, {"no data yet", "materialize"}));
  EXPECT_THAT([&] { model->forward(x); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("blockgraph::materialize")));
  bg::materialize(net);
  EXPECT_TRUE(model->weight.requires_grad() && model->weight.is_same(model->again) &&
              model->transposed.is_alias_of(model->weight));
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), eager->forward(x)));
}

struct Borrower : nn::Module {
  explicit Borrower(Tensor other) : borrowed(std::move(other)) {}
  Tensor borrowed;
  Tensor mask = torch::arange(2);
};

struct Lender : nn::Module {
  nn::Linear owner = register_module("owner", nn::Linear(2, 2));
  std::shared_ptr<Borrower> borrower =
      register_module("borrower", std::make_shared<Borrower>(owner->weight));
};

TEST(Deferred, LeavesATensorToTheBlockThatRegisteredIt) {
  const auto model = bg::defer([] { return std::make_shared<Lender>(); });
  bg::materialize(bg::wrap(model)["borrower"]);
  EXPECT_FALSE(bg::is_lazy(model->borrower->mask));
  EXPECT_TRUE(bg::is_lazy(model->owner->weight));
}

TEST(Deferred, TakesRealTensorsFromOutsideAsTheyWere) {
  const Tensor pretrained = torch::ones({2, 2});
  const auto model = bg::defer([&] {
    nn::Linear linear(2, 2);
    const torch::NoGradGuard no_grad;
    linear->weight.copy_(pretrained);
    linear->bias.set_data(pretrained[0].clone());
    return linear;
  });
  pretrained.zero_();
  bg::materialize(bg::wrap(model));
  EXPECT_TRUE(same_bits(model->parameters(), {torch::ones({2, 2}), torch::ones(2)}));
}

TEST(Deferred, AFailedConstructionLeavesTheThreadUsable) {
  EXPECT_THROW(bg::defer([] { return nn::Linear(-1, 2); }), c10::Error);
  EXPECT_TRUE(refuses([] { bg::defer([] { return *torch::rand(100000).data_ptr<float>(); }); },
                      {"(deferred_test.cpp:", "data pointer"}));
  EXPECT_FALSE(bg::is_lazy_mode() || bg::is_lazy(torch::ones(1)));
}

}  // namespace deferred_test
