// What a loaded program is, and what it computes.

#include <torch/library.h>

#include <thread>

#include "blocks/exported/files.h"
#include "support/logs.h"

namespace {

using namespace support;
using namespace support::exported;
using testing::ElementsAre;
using testing::HasSubstr;

Tensor twice(const Tensor& x, double shift) { return 2 * x + shift; }

class ExportedFile : public testing::TestWithParam<std::string> {};

TEST_P(ExportedFile, GivesPythonsResultsGradientsAndBuffers) {
  const auto model = load(GetParam());
  Expected(GetParam()).check(*model, [&](const Tensors& x) { return model->forward(x); });
}

TEST_P(ExportedFile, DoesSoThroughATraceAndItsGraph) {
  const auto model = load(GetParam());
  const auto net = bg::wrap(model);
  Expected(GetParam()).check(*model, [&](const Tensors& x) { return edited(net.trace(x))(x); });
}

TEST_P(ExportedFile, HasItsSampleInputs) {
  const Tensors samples = load(GetParam())->sample_inputs();
  EXPECT_TRUE(same_bits(samples[0], Expected(GetParam()).inputs()[0]));
}

INSTANTIATE_TEST_SUITE_P(, ExportedFile,
                         testing::Values("conv_train", "conv_eval", "conv_functional", "language",
                                         "effects", "control", "even", "conv_train_2_11",
                                         "language_2_11", "effects_2_11", "control_2_11"),
                         [](const auto& info) { return info.param; });

TEST(Exported, HasPythonsPathsClassesAndTies) {
  const auto model = load("language");
  const auto net = bg::wrap(model);
  std::vector<std::string> modules;
  for (const bg::Block& block : net.modules())
    modules.push_back(block.path() + ':' + block.class_name());
  modules.resize(8);
  EXPECT_THAT(modules,
              ElementsAre(":Language", "embed:Embedding", "layers:ModuleList", "layers.0:Layer",
                          "layers.0.norm:LayerNorm", "layers.0.qkv:Linear", "layers.0.act:GELU",
                          "layers.0.out:Linear"));
  EXPECT_TRUE(net["head.weight"].origin().tensor.is_same(net["embed.weight"].origin().tensor));
  EXPECT_THAT(model->named_buffers().keys(), ElementsAre("positions"));
  EXPECT_THAT(model->input_names(), ElementsAre("ids"));
  EXPECT_THAT(model->output_names(), ElementsAre("output"));
}

TEST(Exported, PlacesEachOpExactlyAtPythonsLine) {
  const std::string residual = line_with("return self.relu(self.relu(");
  for (const char* name : {"conv_train", "conv_train_2_11"}) {
    const auto model = load(name);
    auto sites = sites_of(bg::wrap(model).trace(model->sample_inputs()[0]).graph());
    sites.resize(7);
    EXPECT_THAT(
        sites,
        ElementsAre("stem conv2d " + line_with("self.layers(self.stem("),
                    "layers.0.conv conv2d " + residual, "layers.0.norm add_ " + residual,
                    "layers.0.norm batch_norm " + residual, "layers.0.relu relu_ " + residual,
                    "layers.0 add " + residual, "layers.0.relu#1 relu_ " + residual));
  }
}

TEST(Exported, FollowsSlicesOfAListAndCountsEachCallOnce) {
  for (const char* name : {"language", "language_2_11"}) {
    const auto model = load(name);
    const bg::Summary summary = bg::wrap(model).trace(model->sample_inputs()).summary();
    EXPECT_EQ(summary.rows.size(), 14);
    for (const bg::SummaryRow& row : summary.rows) EXPECT_EQ(row.calls, 1) << name << row.path;
  }
}

struct TwoBackbones : nn::Module {
  Tensor forward(const Tensor& image) {
    Tensor sum = first->forward(image)[0];
    for (int turn = 0; turn < 2; ++turn) sum = sum + second->forward(image)[0];
    return head(sum);
  }
  std::shared_ptr<bg::ExportedModule> first = register_module("first", exported::load("conv_eval"));
  std::shared_ptr<bg::ExportedModule> second =
      register_module("second", exported::load("conv_eval"));
  nn::Linear head = register_module("head", nn::Linear(5, 2));
};

TEST(Exported, IsPlacedInsideAModelInCpp) {
  const auto traced = bg::wrap(std::make_shared<TwoBackbones>()).trace(torch::ones({2, 3, 6, 6}));
  std::map<std::string, int> calls;
  for (const bg::SummaryRow& row : traced.summary().rows) calls[row.path] = row.calls;
  EXPECT_EQ(calls["first.layers.1.relu"], 2);
  EXPECT_EQ(calls["second"], 2);
  EXPECT_EQ(calls["second.layers.1.relu"], 4);
  EXPECT_TRUE(traced.graph().nodes().back().location().file.ends_with("exported_test.cpp"));
}

TEST(Exported, TakesNestedAndNamedArguments) {
  const auto model = load("nested");
  EXPECT_THAT(model->input_names(),
              ElementsAre("batch.pair.0", "batch.pair.1", "batch.extra", "scale"));
  EXPECT_THAT(model->output_names(),
              ElementsAre("output.sum", "output.parts.0", "output.parts.1", "output.parts.2"));
  const auto net = bg::wrap(model);
  const Expected expected("nested");
  for (const int call : {0, 1}) {
    const Tensors x = expected.inputs(call);
    const std::map<std::string, std::variant<Tensor, std::pair<Tensor, Tensor>>> batch{
        {"extra", x[2]}, {"pair", std::pair(x[0], x[1])}};
    const int steps = 3 + call;
    for (Tensors results :
         {net(batch, steps, "fast", bg::named("shift", 1.5), bg::named("scale", x[3])),
          net(bg::named("scale", x[3]), bg::named("steps", steps), bg::named("batch", batch)),
          net.trace(batch, steps, bg::named("scale", x[3]))(batch, steps, bg::named("scale", x[3])),
          net(x, bg::named("steps", steps))}) {
      EXPECT_FALSE(results[2].defined());
      EXPECT_EQ(results[3].item<int64_t>(), 4);
      results.resize(2);
      EXPECT_TRUE(same_bits(results, expected.list(call, "output")));
    }
  }
  EXPECT_EQ(model->forward(model->sample_inputs(), model->sample_integers())[1].size(0), 6);
  const Tensors x = model->sample_inputs();
  const std::map<std::string, std::variant<Tensor, std::pair<Tensor, Tensor>>> batch{
      {"extra", x[2]}, {"pair", std::pair(x[0], x[1])}};
  EXPECT_TRUE(
      refuses([&] { model->forward(batch, 3, "fast", x[3]); }, {"scale (only through bg::named)"}));
}

TEST(Exported, WritesToItsArguments) {
  const Tensor count = torch::tensor(4);
  load("effects")->forward(torch::ones({2, 4}), count);
  EXPECT_EQ(count.item<int64_t>(), 5);
}

TEST(Exported, RunsACustomOpOnceItIsRegistered) {
  EXPECT_TRUE(refuses([] { load("custom"); },
                      {"exported_tests.twice", line_with("return twice("), "registers"}));
  torch::Library library(torch::Library::FRAGMENT, "exported_tests", std::nullopt, __FILE__,
                         __LINE__);
  library.def("twice(Tensor x, float shift) -> Tensor", &twice);
  const auto model = load("custom");
  Expected("custom").check(*model, [&](const Tensors& x) { return model->forward(x); });
}

TEST(Exported, NeverIgnoresTrainOrEvalInSilence) {
  const auto training = load("conv_train"), evaluating = load("conv_eval");
  EXPECT_TRUE(training->is_training());
  EXPECT_FALSE(evaluating->is_training());
  EXPECT_EQ(logged_by([&] { training->train(), evaluating->eval(); }), "");
  EXPECT_TRUE(refuses([&] { training->eval(); }, {"exported in train mode", "In Python"}));
  EXPECT_TRUE(refuses([&] { evaluating->children()[1]->train(); }, {"exported in eval mode"}));
  EXPECT_TRUE(training->is_training());
  EXPECT_THAT(logged_by([] { load("language")->train(); }), HasSubstr("changes no op"));
}

TEST(Exported, ConvertsToAnotherDtype) {
  const auto model = load("conv_eval");
  const Tensor x = model->sample_inputs()[0];
  const Tensor before = model->forward(x)[0];
  model->to(torch::kDouble);
  EXPECT_EQ(model->named_buffers()["layers.0.norm.num_batches_tracked"].scalar_type(),
            torch::kLong);
  EXPECT_TRUE(model->forward(x.to(torch::kDouble))[0].allclose(before.to(torch::kDouble), 0, 1e-5));
}

TEST(Exported, RunsOnSeveralThreadsAtOnce) {
  const auto net = bg::wrap(load("language"));
  const Tensor ids = Expected("language").inputs()[0];
  const Tensors wanted = net(ids);
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int call = 0; call < 20; ++call) EXPECT_TRUE(same_bits(net(ids), wanted));
    });
  }
}

}  // namespace
