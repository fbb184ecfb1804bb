#include <fstream>

#include "blocks/weights/samples.h"
#include "support/ranks.h"

namespace matching_test {

using support::refuses;
using support::same_bits;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Tensors = samples::Tensors;

class Matching : public testing::Test {
 protected:
  /// Writes a file with these keys.
  void store(const Tensors& tensors) const { bg::save_weights(samples::holding(tensors), file); }

  std::string refusal(const bg::Part& part, const bg::LoadOptions& options = {}) const {
    return samples::refusal_of(part, file, options);
  }

  std::vector<std::string> stored_keys() const { return samples::keys_in(file); }

  support::Scratch scratch;
  std::filesystem::path file = scratch / "model.safetensors";
};

enum class Tie : uint8_t { kAssigned, kAssignedBack, kSetData };

struct Tied : nn::Module {
  explicit Tied(Tie tie) {
    if (tie == Tie::kAssigned) wte->weight = head->weight;
    if (tie == Tie::kAssignedBack) head->weight = wte->weight;
    if (tie == Tie::kSetData) head->weight.set_data(wte->weight);
  }
  Tensor forward(const Tensor& x) { return head(wte(x)); }
  nn::Embedding wte = register_module("wte", nn::Embedding(2, 1));
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(1, 2).bias(false)));
};

Tensor column(float a, float b) { return torch::tensor({{a}, {b}}); }

TEST_F(Matching, ATieIsLoadedCountedAndSavedOnce) {
  const Tensor token = torch::zeros(1, torch::kLong);
  for (const Tie tie : {Tie::kAssigned, Tie::kAssignedBack, Tie::kSetData}) {
    const auto construct = [&] { return std::make_shared<Tied>(tie); };
    for (const auto& net : {bg::wrap(construct()), bg::wrap(bg::defer(construct))}) {
      store({{"wte.weight", column(1, 2)}, {"head.weight", column(30, 40)}});
      EXPECT_THAT(refusal(net),
                  AllOf(HasSubstr("head.weight"), HasSubstr("wte.weight"), HasSubstr("tied")));
      store({{"wte.weight", column(2, 3)}});
      bg::load_weights(net, file);
      EXPECT_TRUE(same_bits(net(token), torch::tensor({{4.F, 6.F}})));
      const bg::Summary summary = net.trace(token).summary();
      EXPECT_EQ(summary.parameters, 2);
      EXPECT_EQ(summary.unused, 0);
      bg::save_weights(net, file);
      EXPECT_THAT(stored_keys(), ElementsAre("wte.weight"));
      store({{"wte.weight", column(1, 2)}, {"head.weight", column(1, 2)}});
      EXPECT_EQ(refusal(net), "");
    }
  }
}

TEST_F(Matching, AModuleThatIsRegisteredTwiceTakesOneValue) {
  const nn::Embedding shared(2, 1);
  store({{"0.weight", column(1, 2)}, {"1.weight", column(30, 40)}});
  EXPECT_THAT(refusal(bg::wrap(nn::Sequential(shared, shared))),
              HasSubstr("0.weight and 1.weight are tied"));
}

TEST(TiedStages, TrainAsEagerOnTwoRanks) {
  support::on_ranks(2, [](const support::Backend& backend) {
    const auto loss = [](Tied& model, const Tensor& x) { return model.forward(x).sin().mean(); };
    const Tensor x = torch::tensor({0, 1, 1, 1});
    for (const Tie tie : {Tie::kAssigned, Tie::kSetData}) {
      const auto eager = support::seeded<Tied>(tie);
      const auto model = bg::defer([&] { return support::seeded<Tied>(tie); });
      const auto net = bg::wrap(model);
      net["head"].config().stage_id(1);
      const auto pipeline = net.pipeline(loss, {.micro_batches = 2, .backend = backend});
      pipeline.prepare(x);
      bg::materialize(pipeline.part());
      torch::optim::SGD ours(pipeline.parameters(), 0.5);
      torch::optim::SGD theirs(eager->parameters(), 0.5);
      for (int step = 0; step < 3; ++step) {
        const Tensor expected = loss(*eager, x);
        expected.backward();
        EXPECT_NEAR(pipeline.step(x).item<float>(), expected.item<float>(), 1e-6);
        ours.step();
        theirs.step();
      }
    }
  });
}

nn::Sequential two_layers() {
  return nn::Sequential({{"attn", nn::Linear(2, 2)}, {"mlp", nn::Linear(2, 3)}});
}

Tensors keys_for(const std::string& attn, const std::string& mlp) {
  return {{attn + ".weight", torch::ones({2, 2})},
          {attn + ".bias", torch::ones(2)},
          {mlp + ".weight", torch::ones({3, 2})},
          {mlp + ".bias", torch::ones(3)}};
}

TEST_F(Matching, TheMessageSuggestsWhatWouldMakeKeysFit) {
  const auto net = bg::wrap(two_layers());
  store(keys_for("module._orig_mod.attn", "module._orig_mod.mlp"));
  EXPECT_EQ(refusal(net), "");

  store(keys_for("transformer.attn", "transformer.mlp"));
  EXPECT_THAT(refusal(net),
              AllOf(HasSubstr(R"(4 of the keys would fit if prefix were "transformer.")"),
                    Not(HasSubstr("allow_"))));
  EXPECT_EQ(refusal(net, {.prefix = "transformer."}), "");

  store(keys_for("self_attention", "mlp"));
  EXPECT_THAT(refusal(net),
              AllOf(HasSubstr(R"(replaced "self_attention" by "attn")"), Not(HasSubstr("allow_"))));

  const auto outer = std::make_shared<nn::Module>();
  outer->register_module("body", two_layers());
  store(keys_for("attn", "mlp"));
  EXPECT_THAT(refusal(bg::wrap(outer)), HasSubstr(R"(put "body." in front)"));
}

TEST_F(Matching, NoAdviceLeadsToWrongValues) {
  const auto twins =
      bg::wrap(nn::Sequential({{"q", nn::Embedding(2, 1)}, {"k", nn::Embedding(2, 1)}}));
  store({{"query.weight", column(1, 2)}, {"key.weight", column(3, 4)}});
  EXPECT_THAT(refusal(twins), AllOf(HasSubstr("2 missing"), Not(HasSubstr("would fit"))));

  const auto net =
      bg::wrap(nn::Sequential({{"fc", nn::Linear(nn::LinearOptions(1, 2).bias(false))}}));
  store({{"fc.weight", column(1, 2)}, {"fc.bias", torch::ones(2)}});
  EXPECT_THAT(refusal(net), AllOf(HasSubstr("fc.bias"), Not(HasSubstr("allow_unexpected"))));
  for (const char* scale : {"fc.weight_scale", "fc.weight_scale_inv"}) {
    store({{"fc.weight", column(1, 2).to(torch::kFloat8_e4m3fn)}, {scale, torch::ones(1)}});
    EXPECT_THAT(refusal(net, {.allow_unexpected = true}),
                AllOf(HasSubstr("float8 with a scale"), HasSubstr(scale)));
  }
}

TEST_F(Matching, ANormsCounterLoadsIntoAndFromAHalfModel) {
  nn::BatchNorm1d full(2);
  nn::BatchNorm1d half(2);
  half->to(torch::kHalf);
  full->num_batches_tracked.fill_(7);
  bg::save_weights(bg::wrap(full), file);
  bg::load_weights(bg::wrap(half), file);
  half->num_batches_tracked += 1;
  bg::save_weights(bg::wrap(half), file);
  bg::load_weights(bg::wrap(full), file);
  EXPECT_EQ(full->num_batches_tracked.item<int64_t>(), 8);
}

TEST_F(Matching, AFilterSavesAdaptersAloneWithMetadata) {
  const auto net = bg::wrap(two_layers());
  net["attn"].origin().module->apply([](nn::Module& frozen) {
    for (const Tensor& parameter : frozen.parameters()) parameter.set_requires_grad(false);
  });
  const auto is_trained = [](const bg::Block& tensor) {
    return tensor.origin().tensor.requires_grad();
  };
  bg::save_weights(net, file, {.filter = is_trained, .metadata = {{"rank", "\"8\""}}});
  EXPECT_THAT(stored_keys(), ElementsAre("mlp.weight", "mlp.bias"));
  EXPECT_THAT(c10::str(std::ifstream(file).rdbuf()),
              HasSubstr(R"("__metadata__":{"format":"pt","rank":"\"8\""})"));
  EXPECT_TRUE(refuses([&] { bg::save_weights(net["attn"], file, {.filter = is_trained}); },
                      {"accepts no tensor"}));
}

}  // namespace matching_test
