#include "blocks/weights/samples.h"

namespace reparametrizations_test {

using namespace samples;
using testing::HasSubstr;
using testing::Not;

fs::path file() { return sample("reparametrized.pt"); }

nn::Sequential layer_for(const std::string& name, const std::string& path = "fc") {
  if (name.starts_with("transposed")) return nn::Sequential({{path, nn::ConvTranspose1d(3, 3, 2)}});
  return nn::Sequential({{path, nn::Linear(3, 3)}});
}

std::vector<Tensor> values_of(const bg::Part& part) {
  std::vector<Tensor> values;
  for (const bg::Block& block : part.tensors()) values.push_back(block.origin().tensor.clone());
  return values;
}

/// Returns the weight and the bias that PyTorch has computed for the case of that `name`.
std::vector<Tensor> plain(const std::string& name) {
  const auto net = bg::wrap(layer_for(name));
  bg::load_weights(net, file(), {.prefix = name + ".plain."});
  return values_of(net);
}

/// The samples may come from another processor, which rounds sums differently.
bool are_close(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  return std::ranges::equal(a, b, [](const Tensor& x, const Tensor& y) { return x.allclose(y); });
}

TEST(Reparametrizations, APlainLayerGetsTheWeightThatPyTorchComputes) {
  for (const std::string kind :
       {"weight_norm", "weight_norm_1", "weight_norm_whole", "new_weight_norm", "spectral_norm",
        "new_spectral_norm", "pruned"}) {
    for (const std::string& name : {kind, "transposed_" + kind}) {
      const auto construct = [&] { return layer_for(name); };
      for (const auto& net : {bg::wrap(construct()), bg::wrap(bg::defer(construct))}) {
        bg::load_weights(net, file(), {.prefix = name + ".stored."});
        EXPECT_TRUE(are_close(values_of(net), plain(name))) << name;
      }
    }
  }
}

TEST(Reparametrizations, AModelThatHasThePartsGetsThemAndSafetensorsAreComputedToo) {
  const support::Scratch scratch;
  const auto parts = holding({{"fc.weight_g", torch::zeros({3, 1})},
                              {"fc.weight_v", torch::zeros({3, 3})},
                              {"fc.bias", torch::zeros(3)}});
  bg::load_weights(parts, file(), {.prefix = "weight_norm.stored."});
  bg::save_weights(parts, scratch / "model.safetensors");
  const auto net = bg::wrap(layer_for("weight_norm"));
  bg::load_weights(net, scratch.path());
  EXPECT_TRUE(are_close(values_of(net), plain("weight_norm")));
  EXPECT_EQ(bg::inverse_map_key(net, scratch.path())("fc.weight")->path, "fc.weight");
}

TEST(Reparametrizations, MapKeyRenamesAndTransposesTheComputedWeight) {
  for (const std::string name : {"weight_norm", "new_spectral_norm", "pruned"}) {
    const auto net = bg::wrap(layer_for(name, "out"));
    const std::string prefix = name + ".stored.";
    EXPECT_THAT(refusal_of(net, file(), {.prefix = prefix}),
                AllOf(HasSubstr(R"(replaced "fc" by "out")"), Not(HasSubstr(R"(by "weight")"))));
    const auto map_key = [](const std::string& key) {
      return bg::KeyMapping{"out" + key.substr(2), key.ends_with(".weight")};
    };
    bg::load_weights(net, file(), {.map_key = map_key, .prefix = prefix});
    EXPECT_TRUE(are_close(values_of(net), {plain(name)[0].t(), plain(name)[1]})) << name;
  }
}

// For these cases, the plain state is what the removal that the error advises has left.
TEST(Reparametrizations, WhatTheFileDoesNotTellIsRefusedWhateverIsAllowed) {
  for (const auto& [name, cause] : {std::pair("orthogonal", "remove_parametrizations"),
                                    {"pruned_weight_norm", "prune.remove"},
                                    {"spectral_norm_1", "along axis 1"}}) {
    const auto net = bg::wrap(layer_for(name));
    const std::vector<Tensor> before = values_of(net);
    for (const bool allow : {false, true}) {
      const bg::LoadOptions options{.allow_missing = allow,
                                    .allow_unexpected = allow,
                                    .prefix = std::string(name) + ".stored."};
      EXPECT_THAT(refusal_of(net, file(), options),
                  AllOf(HasSubstr(cause), Not(HasSubstr("map_key")), Not(HasSubstr("allow_"))));
    }
    EXPECT_TRUE(support::same_bits(values_of(net), before));
    EXPECT_FALSE(are_close(plain(name), before));
  }
}

TEST(Reparametrizations, APartWithoutTheOthersIsNeverTakenForTheWeight) {
  const support::Scratch scratch;
  const auto net = holding({{"fc.weight", torch::zeros({3, 3})}, {"other", torch::zeros(1)}});
  for (const char* key : {"fc.weight_v", "fc.weight_orig", "fc.weight_mask"}) {
    bg::save_weights(holding({{key, torch::ones({3, 3})}, {"other", torch::ones(1)}}),
                     scratch / "model.safetensors");
    EXPECT_THAT(refusal_of(net, scratch.path()),
                AllOf(HasSubstr("None of them is the weight"), Not(HasSubstr("would fit"))));
    EXPECT_EQ(refusal_of(net["other"], scratch.path()), "");
  }
}

}  // namespace reparametrizations_test
