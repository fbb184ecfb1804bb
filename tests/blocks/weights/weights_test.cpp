#include "support/checks.h"

namespace weights_test {

using support::refuses;
using support::same_bits;

nn::Sequential make(int64_t width = 3) {
  const nn::Linear shared(width, width);
  return nn::Sequential({{"in put", nn::Linear(2, width)},
                         {"norm", nn::BatchNorm1d(width)},
                         {"a", shared},
                         {"b", shared}});
}

std::vector<Tensor> tensors_of(const bg::Part& part) {
  std::vector<Tensor> tensors;
  for (const bg::Block& block : part.tensors())
    tensors.push_back(block.origin().tensor.detach().clone());
  return tensors;
}

struct Weights : testing::Test {
  Weights() { bg::save_weights(saved, file); }
  support::Scratch scratch;
  std::filesystem::path file = scratch / "model.safetensors";
  bg::Net<nn::SequentialImpl> saved = bg::wrap(make());
};

TEST_F(Weights, LoadIntoARealOrADeferredModelFromOneFileOrShards) {
  bg::save_weights(saved, scratch / "shards/model.safetensors", {.max_shard_bytes = 40});
  for (const auto& source : {file, scratch / "shards"}) {
    for (const auto& net : {bg::wrap(make()), bg::wrap(bg::defer([] { return make(); }))}) {
      std::vector<int64_t> left;
      bg::load_weights(net, source, {.progress = [&](const bg::Progress& p) {
                         left.push_back(p.bytes_total - p.bytes_done);
                       }});
      EXPECT_TRUE(same_bits(tensors_of(net), tensors_of(saved)));
      EXPECT_TRUE(net["a.weight"].origin().tensor.requires_grad());
      EXPECT_EQ(left.size(), 9);
      EXPECT_EQ(left.back(), 0);
    }
  }
}

TEST_F(Weights, OnlyTheChosenPartIsRead) {
  const auto net = bg::wrap(bg::defer([] { return make(); }));
  std::vector<std::string> read;
  bg::load_weights(net["b"], file,
                   {.progress = [&](const bg::Progress& p) { read.emplace_back(p.path); }});
  EXPECT_THAT(read, testing::UnorderedElementsAre("a.weight", "a.bias"));
  EXPECT_TRUE(same_bits(tensors_of(net["a"]), tensors_of(saved["a"])));
  EXPECT_TRUE(bg::is_lazy(net["norm.weight"].origin().tensor));
  EXPECT_TRUE(refuses([&] { bg::save_weights(net, file); }, {"in put.weight has no data"}));
}

TEST_F(Weights, EveryFaultIsReportedTogetherAndNothingChanges) {
  const auto net = bg::wrap(
      nn::Sequential({{"in put", nn::Linear(5, 3)}, {"a", nn::Linear(3, 3)}, {"c", nn::PReLU()}}));
  const auto before = tensors_of(net);
  EXPECT_TRUE(refuses([&] { bg::load_weights(net, file); },
                      {"in put.weight (float32[3, 2] for float32[3, 5])", "1 missing: c.weight",
                       "5 unexpected", "norm.bias"}));
  EXPECT_TRUE(same_bits(before, tensors_of(net)));

  const auto other = bg::wrap(make());
  const auto untouched = tensors_of(other);
  const auto interrupt = [](const bg::Progress& p) { TORCH_CHECK(p.bytes_done < p.bytes_total); };
  EXPECT_THROW(bg::load_weights(other, file, {.progress = interrupt}), c10::Error);
  EXPECT_TRUE(same_bits(untouched, tensors_of(other)));
}

TEST_F(Weights, KeysCanBeRenamedTransposedAndSkipped) {
  const auto net = bg::wrap(bg::defer([] {
    nn::Sequential model({{"fc", nn::Linear(3, 2)}});
    model->to(torch::kDouble);
    return model;
  }));
  const auto map_key = [](const std::string& key) -> std::optional<bg::KeyMapping> {
    if (key == "in put.weight") return bg::KeyMapping{"fc.weight", true};
    return key == "a.bias" ? std::optional(bg::KeyMapping{key}) : std::nullopt;
  };
  const bg::LoadReport report = bg::load_weights(
      net, file, {.map_key = map_key, .allow_missing = true, .allow_unexpected = true});
  EXPECT_THAT(report.missing, testing::ElementsAre("fc.bias"));
  EXPECT_THAT(report.unexpected, testing::ElementsAre("a.bias"));
  bg::materialize(net);
  const Tensor weight = net["fc.weight"].origin().tensor;
  EXPECT_TRUE(same_bits(weight, saved["in put.weight"].origin().tensor.t().to(torch::kDouble)));
  EXPECT_TRUE(weight.is_contiguous());
  const auto all_to_one = [](const std::string&) { return bg::KeyMapping{"fc.bias"}; };
  EXPECT_TRUE(
      refuses([&] { bg::load_weights(net, file, {.map_key = all_to_one}); }, {"sends both"}));
}

TEST_F(Weights, AnExpandedBufferTakesWhatItCanHold) {
  const auto holding = [](const Tensor& grid) {
    const auto model = std::make_shared<nn::Module>();
    model->register_parameter("first", torch::rand(2));
    model->register_buffer("grid", grid);
    return bg::wrap(model);
  };
  const auto net = holding(torch::rand({1, 4}).expand({2, 4}));
  const auto before = tensors_of(net);
  bg::save_weights(holding(torch::rand({2, 4})), file);
  EXPECT_TRUE(refuses([&] { bg::load_weights(net, file); }, {"grid", "expanded"}));
  EXPECT_TRUE(same_bits(tensors_of(net), before));
  const auto alike = holding(torch::rand({1, 4}).expand({2, 4}));
  bg::save_weights(alike, file);
  bg::load_weights(net, file);
  EXPECT_TRUE(same_bits(tensors_of(net), tensors_of(alike)));
}

TEST_F(Weights, ATieMadeAfterDeferSurvivesFillingByParts) {
  for (const bool load : {true, false}) {
    const auto net = bg::wrap(bg::defer([] { return make(); }));
    const Tensor first = net["norm.bias"].origin().tensor;
    const Tensor second = net["a.bias"].origin().tensor;
    second.set_data(first);
    load ? void(bg::load_weights(net["norm"], file)) : bg::materialize(net["norm"]);
    EXPECT_TRUE(!bg::is_lazy(second) && second.is_alias_of(first));
  }
}

TEST_F(Weights, TorchSaveAndLoadWorkOnATracedModel) {
  nn::Sequential source = make();
  nn::Sequential model = make();
  const Tensor x = torch::randn({4, 2});
  const auto traced = bg::wrap(model).trace(x);
  bg::wrap(source).trace(x);
  torch::save(source, scratch / "model.pt");
  torch::load(model, scratch / "model.pt");
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), source->forward(x)));
}

}  // namespace weights_test
