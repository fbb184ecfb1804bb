#include "lazy/onnx/hard_values.h"
#include "models/bert.h"
#include "models/decoding.h"
#include "models/detector.h"
#include "models/gpt2.h"
#include "models/moe.h"
#include "models/resnet.h"
#include "models/translator.h"
#include "models/unet.h"
#include "models/vit.h"
#include "support/onnx_files.h"

namespace onnx_models_test {

using support::close_to;
using support::OnnxFile;
using testing::ElementsAre;

const bg::Dim batch("batch", 1, 3), length("length", 1, 24);
const models::LlamaConfig small_llama{50, 32, 48, 2, 4, 2};

/// Compares a file with eager within 1e-4 on each call, here and in the other engines.
class Comparison {
 public:
  Comparison(std::string title, const OnnxFile& file) : title_(std::move(title)), file_(file) {}
  ~Comparison() { keep_for_other_engines(title_, file_, trials_); }

  void add(const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected) {
    rule_cases::Trial& trial = trials_.emplace_back("ordinary", inputs);
    for (const Tensor& result : expected) {
      trial.expected.push_back(result.detach());
      trial.allowed.push_back((result.detach().to(at::kDouble).abs() + 1) * 1e-4);
    }
    EXPECT_TRUE(meets(trial, file_(inputs))) << inputs[0].sizes();
  }

 private:
  std::string title_;
  const OnnxFile& file_;
  std::vector<rule_cases::Trial> trials_;
};

template <class Model>
void check(Model model, const Tensor& example, const std::vector<Tensor>& inputs,
           const std::string& output, const bg::OnnxOptions& options = {}) {
  model->eval();
  const OnnxFile file(bg::wrap(model).trace(example), options);
  EXPECT_THAT(file.outputs(), ElementsAre(output));
  Comparison comparison("Float " + model->name(), file);
  for (const Tensor& x : inputs) comparison.add({x}, {model(x)});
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

TEST(OnnxModels, AMixtureOfExpertsIsRefusedWhereItSkipsAnExpert) {
  models::Moe model;
  model->eval();
  const auto traced = bg::wrap(model).trace(torch::randn({8, 16}));
  EXPECT_TRUE(
      support::refuses([&] { OnnxFile{traced}; }, {"=0", "layers.0 (moe.h:", "depends on values"}));
}

TEST(OnnxModels, ADetectorGivesAsManyBoxesAsEager) {
  const torch::NoGradGuard no_grad;
  torch::manual_seed(0);
  models::Detector model(models::DetectorConfig{.threshold = 0.6, .limit = 40});
  model->eval();
  model->forward(torch::zeros({1, 3, 64, 64}));
  const bg::Dim images("batch", 1, 8), height("height", 32, 1024), width("width", 32, 1024);
  const OnnxFile file(bg::wrap(model).trace(bg::lazy_tensor({images, 3, height, width})));
  EXPECT_THAT(file.outputs(),
              ElementsAre("output.0[min(count0, 40)]", "output.1[min(count0, 40), 4]",
                          "output.2[min(count0, 40)]", "output.3[min(count0, 40)]"));
  EXPECT_EQ(model->grid.size(0), 8);
  Comparison comparison("Float Detector", file);
  std::set<int64_t> counts;
  for (const Tensor& x :
       {torch::zeros({1, 3, 32, 32}), torch::randn({1, 3, 33, 47}) * 20,
        torch::randn({3, 3, 64, 64}) * 20, torch::randn({2, 3, 1024, 200}) * 20}) {
    const auto results = coverage::flat(model(x));
    counts.insert(results[0].size(0));
    comparison.add({x}, results);
  }
  EXPECT_THAT(counts, testing::IsSupersetOf({0, 40}));
  EXPECT_GT(counts.size(), 2);
}

TEST(OnnxModels, ATranslatorTakesRealRanges) {
  const torch::NoGradGuard no_grad;
  models::Translator model(models::TranslatorConfig{50, 16, 2, 1});
  model->eval();
  const bg::Dim rows("batch", 1, 8), words("words", 1, 512), target("target", 1, 256);
  const OnnxFile file(bg::wrap(model).trace(bg::lazy_tensor({rows, words}, torch::kLong),
                                            bg::lazy_tensor({rows, target}, torch::kLong)));
  EXPECT_FALSE(model->positions.defined());
  EXPECT_THAT(file.metadata().at("blockgraph.confirmed"), testing::EndsWith("of 1048576 points"));
  Comparison comparison("Float Translator", file);
  for (const auto& [count, from, to] : {std::tuple(1, 1, 1), {3, 17, 9}, {1, 512, 256}}) {
    const std::vector<Tensor> inputs{torch::randint(50, {count, from}),
                                     torch::randint(50, {count, to})};
    comparison.add(inputs, {model(inputs[0], inputs[1])});
  }
}

TEST(OnnxModels, ATranslatorDecodesThroughItsGrowingCache) {
  const torch::NoGradGuard no_grad;
  models::Translator model(models::TranslatorConfig{50, 16, 2, 2, 24});
  model->eval();
  const bg::Dim past("past", 0, 23), words("words", 1, 24);
  std::vector<Tensor> cache(2);
  for (Tensor& slot : cache)
    slot = bg::lazy_tensor({batch, 2, past.where(past + length <= 24), 16});
  const OnnxFile file(bg::wrap(model).trace_with(
      &models::TranslatorImpl::decode, bg::lazy_tensor({batch, words}, torch::kLong),
      bg::lazy_tensor({batch, words, 16}), bg::lazy_tensor({batch, length}, torch::kLong), cache));
  // One source is nothing but padding, so that its queries may see no key.
  const Tensor source = torch::randint(50, {3, 7}) * torch::arange(3).clamp_max(1).unsqueeze(1);
  const Tensor memory = model->encode(source);
  Comparison comparison("Float Translator's decoder", file);
  cache = model->empty_cache(3);
  for (const int64_t count : {4, 1, 1, 17, 1}) {
    const std::vector<Tensor> inputs{source, memory, torch::randint(50, {3, count}), cache[0],
                                     cache[1]};
    const Tensor logits = model->decode(source, memory, inputs[2], cache);
    comparison.add(inputs, {logits, cache[0], cache[1]});
  }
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
