#include "blocks/weights/samples.h"

namespace saved_keys_test {

using namespace samples;
using support::refuses;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

struct SavedKeys : testing::Test {
  support::Scratch scratch;
  fs::path source = scratch / "source.safetensors";
  fs::path file = scratch / "out/model.safetensors";
};

TEST_F(SavedKeys, TheInverseWritesATunedModelInTheCheckpointsNamesAndLayouts) {
  const Tensor square = torch::rand({2, 2}), wide = torch::rand({2, 3}), adapter = torch::rand(2);
  bg::save_weights(
      holding(
          {{"gpt.c_proj.weight", square}, {"gpt.c_fc.weight", wide}, {"gpt.mask", torch::ones(1)}}),
      source);
  const bg::LoadOptions options{
      .map_key = [](const std::string& key) -> std::optional<bg::KeyMapping> {
        if (key == "mask") return std::nullopt;
        return bg::KeyMapping{key.substr(2), true};
      },
      .allow_missing = true,
      .prefix = "gpt."};
  const auto net = holding({{"proj.weight", torch::zeros({2, 2})},
                            {"fc.weight", torch::zeros({3, 2})},
                            {"adapter", adapter}});
  bg::load_weights(net, source, options);
  for (const bg::Block& block : bg::Part(net).tensors()) block.origin().tensor.mul_(2);

  for (const int64_t max_shard_bytes : {0, 20}) {
    std::vector<std::string> paths;
    bg::save_weights(net, file,
                     {.max_shard_bytes = max_shard_bytes,
                      .progress = [&](const bg::Progress& p) { paths.emplace_back(p.path); },
                      .map_key = bg::inverse_map_key(net, source, options)});
    EXPECT_THAT(paths, UnorderedElementsAre("proj.weight", "fc.weight", "adapter"));
    const auto saved =
        holding({{"gpt.c_proj.weight", square}, {"gpt.c_fc.weight", wide}, {"adapter", adapter}});
    bg::load_weights(saved, file);
    EXPECT_TRUE(holds(saved, {{"gpt.c_proj.weight", square * 2},
                              {"gpt.c_fc.weight", wide * 2},
                              {"adapter", adapter * 2}}));
  }
  EXPECT_TRUE(refuses([&] { bg::inverse_map_key(net, source); }, {"does not fit the model"}));
}

TEST_F(SavedKeys, TheInverseGivesTheKeysOfTheStateDictAndNotOfWhatIsAroundIt) {
  const auto deferred = bg::wrap(bg::defer(make));
  EXPECT_EQ(bg::inverse_map_key(deferred, sample("training.ckpt"))("0.bias")->path,
            "module.0.bias");
  EXPECT_EQ(bg::inverse_map_key(deferred, sample("two.pt"), {.prefix = "ema."})("0.bias")->path,
            "0.bias");
}

TEST_F(SavedKeys, ATensorThatTheSourceLacksComesBackWithTheSameOptions) {
  const Tensors tuned{{"a.weight", torch::rand({2, 2})}, {"b.weight", torch::rand({2, 2})}};
  bg::save_weights(holding({{"ema.a.weight", torch::ones({2, 2})}}), source);
  const bg::LoadOptions options{
      .map_key = [](const std::string& key) { return bg::KeyMapping{key, true}; },
      .allow_missing = true,
      .prefix = "ema."};
  bg::save_weights(holding(tuned), file,
                   {.map_key = bg::inverse_map_key(holding(tuned), source, options)});
  const auto net =
      holding({{"a.weight", torch::zeros({2, 2})}, {"b.weight", torch::zeros({2, 2})}});
  bg::load_weights(net, file, options);
  EXPECT_TRUE(holds(net, tuned));
}

TEST_F(SavedKeys, ATiedWeightIsSavedOnceUnderAKeyThatIsWanted) {
  const nn::Embedding shared(2, 1);
  const auto net = bg::wrap(nn::Sequential({{"head", shared}, {"wte", shared}}));
  bg::save_weights(holding({{"wte.weight", torch::rand({2, 1})}}), source);
  bg::save_weights(net, file, {.map_key = bg::inverse_map_key(net, source)});
  EXPECT_THAT(keys_in(file), ElementsAre("wte.weight"));
  bg::save_weights(net, file, {.map_key = [](const std::string& path) {
                     return path == "head.weight" ? std::nullopt
                                                  : std::optional(bg::KeyMapping{"gpt." + path});
                   }});
  EXPECT_THAT(keys_in(file), ElementsAre("gpt.wte.weight"));
}

TEST_F(SavedKeys, AMapThatCannotBeFollowedLeavesTheEarlierFile) {
  const auto net = bg::wrap(nn::Linear(2, 3));
  bg::save_weights(net, file);
  const std::string earlier = bytes_of(file);
  const std::vector<std::pair<bg::KeyMap, std::string>> cases{
      {[](const std::string&) { return bg::KeyMapping{"w"}; }, "both weight and bias to w"},
      {[](const std::string&) { return bg::KeyMapping{}; }, "weight an empty key"},
      {[](const std::string& path) { return bg::KeyMapping{path, true}; },
       "bias, which is no matrix"},
      {[](const std::string&) { return std::nullopt; }, "map_key accepts no tensor"}};
  for (const auto& one : cases)
    EXPECT_TRUE(
        refuses([&] { bg::save_weights(net, file, {.map_key = one.first}); }, {one.second}));
  EXPECT_EQ(bytes_of(file), earlier);
}

}  // namespace saved_keys_test
