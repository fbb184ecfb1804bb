#include "support/training.h"

namespace builders_test {

using support::refuses;
using support::same_bits;

class Builders : public testing::Test {
 protected:
  static nn::Sequential make() {
    return nn::Sequential(nn::Linear(3, 4), nn::ReLU(), nn::Linear(4, 2));
  }
  void SetUp() override {
    net_["0.weight"].set_lazy_origin_builder(
        [down = down_, up = up_](const Tensor& weight) { return weight + up.matmul(down); });
  }

  nn::Sequential model_ = make();
  bg::Net<nn::SequentialImpl> net_ = bg::wrap(model_);
  bg::Block last_ = net_["2.bias"];
  Tensor down_ = net_["0"].register_parameter("down", torch::randn({1, 3}));
  Tensor up_ = net_["0"].register_parameter("up", torch::randn({4, 1}));
  Tensor x_ = torch::randn({5, 3});
  support::Scratch folder_;
};

TEST_F(Builders, ARegisteredParameterIsTheModulesAndEarlierHandlesStayRight) {
  EXPECT_THAT(model_->named_parameters().keys(),
              testing::ElementsAre("0.weight", "0.bias", "0.down", "0.up", "2.weight", "2.bias"));
  EXPECT_EQ(last_.path(), "2.bias");
  EXPECT_EQ(last_, net_.parameters().back());
  EXPECT_THAT(net_.to_string(), testing::HasSubstr("float32[4, 3] builder\n"));
  EXPECT_EQ(net_.trace(x_).summary().parameters, 26 + 7);
  std::ostringstream dot;
  bg::write_dot(net_.trace(x_).graph(), dot);
  EXPECT_THAT(dot.str(), testing::HasSubstr("Linear, parametrized"));

  EXPECT_TRUE(
      refuses([&] { net_["0"].register_parameter("bias", torch::ones(1)); }, {"already has"}));
  EXPECT_TRUE(
      refuses([&] { net_["2"].register_parameter("again", up_); }, {"in the model already"}));
  EXPECT_TRUE(
      refuses([&] { net_["2"].register_parameter("sum", up_ + 1); }, {"without a history"}));
  const auto pipeline =
      net_.pipeline([](auto& model, const Tensor& x) { return model.forward(x).mean(); });
  pipeline.step(x_);
  EXPECT_EQ(pipeline.parameters().size(), 6);
  EXPECT_TRUE(up_.grad().defined());
  EXPECT_TRUE(
      refuses([&] { net_["2"].register_parameter("late", torch::ones(1)); }, {"has a pipeline"}));
}

TEST_F(Builders, BakingLeavesAPlainModelThatComputesTheSame) {
  const Tensor expected = net_(x_);
  const bg::Block down = net_["0.down"];
  net_.bake_builders();
  EXPECT_TRUE(same_bits(model_->forward(x_), expected));
  EXPECT_TRUE(same_bits(net_(x_), expected));
  EXPECT_EQ(net_.to_string(), bg::wrap(make()).to_string());
  EXPECT_EQ(model_->parameters().size(), 4);
  EXPECT_EQ(last_.path(), "2.bias");
  EXPECT_TRUE(refuses([&] { down.path(); }, {"has removed"}));
}

TEST_F(Builders, BakingAPartKeepsTheParametersThatOtherBuildersRead) {
  net_["2.weight"].set_lazy_origin_builder(
      [up = up_](const Tensor& weight) { return weight + up.t(); });
  const Tensor expected = net_(x_);
  net_["0"].bake_builders();
  EXPECT_TRUE(same_bits(net_(x_), expected));
  EXPECT_THAT(model_[0]->named_parameters().keys(), testing::ElementsAre("weight", "bias", "up"));
}

TEST_F(Builders, BakingThatFailsChangesNothing) {
  net_["2.bias"].set_lazy_origin_builder([](const Tensor& bias) { return bias.sum(); });
  const std::vector<Tensor> before = support::state_of(*model_);
  const Tensor expected = net_(x_);
  EXPECT_TRUE(refuses([&] { net_.bake_builders(); }, {"builder of 2.bias gives float32[]"}));
  EXPECT_TRUE(same_bits(support::state_of(*model_), before));
  EXPECT_TRUE(same_bits(net_(x_), expected));
}

TEST_F(Builders, SavingNeverDropsTheirEffectInSilence) {
  const auto file = folder_ / "weights.safetensors";
  EXPECT_TRUE(refuses([&] { bg::save_weights(net_, file); },
                      {"0.weight has a builder", "kResult", "kOriginal"}));
  EXPECT_FALSE(std::filesystem::exists(file));
  bg::save_weights(net_, file,
                   {.filter = [](const bg::Block& tensor) { return tensor.name() == "up"; }});

  const Tensor expected = net_(x_);
  bg::save_weights(net_, file, {.built = bg::SaveBuilt::kResult});
  const auto plain = bg::wrap(make());
  bg::load_weights(plain, file);
  EXPECT_TRUE(same_bits(plain(x_), expected));

  bg::save_weights(net_, file, {.built = bg::SaveBuilt::kOriginal});
  up_.data().zero_();
  bg::load_weights(net_, file);
  EXPECT_TRUE(same_bits(net_(x_), expected));
}

}  // namespace builders_test
