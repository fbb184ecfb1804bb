// Ports of the Python models of files/make.py, with the usual mistakes planted in them.

#include "blocks/exported/files.h"

namespace {

using namespace support;
using namespace support::exported;
using testing::HasSubstr;

enum class Slip : uint8_t { kNone, kEpsilon, kApproximation, kPadding, kScale };

struct PortedLayer : nn::Module {
  explicit PortedLayer(Slip planted) : slip(planted) {}
  Tensor forward(const Tensor& x) {
    const int64_t batch = x.size(0), length = x.size(1);
    const auto parts = qkv(norm(x)).view({batch, length, 3, 2, 4}).permute({2, 0, 3, 1, 4});
    // Python has one op for these, so the two differ by rounding.
    const Tensor future = torch::ones({length, length}, torch::kBool).triu(1);
    const Tensor scores = parts[0].matmul(parts[1].mT()) / (slip == Slip::kScale ? 4 : 2);
    const Tensor y = scores.masked_fill(future, -1e30).softmax(-1).matmul(parts[2]);
    return x + 0.5 * out(act(y.transpose(1, 2).reshape({batch, length, 8})));
  }
  Slip slip;
  nn::LayerNorm norm = register_module(
      "norm", nn::LayerNorm(nn::LayerNormOptions({8}).eps(slip == Slip::kEpsilon ? 1e-3 : 1e-5)));
  nn::Linear qkv = register_module("qkv", nn::Linear(8, 24));
  nn::GELU act = register_module(
      "act",
      nn::GELU(nn::GELUOptions().approximate(slip == Slip::kApproximation ? "tanh" : "none")));
  nn::Linear out = register_module("out", nn::Linear(8, 8));
};

/// Its second layer has the slip.
struct PortedLanguage : nn::Module {
  PortedLanguage(Slip slip, const std::string& name_of_layers) {
    register_module(name_of_layers, layers);
    layers->push_back(std::make_shared<PortedLayer>(Slip::kNone));
    layers->push_back(std::make_shared<PortedLayer>(slip));
  }
  Tensor forward(const Tensor& ids) {
    Tensor x = embed(ids) + positions.slice(0, 0, ids.size(1));
    for (const auto& layer : *layers) x = layer->as<PortedLayer>()->forward(x);
    return head(x) * 0.5;
  }
  nn::Embedding embed = register_module("embed", nn::Embedding(16, 8));
  Tensor positions = register_buffer("positions", torch::zeros({12, 8}));
  nn::ModuleList layers;
  nn::Linear head = register_module("head", nn::Linear(nn::LinearOptions(8, 16).bias(false)));
};

struct PortedResidual : nn::Module {
  explicit PortedResidual(Slip slip)
      : conv(register_module(
            "conv", nn::Conv2d(nn::Conv2dOptions(4, 4, 3).bias(false).padding(1).padding_mode(
                        slip == Slip::kPadding ? nn::Conv2dOptions::padding_mode_t(torch::kReflect)
                                               : torch::kZeros)))) {}
  Tensor forward(const Tensor& x) { return relu(relu(norm(conv(x))) + x); }
  nn::Conv2d conv;
  nn::BatchNorm2d norm = register_module("norm", nn::BatchNorm2d(4));
  nn::ReLU relu = register_module("relu", nn::ReLU(nn::ReLUOptions(/*inplace=*/true)));
};

struct PortedConvNet : nn::Module {
  explicit PortedConvNet(Slip slip, int64_t padding = 0)
      : stem(register_module("stem", nn::Conv2d(nn::Conv2dOptions(3, 4, 3).padding(padding)))),
        layers(
            register_module("layers", nn::Sequential(std::make_shared<PortedResidual>(Slip::kNone),
                                                     std::make_shared<PortedResidual>(slip)))) {}
  Tensor forward(const Tensor& image) {
    return head(drop(layers->forward(stem(image)).mean({2, 3})));
  }
  nn::Conv2d stem;
  nn::Sequential layers;
  nn::Dropout drop = register_module("drop", nn::Dropout(0.25));
  nn::Linear head = register_module("head", nn::Linear(4, 5));
};

template <class Port>
bg::Comparison compare_port(
    const std::shared_ptr<Port>& port, const std::string& name,
    const std::function<void()>& after_loading = [] {}) {
  const auto original = load(name);
  bg::load_weights(bg::wrap(port), file(name + ".pt2"));
  after_loading();
  return bg::compare(bg::wrap(port), bg::wrap(original), original->sample_inputs()[0]);
}

std::string compare_language(Slip slip) {
  return c10::str(compare_port(std::make_shared<PortedLanguage>(slip, "layers"), "language"));
}

TEST(Compare, AFaithfulPortAgreesAndNeitherNetChanges) {
  EXPECT_THAT(compare_language(Slip::kNone), HasSubstr("All 14 paired calls agree"));
  const auto port = std::make_shared<PortedConvNet>(Slip::kNone);
  Tensors before;
  const bg::Comparison training =
      compare_port(port, "conv_train", [&] { before = state_of(*port); });
  EXPECT_TRUE(training.agrees()) << training;
  EXPECT_EQ(training.rows.back().output, 0);
  EXPECT_TRUE(same_bits(before, state_of(*port)));
}

TEST(Compare, FindsAnotherEpsilonAndApproximation) {
  EXPECT_THAT(compare_language(Slip::kEpsilon),
              HasSubstr("arises in layers.1.norm: eps is 0.001 against 1e-05."));
  EXPECT_THAT(compare_language(Slip::kApproximation),
              HasSubstr("arises in layers.1.act: approximate is tanh against none."));
}

TEST(Compare, BlamesTheCallerForWhatEntersABlock) {
  EXPECT_THAT(compare_language(Slip::kScale),
              HasSubstr("arises in layers.1, before it calls layers.1.act."));
}

TEST(Compare, FindsATransposedWeight) {
  const auto port = std::make_shared<PortedLanguage>(Slip::kNone, "layers");
  const auto transpose = [&] {
    const Tensor weight = port->named_parameters()["layers.0.out.weight"].detach();
    weight.copy_(weight.t().clone());
  };
  EXPECT_THAT(c10::str(compare_port(port, "language", transpose)),
              HasSubstr("arises in layers.0.out: weight is transposed."));
}

TEST(Compare, FindsPaddingAndAForgottenEval) {
  const auto report = [](Slip slip, int64_t padding, bool evaluates) {
    const auto port = std::make_shared<PortedConvNet>(slip, padding);
    port->train(!evaluates);
    return c10::str(compare_port(port, "conv_eval"));
  };
  EXPECT_THAT(report(Slip::kPadding, 0, true), HasSubstr("arises in layers.1.conv"));
  EXPECT_THAT(
      report(Slip::kNone, 1, true),
      HasSubstr("arises in stem: [2, 4, 6, 6] against [2, 4, 4, 4], padding is 1 against 0."));
  EXPECT_THAT(report(Slip::kNone, 0, false),
              HasSubstr("arises in layers.0.norm: training is true against false."));
}

TEST(Compare, PairsBlocksByAMapAndHeedsTheTolerance) {
  const auto port = bg::wrap(std::make_shared<PortedLanguage>(Slip::kEpsilon, "h"));
  const auto original = bg::wrap(load("language"));
  const auto rename = [](const std::string& key) {
    return bg::KeyMapping{key.starts_with("layers") ? "h" + key.substr(6) : key};
  };
  bg::load_weights(port, file("language.pt2"), {.map_key = rename});
  const Tensor ids = Expected("language").inputs()[0];
  EXPECT_THAT(bg::compare(port, original, ids).unpaired, testing::Contains("layers.1.norm"));
  const bg::Comparison mapped = bg::compare(port, original, {.paths = {{"h", "layers"}}}, ids);
  EXPECT_EQ(mapped.rows.at(mapped.first.value()).path, "h.1.norm");
  EXPECT_TRUE(mapped.unpaired.empty());
  EXPECT_TRUE(bg::compare(port, original, {.tolerance = 0.1}, ids).agrees());
  EXPECT_TRUE(
      refuses([&] { bg::compare(port, original, {.paths = {{"h", "layer"}}}, ids); }, {"layers"}));
}

TEST(Compare, ANanDiffersUnlessBothHaveIt) {
  const auto root = wrap_lambda([](const Tensor& x) { return x.sqrt(); });
  const auto safe = wrap_lambda([](const Tensor& x) { return x.abs().sqrt(); });
  const Tensor x = torch::tensor({4.0, -1.0});
  EXPECT_TRUE(bg::compare(root, root, x).agrees());
  EXPECT_FALSE(bg::compare(root, safe, x).agrees());
  EXPECT_FALSE(bg::compare(safe, root, x).agrees());
}

TEST(Compare, NeitherAMaskNorADtypeHidesADifference) {
  const auto masked = [](double factor) {
    return wrap_lambda([=](const Tensor& x) { return (x * factor).masked_fill(x > 2, -1e9); });
  };
  const Tensor x = torch::tensor({1.0, 2.0, 3.0});
  EXPECT_TRUE(bg::compare(masked(1), masked(1), x).agrees());
  EXPECT_FALSE(bg::compare(masked(1), masked(-7), x).agrees());
  EXPECT_FALSE(bg::compare(wrap_lambda([](const Tensor& y) { return y.to(torch::kLong); }),
                           wrap_lambda([](const Tensor& y) { return y * 1; }), x)
                   .agrees());
}

TEST(Compare, DrawsTheDifferenceInColour) {
  bg::Comparison comparison =
      compare_port(std::make_shared<PortedLanguage>(Slip::kApproximation, "layers"), "language");
  comparison.rows[1].class_name = "<b>\"";
  const Scratch scratch;
  bg::draw(comparison, scratch / "port.svg");
  const std::string picture = bytes_of(scratch / "port.svg");
  EXPECT_THAT(picture, HasSubstr("approximate is tanh against none"));
  EXPECT_THAT(picture, HasSubstr("fill=\"#f58a45\""));
  EXPECT_THAT(picture, HasSubstr("&lt;b&gt;"));
  EXPECT_TRUE(refuses([&] { bg::draw(comparison, scratch / "port.html"); }, {".svg"}));
}

}  // namespace
