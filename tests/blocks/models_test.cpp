#include "models/gpt2.h"
#include "models/llama.h"
#include "models/resnet.h"
#include "models/unet.h"
#include "models/vit.h"
#include "support/checks.h"

namespace models_test {

using support::trains_like_eager;

/// In billions, rounded as torchvision publishes them.
double giga(int64_t count) { return std::round(static_cast<double>(count) / 1e6) / 1e3; }

template <class Construct>
bg::Summary summarise(Construct construct, const Tensor& input) {
  return bg::wrap(bg::defer(construct)).trace(input).summary();
}

TEST(Models, CountsMatchThePublishedOnes) {
  const Tensor image = bg::lazy_tensor({1, 3, 224, 224});
  const bg::Summary resnet18 = summarise([] { return models::resnet18(); }, image);
  EXPECT_EQ(resnet18.parameters, 11'689'512);
  EXPECT_EQ(giga(resnet18.multiply_adds), 1.814);
  const bg::Summary resnet50 = summarise([] { return models::resnet50(); }, image);
  EXPECT_EQ(resnet50.parameters, 25'557'032);
  EXPECT_EQ(giga(resnet50.multiply_adds), 4.089);
  const bg::Summary vit = summarise([] { return models::Vit(); }, image);
  EXPECT_EQ(vit.parameters, 86'567'656);
  EXPECT_EQ(giga(vit.multiply_adds), 17.564);

  const Tensor tokens = bg::lazy_tensor({8, 1024}, torch::kLong);
  EXPECT_EQ(summarise([] { return models::Gpt2(); }, tokens).parameters, 124'439'808);
  EXPECT_EQ(summarise([] { return models::Llama(models::llama_7b()); }, tokens).parameters,
            6'738'415'616);
  EXPECT_EQ(summarise([] { return models::Llama(models::llama_70b()); }, tokens).parameters,
            68'976'648'192);
}

TEST(Models, ResNetsTrainLikeEager) {
  const Tensor x = torch::randn({2, 3, 32, 32});
  const models::ResNetConfig basic{.bottleneck = false, .depths = {1, 1, 1, 1}, .classes = 10};
  EXPECT_TRUE(trains_like_eager<models::ResNetImpl>(x, basic));
  EXPECT_TRUE(trains_like_eager<models::ResNetImpl>(
      x.contiguous(torch::MemoryFormat::ChannelsLast),
      models::ResNetConfig{.bottleneck = true, .depths = {2, 1, 1, 1}, .classes = 10}));
}

TEST(Models, TransformersTrainLikeEager) {
  const Tensor tokens = torch::randint(50, {2, 8}, torch::kLong);
  EXPECT_TRUE(trains_like_eager<models::Gpt2Impl>(tokens, models::Gpt2Config{50, 16, 16, 2, 2}));
  EXPECT_TRUE(
      trains_like_eager<models::LlamaImpl>(tokens, models::LlamaConfig{50, 16, 24, 2, 4, 2}));
  EXPECT_TRUE(trains_like_eager<models::VitImpl>(torch::randn({2, 3, 16, 16}),
                                                 models::VitConfig{16, 4, 16, 2, 2, 5}));
}

TEST(Models, UNetTrainsLikeEager) {
  EXPECT_TRUE(trains_like_eager<models::UNetImpl>(torch::randn({2, 3, 36, 36}),
                                                  models::UNetConfig{3, 2, 4}));
}

}  // namespace models_test
