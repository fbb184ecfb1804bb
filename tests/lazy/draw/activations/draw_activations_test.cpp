#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

#include <fstream>
#include <regex>

#include "models/gpt2.h"
#include "models/resnet.h"
#include "read_png.h"
#include "support/pictures.h"

namespace draw_activations_test {

namespace fs = std::filesystem;
using support::refuses;
using support::same_bits;
using support::wrap_lambda;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;
using Rows = bg::ActivationOptions::Rows;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::array kNanColour{0x56, 0xB4, 0xE9};
constexpr std::array kInfinityColour{0xF0, 0xE4, 0x42};
/// The pixels of a swatch in the legend, and of a cell of a short vector.
constexpr int64_t kSwatch = 64 * 14;
constexpr int64_t kCell = 24 * 16;

Tensor where_is(const Tensor& pixels, std::array<int, 3> colour) {
  return (pixels == torch::tensor(at::ArrayRef<int>(colour))).all(2);
}
int64_t count(const Tensor& pixels, std::array<int, 3> colour) {
  return where_is(pixels, colour).sum().item<int64_t>();
}

/// Puts a `dot` on PATH that notes the text on its way to the real one, and notes the log.
class DrawActivations : public testing::Test {
 protected:
  DrawActivations() {
    std::ofstream(tools_ / "dot") << "#!/bin/sh\nPATH=${PATH#*:}\ntee \"$0.input\" | dot \"$@\"\n";
    fs::permissions(tools_ / "dot", fs::perms::owner_all);
    setenv("PATH", (tools_.path().string() + ':' + path_).c_str(), 1);
    bg::set_log_level(bg::LogLevel::kWarnings);
    sinks_ = std::exchange(spdlog::get("blockgraph")->sinks(),
                           {std::make_shared<spdlog::sinks::ostream_sink_mt>(log)});
  }
  ~DrawActivations() override {
    setenv("PATH", path_.c_str(), 1);
    spdlog::get("blockgraph")->sinks() = sinks_;
  }

  /// The lines of the last picture, without markup.
  std::vector<std::string> lines() const {
    std::vector<std::string> found;
    std::istringstream source(support::read_file(tools_ / "dot.input"));
    for (std::string line; std::getline(source, line);) {
      if (line.find("<TR>") != std::string::npos)
        found.push_back(
            std::regex_replace(line.substr(line.find("<TR>")), std::regex("<[^>]*>"), ""));
    }
    return found;
  }

  /// Each row's label up to its scale: "fc  addmm · float32 10".
  std::vector<std::string> rows() const {
    std::vector<std::string> found;
    for (const std::string& line : lines()) {
      if (std::smatch match; std::regex_search(line, match, std::regex("^.*? · \\w+ \\S+")))
        found.push_back(match.str());
    }
    return found;
  }

  /// The pixels of the first sample.
  Tensor draw(const auto& net, const Tensor& x, bg::ActivationOptions options = {}) {
    options.samples = 1;
    return read_png(net.trace(x).draw_activations(file, options, x).at(0));
  }

  /// The last row that `body` gets, with the samples first. Undefined if that is its input's.
  Tensor last_row(const std::function<Tensor(Tensor)>& body, const Tensor& x,
                  int64_t batch_dim = 0) {
    Tensor last;
    const auto note = [&](const bg::Value& value, const Tensor& batch) {
      if (value.role() == bg::Role::kOutput) last = batch;
      return Rows();
    };
    draw(wrap_lambda([&](const Tensor& input) { return body(input) + 0; }), x,
         {.depth = 0, .more_rows = note, .batch_dim = batch_dim, .width = 640});
    return last;
  }

  const support::Scratch scratch;
  const fs::path file = scratch / "a.png";
  std::ostringstream log;

 private:
  support::Scratch tools_;
  std::string path_ = std::getenv("PATH");
  std::vector<spdlog::sink_ptr> sinks_;
};

nn::Sequential small_cnn() {
  torch::manual_seed(0);
  return nn::Sequential({{"conv", nn::Conv2d(3, 4, 3)},
                         {"norm", nn::BatchNorm2d(4)},
                         {"act", nn::ReLU(nn::ReLUOptions().inplace(true))},
                         {"flat", nn::Flatten()},
                         {"drop", nn::Dropout()},
                         {"fc", nn::Linear(64, 5)}});
}

TEST_F(DrawActivations, WritesAPictureASampleAndLeavesTheModel) {
  nn::Sequential model = small_cnn();
  const Tensor x = torch::randn({3, 3, 6, 6});
  const auto traced = bg::wrap(model).trace(x);
  const std::vector<Tensor> before = support::state_of(*model);
  const auto paths =
      traced.draw_activations(scratch / "new/a.png", {.samples = 2, .width = 800}, x);
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
  EXPECT_THAT(paths, ElementsAre(scratch / "new/a-0.png", scratch / "new/a-1.png"));
  EXPECT_EQ(read_png(paths[0]).size(1), 800);
  EXPECT_FALSE(same_bits(read_png(paths[0]), read_png(paths[1])));
  EXPECT_THAT(lines()[0], StartsWith("Activations of Sequential: sample 1 in a batch of 3"));
  EXPECT_THAT(rows(),
              ElementsAre("argument 0  input · float32 3×6×6", "conv  conv2d · float32 4×4×4",
                          "norm  batch_norm · float32 4×4×4", "act  relu_ · float32 4×4×4",
                          "drop  dropout · float32 64", "fc  addmm · float32 5"));
  EXPECT_EQ(
      traced.draw_activations(file, {.samples = 9}, x.contiguous(at::MemoryFormat::ChannelsLast))
          .size(),
      3);
  EXPECT_THAT(log.str(), IsEmpty());
}

TEST_F(DrawActivations, ShadesEachValueByItsPlaceInTheRange) {
  const Tensor x = torch::tensor({{10.F, 73.F, 31.F, 52.F}, {10.F, 10.F, 10.F, 10.F}});
  const Tensor pixels = draw(wrap_lambda([](const Tensor& input) { return input.neg_(); }), x);
  EXPECT_EQ(x[0][0].item<float>(), 10);
  EXPECT_THAT(lines(), AllOf(Contains(HasSubstr("input · float32 4 · 10 to 73 · largest at 1")),
                             Contains(HasSubstr("neg_ · float32 4 · -73 to -10 · largest at 0"))));
  const Tensor strips = pixels.slice(1, 12, 12 + 4 * 24, 24).select(2, 0);
  const auto lines_like = [&](std::array<int, 4> greys) {
    return (strips == torch::tensor(at::ArrayRef<int>(greys))).all(1).sum().item<int64_t>();
  };
  EXPECT_EQ(lines_like({0, 255, 85, 170}), 16);
  EXPECT_EQ(lines_like({255, 0, 170, 85}), 16);
}

TEST_F(DrawActivations, AnOutlierSetsTheScaleOfAnInputAlone) {
  const Tensor x = torch::zeros({1, 1, 10, 10});
  x[0][0][0][0] = 100;
  draw(wrap_lambda([](const Tensor& input) { return input * 1; }), x);
  EXPECT_THAT(lines(),
              AllOf(Contains(HasSubstr("input · float32 1×10×10 · 0 to 100")),
                    Contains(HasSubstr("mul · float32 1×10×10 · 0 to 100, shaded 0 to 31"))));
}

TEST_F(DrawActivations, ShowsThreeInputChannelsInColour) {
  const Tensor green = torch::zeros({1, 3, 2, 2});
  green[0][1] = 1;
  EXPECT_EQ(count(draw(wrap_lambda([](const Tensor& x) { return x * 2; }), green), {0, 255, 0}),
            48 * 48);
}

TEST_F(DrawActivations, FollowsTheBatchWhereEverySizeIsAlike) {
  const Tensor x = torch::randn({2, 2, 2});
  const Tensor w = torch::randn({2, 2});
  const auto gives = [&](const std::function<Tensor(Tensor)>& body, const Tensor& expected) {
    return same_bits(last_row(body, x), expected);
  };
  EXPECT_TRUE(gives([](Tensor t) { return t.transpose(0, 2); }, x.transpose(1, 2)));
  EXPECT_TRUE(gives([](Tensor t) { return t.view({4, 2}).exp(); }, x.exp()));
  EXPECT_TRUE(gives([](Tensor t) { return t.transpose(0, 1).reshape({4, 2}); }, x));
  EXPECT_TRUE(gives([](Tensor t) { return t.permute({1, 2, 0}).sum(0); }, x.sum(1)));
  EXPECT_TRUE(gives([](Tensor t) { return torch::stack({t, t}); }, torch::stack({x, x}, 1)));
  EXPECT_TRUE(gives([](Tensor t) { return torch::cat({t, -t}).chunk(2)[1]; }, -x));
  EXPECT_TRUE(gives([](Tensor t) { return torch::einsum("b...j->j...b", {t}).abs(); },
                    x.abs().transpose(1, 2)));
  EXPECT_TRUE(
      gives([&](Tensor t) { return w.mm(t.select(1, 0).t()); }, w.mm(x.select(1, 0).t()).t()));
  EXPECT_TRUE(gives([](Tensor t) { return t.select(1, 0) * torch::ones({2, 1, 1}); },
                    x.slice(1, 0, 1).expand({2, 2, 2})));
  EXPECT_TRUE(gives(
      [](Tensor t) {
        const Tensor filled = torch::empty({2, 2, 2});
        for (const int step : {0, 1}) filled[step].copy_(t.select(1, step));
        return filled;
      },
      x));
  EXPECT_TRUE(same_bits(last_row([](Tensor t) { return t.sum(0); }, x, 1), x.sum(0)));
  nn::GRU gru(nn::GRUOptions(2, 2).num_layers(2).batch_first(true));
  const auto state = [&](Tensor t) { return std::get<1>(gru(t)); };
  EXPECT_TRUE(gives(state, state(x).transpose(0, 1)));

  EXPECT_TRUE(gives([](Tensor t) { return t.mean(0); }, {}));
  EXPECT_TRUE(gives([](Tensor t) { return t[1]; }, {}));
  EXPECT_TRUE(gives([](Tensor t) { return t.flatten(1).t().mm(t.flatten(1)); }, {}));
  EXPECT_TRUE(gives([&](const Tensor&) { return w * 2; }, {}));
}

TEST_F(DrawActivations, ABatchOfOneGetsTheSameRows) {
  nn::TransformerEncoderLayer layer(nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(4));
  const auto rows_of = [&](int64_t samples) {
    draw(bg::wrap(layer), torch::randn({3, samples, 4}), {.batch_dim = 1, .width = 640});
    return rows();
  };
  const std::vector<std::string> expected = rows_of(2);
  EXPECT_THAT(expected, Contains("self_attn  softmax · float32 2×3×3"));
  EXPECT_EQ(rows_of(1), expected);
}

TEST_F(DrawActivations, SelectsBlocksAndDepths) {
  models::Gpt2 model(
      models::Gpt2Config{.vocabulary = 11, .context = 4, .width = 8, .layers = 2, .heads = 2});
  model->eval();
  const auto net = bg::wrap(model);
  // As many samples as tokens, so that the positions look like a batch.
  const Tensor tokens = torch::randint(11, {4, 4}, torch::kLong);
  draw(net, tokens, {.depth = 1});
  EXPECT_THAT(rows(), ElementsAre("argument 0  input · int64 4", "wte  Embedding · float32 4×8",
                                  "Gpt2  add · float32 4×8", "h  ModuleList · float32 4×8",
                                  "ln_f  LayerNorm · float32 4×8", "Gpt2  linear · float32 4×11"));
  draw(net, tokens, {.blocks = {"h.0.mlp", "h.1"}, .depth = 0});
  EXPECT_THAT(rows(), ElementsAre(StartsWith("argument 0"), "h.0.mlp  Gpt2Mlp · float32 4×8",
                                  "h.1  Gpt2Block · float32 4×8"));
  draw(net, tokens, {.blocks = {"h.1.attn"}});
  EXPECT_THAT(rows(),
              AllOf(Contains("h.1.attn  scaled_dot_product_attention · float32 2×4×4"),
                    Not(Contains(testing::ContainsRegex("h.0|view|split|transpose|reshape")))));
}

struct Reverse : torch::autograd::Function<Reverse> {
  using Context = torch::autograd::AutogradContext;
  static Tensor forward(Context* /*context*/, const Tensor& x) { return x.exp(); }
  static std::vector<Tensor> backward(Context* /*context*/, const std::vector<Tensor>& given) {
    return {-given[0]};
  }
};

TEST_F(DrawActivations, TakesALossWithSeveralArgumentsAndACustomFunction) {
  const auto loss = [](nn::LinearImpl& fc, const Tensor& x, const Tensor& y, const Tensor& weights,
                       double scale) {
    return ((Reverse::apply(fc.forward(x)) - y) * (weights * scale)).mean();
  };
  const Tensor x = torch::randn({2, 4});
  const Tensor y = torch::randn({2, 3});
  const Tensor weights = torch::rand(3);
  const auto traced = bg::wrap(nn::Linear(4, 3)).trace_with(loss, x, y, weights, 2.0);
  traced(x, y, weights, 2.0).backward();
  traced.draw_activations(file, {}, x, y, weights, 2.0);
  EXPECT_THAT(rows(),
              ElementsAre(StartsWith("argument 0"), StartsWith("argument 1"), HasSubstr("addmm"),
                          HasSubstr("exp"), HasSubstr("sub"), HasSubstr("mul · float32 3")));
}

TEST_F(DrawActivations, AFrozenResNetKeepsEveryRow) {
  models::ResNet model = models::resnet18();
  for (const Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  draw(bg::wrap(model), torch::randn({2, 3, 32, 32}), {.row_height = 32});
  // The input, 20 convolutions and their norms, 17 ReLUs, 8 sums, 2 pools and the head.
  EXPECT_EQ(rows().size(), 1 + 2 * 20 + 17 + 8 + 2 + 1);
  EXPECT_THAT(rows(), Contains("layer1.0.relu (2nd call)  relu_ · float32 64×8×8"));
}

TEST_F(DrawActivations, ACallbackAddsRowsAndCannotChangeTheRun) {
  const auto net = wrap_lambda([](const Tensor& x) { return x + 1; });
  const Tensor x = torch::ones({2, 3});
  const std::string name = R"(Feed "F" <b>&amp; \N [слой] 層)";
  draw(net, x, {.more_rows = [&](const bg::Value& value, const Tensor& batch) {
         return value.role() == bg::Role::kInput ? Rows{{name, batch.mul_(5).sum(1)}} : Rows();
       }});
  EXPECT_THAT(
      lines(),
      Contains(StartsWith(
          R"(Feed &#34;F&#34; &#60;b&#62;&#38;amp; \\N [слой&#93; 層  added · float32 scalar · all 15)")));
  EXPECT_THAT(lines().back(), HasSubstr("add · float32 3 · all 2"));
  const auto adding = [&](const std::function<Tensor(Tensor)>& make) {
    draw(net, x,
         {.more_rows = [&](auto&, const Tensor& batch) { return Rows{{"mine", make(batch)}}; }});
  };
  EXPECT_TRUE(refuses([&] { adding([](Tensor t) { return t.t(); }); },
                      {"\"mine\"", "float32[3, 2]", "2 samples"}));
  EXPECT_TRUE(refuses([&] { adding([](Tensor t) { return t.sum(7); }); },
                      {"more_rows failed on argument 0"}));
}

TEST_F(DrawActivations, AClosedBlockShowsItsResultOnceThatIsFilled) {
  const auto net = bg::wrap(nn::Sequential(nn::Functional([](const Tensor& x) {
    Tensor y = x * 0;
    for (int column = 0; column < 3; ++column) y.select(1, column).fill_(7);
    return y;
  })));
  draw(net, torch::ones({2, 3}), {.depth = 1});
  EXPECT_THAT(lines().back(), HasSubstr("Functional · float32 3 · all 7"));
}

TEST_F(DrawActivations, ShowsTheVarianceInRed) {
  const auto net = wrap_lambda([](const Tensor& x) { return x; });
  const Tensor x = torch::tensor({{1.F, 1.F, 0.F}, {1.F, 1.F, 4.F}});
  constexpr std::array kMost{0x67, 0x00, 0x0D};
  EXPECT_EQ(count(draw(net, x), kMost), 0);
  EXPECT_EQ(count(draw(net, x, {.variance = true}), kMost), kCell + 14);
  EXPECT_THAT(lines().back(), StartsWith("its variance  0 to 4 · largest at 2"));
  EXPECT_EQ(count(draw(net, x.slice(0, 0, 1), {.variance = true}), kMost), 0);
  EXPECT_THAT(lines()[0], HasSubstr("batch of 1, so no variance"));
}

TEST_F(DrawActivations, ColoursNanAndInfinityAndNamesTheFirstBlock) {
  const auto net = bg::wrap(nn::Sequential({{"fine", nn::Functional(torch::relu)},
                                            {"log", nn::Functional(torch::log)},
                                            {"root", nn::Functional(torch::sqrt)},
                                            {"last", nn::Functional(torch::neg)}}));
  const Tensor x = torch::tensor({{0.F, 0.5F, 2.F, 3.F}});
  const Tensor pixels = draw(net, x);
  EXPECT_EQ(count(pixels, kInfinityColour), kSwatch + kCell);
  EXPECT_EQ(count(pixels, kNanColour), kSwatch + 4 * kCell);
  EXPECT_THAT(lines().back(), StartsWith("last  2 NaN  neg"));
  log.str("");
  draw(net, x, {.blocks = {"last"}});
  EXPECT_THAT(log.str(),
              AllOf(HasSubstr("first infinity is made by log in log"),
                    HasSubstr("first NaN is made by sqrt in root"), Not(HasSubstr("last"))));
  EXPECT_THAT(lines(), Contains(StartsWith("The first NaN is made by sqrt in root")));
}

TEST_F(DrawActivations, TracesNanToAWeightOrAnArgument) {
  const auto net = bg::wrap(small_cnn());
  const Tensor x = torch::randn({2, 3, 6, 6});
  net["fc.weight"].origin().tensor.detach()[0][0] = kNan;
  draw(net, x);
  EXPECT_THAT(log.str(), AllOf(HasSubstr("addmm in fc"), HasSubstr("from one in fc.weight")));
  x[1][0][0][0] = kNan;
  draw(net, x);
  EXPECT_THAT(log.str(), HasSubstr("first NaN is in argument 0"));
}

TEST_F(DrawActivations, WrapsWideLayersAndHidesNoNan) {
  const auto net = wrap_lambda([](const Tensor& x) { return x; });
  const auto nans = [&](at::IntArrayRef sizes) {
    const Tensor pixels = draw(net, torch::full(sizes, kNan), {.width = 640});
    EXPECT_EQ(pixels.size(1), 640);
    return count(pixels, kNanColour) - kSwatch;
  };
  EXPECT_EQ(nans({1, 5000}), 5000 * 16);
  EXPECT_EQ(nans({1, 200, 20, 20}), 200 * 20 * 20);
  EXPECT_THAT(lines().back(), HasSubstr("no finite value"));
  nans({1, 100'000, 2, 2});
  EXPECT_THAT(lines().back(), HasSubstr("· the first 39,424 channels"));

  const Tensor large = torch::rand({1, 1024, 1024});
  large[0][500][500] = kNan;
  EXPECT_EQ(count(draw(net, large, {.row_height = 130}), kNanColour), kSwatch + 1);
  EXPECT_THAT(lines().back(), HasSubstr("averaged to 128×128"));
}

TEST_F(DrawActivations, EveryRowOfALongPictureHasItsLabel) {
  const auto net = wrap_lambda([](Tensor t) {
    for (int step = 0; step < 1100; ++step) t = t.neg();
    return t;
  });
  const Tensor pixels = draw(net, torch::tensor({{0.F, 1.F}}), {.width = 640});
  // Every other row is the same, label and strip, from the first op to the last.
  constexpr int64_t kPair = 2 * (8 + 22 + 18);
  const Tensor pairs = pixels.slice(0, -12 - 550 * kPair, -12).reshape({550, kPair, 640, 3});
  EXPECT_TRUE(torch::equal(pairs, pairs[0].expand_as(pairs)));
  EXPECT_GT((pairs[0].slice(0, 8, 30) < 128).sum().item<int64_t>(), 100);
}

TEST_F(DrawActivations, TakesOddTensors) {
  const auto net = wrap_lambda([](const Tensor& x) { return x * 1; });
  const auto label_of = [&](const Tensor& x) {
    draw(net, x, {.variance = true, .width = 640});
    return testing::PrintToString(lines());
  };
  EXPECT_THAT(label_of(torch::full({1, 2, 3, 3}, 0.5)), HasSubstr("all 0.5"));
  EXPECT_THAT(label_of(torch::ones({2, 0, 3})), HasSubstr("empty"));
  EXPECT_THAT(label_of(torch::tensor({true, false})), HasSubstr("0 to 1"));
  EXPECT_THAT(label_of(torch::full({2, 2}, c10::complex<float>(3, 4))), HasSubstr("all 5"));
  EXPECT_THAT(label_of(torch::arange(8).view({2, 1, 2, 1, 2}).to(torch::kBFloat16)),
              HasSubstr("0 to 7"));
  EXPECT_THAT(label_of(torch::tensor({{-1e308, 1e308}}, torch::kDouble)),
              HasSubstr("-1e+308 to 1e+308"));
  EXPECT_THAT(log.str(), IsEmpty());
}

TEST_F(DrawActivations, AnEmptyBatchHasNoPicture) {
  const Tensor x = torch::ones({0, 4});
  EXPECT_THAT(bg::wrap(nn::Linear(4, 2)).trace(x).draw_activations(file, {}, x), IsEmpty());
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

struct Counting : nn::Module {
  Tensor forward(const Tensor& x) { return x * ++calls; }
  int64_t calls = 0;
};

TEST_F(DrawActivations, ShowsForwardAsItIsNow) {
  const auto model = std::make_shared<Counting>();
  const Tensor x = torch::ones({2, 3});
  const auto traced = bg::wrap(model).trace(x);
  traced(x);
  Tensor last;
  const auto note = [&](const bg::Value& /*value*/, const Tensor& batch) {
    last = batch;
    return bg::ActivationOptions::Rows();
  };
  traced.draw_activations(file, {.samples = 1, .more_rows = note}, x);
  EXPECT_TRUE(support::same_bits(last, x * 2));
  EXPECT_EQ(model->calls, 1);
}

TEST_F(DrawActivations, AFailureNamesItsCauseAndLeavesNoFile) {
  const auto net = bg::wrap(small_cnn());
  const Tensor x = torch::randn({2, 3, 6, 6});
  const auto traced = net.trace(x);
  const auto with = [&](const bg::ActivationOptions& options) {
    return [&, options] { traced.draw_activations(file, options, x); };
  };
  EXPECT_TRUE(refuses(with({.samples = 0}), {"samples is 0"}));
  EXPECT_TRUE(refuses(with({.blocks = {"cnov"}}), {"Did you mean \"conv\""}));
  EXPECT_TRUE(refuses(with({.blocks = {"fc.bias"}}), {"no op ran in fc.bias"}));
  EXPECT_TRUE(refuses(with({.depth = -1}), {"depth is -1"}));
  EXPECT_TRUE(refuses(with({.batch_dim = 4}), {"no argument has a dimension 4"}));
  EXPECT_TRUE(refuses(with({.width = 10}), {"width is 10"}));
  EXPECT_TRUE(refuses(with({.row_height = 0}), {"row_height is 0"}));
  EXPECT_TRUE(
      refuses([&] { traced.draw_activations(scratch / "a.svg", {}, x); }, {".svg", ".png"}));
  EXPECT_TRUE(
      refuses([&] { traced.draw_activations("/dev/null/a.png", {}, x); }, {"cannot write"}));
  EXPECT_TRUE(refuses([&] { traced.draw_activations(file, {}, x[0]); }, {"argument 0"}));
  EXPECT_TRUE(
      refuses([&] { traced.draw_activations(file, {}, bg::lazy_tensor(x.sizes())); }, {"no data"}));
  const auto deep = wrap_lambda([](Tensor t) {
    for (int step = 0; step < 2000; ++step) t = t + 1;
    return t;
  });
  EXPECT_TRUE(refuses([&] { draw(deep, x); }, {"2,001 rows", "depth"}));
  setenv("PATH", scratch.path().c_str(), 1);
  EXPECT_TRUE(refuses(with({}), {"Install Graphviz"}));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

TEST_F(DrawActivations, ATallTensorIsNoSliver) {
  const Tensor pixels =
      draw(wrap_lambda([](const Tensor& input) { return input * 0; }), torch::rand({1, 2000, 8}));
  EXPECT_GT((pixels.sum(2) == 0).sum(1).max().item<int64_t>(), 150);
}

}  // namespace draw_activations_test
