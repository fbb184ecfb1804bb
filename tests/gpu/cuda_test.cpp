#include <ATen/autocast_mode.h>

#include "models/gpt2.h"
#include "models/resnet.h"
#include "support/checks.h"
#include "support/logs.h"

namespace cuda_test {

using support::same_bits;

const models::Gpt2Config kGpt{
    .vocabulary = 64, .context = 16, .width = 64, .layers = 2, .heads = 2};

class Cuda : public testing::Test {
  void SetUp() override {
    if (!torch::cuda::is_available()) GTEST_SKIP() << "no CUDA device";
    at::globalContext().setDeterministicCuDNN(true);
  }
};

Tensor cuda_generator_state() {
  return at::globalContext().defaultGenerator(torch::kCUDA).get_state();
}

template <class Model, class... Config>
void expect_training_like_eager(const Tensor& x, const Config&... config) {
  const auto eager = support::seeded<Model>(config...);
  const auto model = support::seeded<Model>(config...);
  eager->to(torch::kCUDA);
  model->to(torch::kCUDA);
  const Tensor before = cuda_generator_state();
  const auto traced = bg::wrap(model).trace(bg::lazy_tensor(x.sizes(), x.options()));
  EXPECT_TRUE(same_bits(before, cuda_generator_state()));
  const auto expected = support::train(*eager, [&] { return eager->forward(x); });
  const Tensor after = cuda_generator_state();
  EXPECT_TRUE(
      same_bits(expected, support::train(*model, [&] { return support::frozen(traced)(x); })));
  EXPECT_TRUE(same_bits(after, cuda_generator_state()));
}

TEST_F(Cuda, ModelsTrainLikeEager) {
  const Tensor images = torch::randn({4, 3, 32, 32}, torch::kCUDA);
  const models::ResNetConfig resnet{.bottleneck = false, .depths = {1, 1, 1, 1}, .classes = 10};
  expect_training_like_eager<models::ResNetImpl>(images, resnet);
  expect_training_like_eager<models::ResNetImpl>(
      images.contiguous(torch::MemoryFormat::ChannelsLast), resnet);
  expect_training_like_eager<models::Gpt2Impl>(torch::randint(64, {2, 16}, torch::kLong).cuda(),
                                               kGpt);
}

/// Layers that take kernels of their own on CUDA: cuDNN's, and fused attention.
struct Sequence : nn::Module {
  explicit Sequence(at::ScalarType dtype) { to(dtype); }
  Tensor forward(const Tensor& x) {
    const Tensor heads = std::get<0>(lstm(encoder(x))).unflatten(2, {2, 16}).transpose(1, 2);
    return norm(torch::scaled_dot_product_attention(heads, heads, heads, {}, 0.1, true));
  }
  nn::TransformerEncoderLayer encoder = register_module(
      "encoder",
      nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(32, 2).dim_feedforward(32)));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(32, 32));
  nn::GroupNorm norm = register_module("norm", nn::GroupNorm(1, 2));
};

TEST_F(Cuda, RecurrenceAndAttentionTrainLikeEager) {
  for (const at::ScalarType dtype : {torch::kFloat, torch::kHalf})
    expect_training_like_eager<Sequence>(torch::randn({4, 8, 32}, torch::kCUDA).to(dtype), dtype);
}

TEST_F(Cuda, AutocastIsReplayed) {
  models::Gpt2 model(kGpt);
  model->to(torch::kCUDA);
  model->eval();
  const auto lowered = [](models::Gpt2Impl& m, const Tensor& x) {
    at::autocast::set_autocast_enabled(at::kCUDA, true);
    Tensor logits = m.forward(x);
    at::autocast::set_autocast_enabled(at::kCUDA, false);
    at::autocast::clear_cache();
    return logits;
  };
  const Tensor x = torch::randint(64, {2, 16}, torch::kLong).cuda();
  const Tensor replayed = support::frozen(bg::wrap(model).trace_with(lowered, x))(x);
  EXPECT_EQ(replayed.dtype(), torch::kHalf);
  EXPECT_TRUE(same_bits(replayed, lowered(*model, x)));
}

TEST_F(Cuda, DeferredTensorsAreMaterializedSavedAndLoadedThere) {
  const auto construct = [] { return support::seeded<models::Gpt2Impl>(kGpt); };
  const auto expected = construct()->parameters();
  const auto expect_on_device = [&](const auto& model) {
    EXPECT_TRUE(std::ranges::all_of(model->parameters(), &Tensor::is_cuda));
    EXPECT_TRUE(same_bits(expected, model->parameters()));
  };
  const auto moved = bg::defer(construct);
  bg::materialize(bg::wrap(moved), {.device = torch::kCUDA});
  expect_on_device(moved);

  const auto placed = bg::defer([&] {
    auto model = construct();
    model->to(torch::kCUDA);
    return model;
  });
  bg::materialize(bg::wrap(placed));
  expect_on_device(placed);

  const support::Scratch scratch;
  bg::save_weights(bg::wrap(moved), scratch / "model.safetensors");
  const auto loaded = bg::defer(construct);
  bg::load_weights(bg::wrap(loaded), scratch.path(), {.device = torch::kCUDA});
  expect_on_device(loaded);
}

TEST_F(Cuda, ADeferredDrawOnTheDeviceEqualsEager) {
  const auto construct = [] {
    torch::manual_seed(1);
    auto model = std::make_shared<nn::Module>();
    for (const char* name : {"a", "b"})
      model->register_parameter(name, torch::randn({100}, torch::kCUDA));
    return model;
  };
  const auto expected = construct()->parameters();
  const auto model = bg::defer(construct);
  const auto net = bg::wrap(model);
  bg::materialize(net["b"]);
  bg::materialize(net["a"]);
  EXPECT_TRUE(same_bits(expected, model->parameters()));
}

struct Recurrent : nn::Module {
  Tensor forward(const Tensor& x) { return std::get<0>(lstm(x)); }
  nn::LSTM lstm =
      register_module("lstm", nn::LSTM(nn::LSTMOptions(8, 8).num_layers(2).dropout(0.3)));
};

TEST_F(Cuda, AnLstmWithDropoutTrainsLikeEager) {
  expect_training_like_eager<Recurrent>(torch::randn({5, 3, 8}, torch::kCUDA));
}

TEST_F(Cuda, RecurrentWeightsAreFlattenedAfterAMove) {
  const auto is_flat = [](const Recurrent& model) {
    return model.parameters().front().is_alias_of(model.parameters().back());
  };
  const auto deferred = bg::defer([] { return std::make_shared<Recurrent>(); });
  bg::materialize(bg::wrap(deferred), {.device = torch::kCUDA});
  EXPECT_TRUE(is_flat(*deferred));

  const auto model = std::make_shared<Recurrent>();
  const auto loss = [](Recurrent& m, const Tensor& x) { return m.forward(x).mean(); };
  bg::wrap(model)
      .pipeline(loss, {.split_dims = {1}, .devices = {torch::kCUDA}})
      .step(torch::ones({5, 4, 8}));
  EXPECT_TRUE(is_flat(*model));
}

// These need no GPU, and have to give the same with one.
TEST(LazyCuda, AModelIsPlannedForIt) {
  const auto deferred = [](at::ScalarType dtype) {
    return bg::wrap(bg::defer([&] {
      models::Gpt2 model(models::Gpt2Config{
          .vocabulary = 64, .context = 4096, .width = 64, .layers = 2, .heads = 2});
      model->to(torch::kCUDA, dtype);
      return model;
    }));
  };
  const Tensor x = bg::lazy_tensor({4, 4096}, at::device(torch::kCUDA).dtype(torch::kLong));
  EXPECT_EQ(x.device(), at::Device(torch::kCUDA, 0));
  for (const at::ScalarType dtype : {torch::kFloat, torch::kBFloat16}) {
    const auto traced = deferred(dtype).trace(x);
    EXPECT_THAT(c10::str(traced.graph()), testing::HasSubstr("@cuda:0"));
    // Fused attention keeps no matrix of scores, and one of those would be this large.
    const auto check_peak = [&] {
      EXPECT_LT(traced.summary().peak_training_bytes, int64_t{4} * 2 * 4096 * 4096 * 2);
    };
    EXPECT_EQ(support::logged_by(check_peak), "");
    EXPECT_THAT(traced.balance_stages(2, {.multiply_adds_per_byte = 150}).stages,
                testing::SizeIs(2));
  }
}

TEST(LazyCuda, CtcLossAndAnLstmWithDropoutAreTraced) {
  const auto model = std::make_shared<Recurrent>();
  const auto loss = [](Recurrent& m, const Tensor& x, const Tensor& targets) {
    return torch::ctc_loss(m.forward(x).log_softmax(2), targets, {5, 5}, {2, 2});
  };
  const auto pipeline = bg::wrap(model).pipeline(
      loss, {.micro_batches = 2, .split_dims = {1, 0}, .devices = {torch::kCUDA}});
  pipeline.prepare(bg::lazy_tensor({5, 4, 8}), bg::lazy_tensor({4, 2}, torch::kLong));
  EXPECT_THAT(pipeline.part().tensors(), testing::SizeIs(8));
  EXPECT_TRUE(model->lstm->parameters()[0].is_cpu());
  if (torch::cuda::is_available()) return;
  EXPECT_TRUE(support::refuses(
      [&] { pipeline.step(torch::ones({5, 4, 8}), torch::ones({4, 2}, torch::kLong)); },
      {"stage 0", "no CUDA"}));
}

}  // namespace cuda_test
