#include "models/bert.h"
#include "models/decoding.h"
#include "models/gpt2.h"
#include "models/moe.h"
#include "models/resnet.h"
#include "models/unet.h"
#include "models/vit.h"
#include "support/onnx_files.h"

namespace onnx_models_test {

using support::close_to;
using support::OnnxFile;
using testing::ElementsAre;

const bg::Dim batch("batch", 1, 3), length("length", 1, 24);
const models::LlamaConfig small_llama{50, 32, 48, 2, 4, 2};

template <class Model>
void check(Model model, const Tensor& example, const std::vector<Tensor>& inputs,
           const std::string& output, const bg::OnnxOptions& options = {}) {
  model->eval();
  const OnnxFile file(bg::wrap(model).trace(example), options);
  EXPECT_THAT(file.outputs(), ElementsAre(output));
  for (const Tensor& x : inputs) EXPECT_TRUE(close_to({model(x)}, file({x}))) << x.sizes();
}

template <class Model>
void check_on_tokens(const Model& model, const std::string& output) {
  const auto tokens = [](int64_t rows, int64_t columns) {
    return torch::randint(1, 50, {rows, columns});
  };
  check(model, bg::lazy_tensor({batch, length}, torch::kLong),
        {tokens(1, 1), tokens(1, 13), tokens(3, 1), tokens(2, 7), tokens(3, 24)}, output);
}

TEST(OnnxModels, Gpt2) {
  check_on_tokens(models::Gpt2(models::Gpt2Config{50, 24, 16, 2, 2}), "output[batch, length, 50]");
}

TEST(OnnxModels, Llama) {
  check_on_tokens(models::Llama(small_llama), "output[batch, length, 50]");
}

TEST(OnnxModels, Bert) {
  check_on_tokens(models::Bert(models::BertConfig{50, 24, 16, 32, 2, 2}), "output[batch, 16]");
}

TEST(OnnxModels, Vit) {
  check(models::Vit(models::VitConfig{32, 8, 16, 2, 2, 10}), bg::lazy_tensor({batch, 3, 32, 32}),
        {torch::randn({1, 3, 32, 32}), torch::randn({2, 3, 32, 32})}, "output[batch, 10]");
}

TEST(OnnxModels, ResNet) {
  const bg::Dim height("height", 1, 300), width("width", 32, 320, 32);
  check(models::resnet18(), bg::lazy_tensor({batch, 3, height, width}),
        {torch::randn({1, 3, 1, 32}), torch::randn({2, 3, 75, 64})}, "output[batch, 1000]",
        {.samples = 50});
}

TEST(OnnxModels, UNet) {
  const bg::Dim height("height", 16, 50), width("width", 16, 48, 16);
  check(models::UNet(models::UNetConfig{3, 2, 4}), bg::lazy_tensor({batch, 3, height, width}),
        {torch::randn({1, 3, 16, 16}), torch::randn({2, 3, 31, 32}), torch::randn({1, 3, 37, 48})},
        "output[batch, 2, height, width]");
}

TEST(OnnxModels, ATransformerTakesASourceAndATargetOfAnyLengths) {
  nn::Transformer model(nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(4));
  model->eval();
  const bg::Dim source("source", 1, 6), target("target", 1, 6);
  const OnnxFile file(bg::wrap(model).trace(bg::lazy_tensor({source, batch, 8}),
                                            bg::lazy_tensor({target, batch, 8})));
  for (const int64_t count : {1, 4, 5}) {
    const std::vector<Tensor> inputs{torch::randn({4, 2, 8}), torch::randn({count, 2, 8})};
    EXPECT_TRUE(close_to({model(inputs[0], inputs[1])}, file(inputs))) << count;
  }
}

TEST(OnnxModels, AMixtureOfExpertsIsRefusedWhereItsRoutingDecides) {
  models::Moe model;
  model->eval();
  const auto traced = bg::wrap(model).trace(torch::randn({8, 16}));
  EXPECT_TRUE(
      support::refuses([&] { OnnxFile{traced}; },
                       {"aten::nonzero gives sizes that depend on values", "layers.0 (moe.h:"}));
}

TEST(OnnxModels, LlamaGeneratesEagersTokensThroughItsCache) {
  const torch::NoGradGuard no_grad;
  torch::manual_seed(0);
  models::Llama llama(small_llama);
  llama->eval();
  const bg::Dim fresh("length", 1, 5), past("past", 0, 20);
  std::vector<Tensor> cache(4);
  for (Tensor& slot : cache) slot = bg::lazy_tensor({1, 2, past, 8});
  const OnnxFile file(bg::wrap(llama).trace_with(models::decode_after,
                                                 bg::lazy_tensor({1, fresh}, torch::kLong), cache));
  EXPECT_EQ(file.inputs()[4], "input1.3[1, 2, past, 8]");
  EXPECT_EQ(file.outputs()[4], "input1.3.out[1, 2, length + past, 8]");

  Tensor text = torch::randint(50, {1, 5});
  std::vector<Tensor> state(5, torch::zeros({1, 2, 0, 8}));
  state[0] = text;
  while (text.size(1) <= 21) {
    state = file(state);
    ASSERT_TRUE(close_to({llama(text).select(1, -1)}, {state[0]}));
    state[0] = state[0].argmax(1, /*keepdim=*/true);
    text = torch::cat({text, state[0]}, 1);
  }
}

}  // namespace onnx_models_test
