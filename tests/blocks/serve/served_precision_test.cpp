#include <hwy/targets.h>

#include <random>

#include "support/autocast.h"
#include "support/logs.h"
#include "support/training.h"

namespace served_precision_test {

using support::refuses;
using support::same_bits;
using testing::HasSubstr;

double error_of(const Tensor& got, const Tensor& exact) {
  return ((got - exact).norm() / exact.norm()).item<double>();
}

bool has_instructions(at::ScalarType dtype) {
  const auto net = bg::wrap(nn::Linear(4, 4));
  net.config().precision(dtype);
  return support::logged_by([&] { bg::optimize_for_inference(net)(torch::ones({8, 4})); }).empty();
}

/// Rounds to bfloat16, or to integers up to `most` with a scale for each item of the first
/// dimension.
Tensor rounded(const Tensor& tensor, at::ScalarType dtype, int most = 127) {
  if (dtype == torch::kBFloat16) return tensor.to(dtype).to(torch::kDouble);
  const Tensor rows = tensor.flatten(1);
  const Tensor scales = rows.abs().amax(1, true) / most;
  return ((rows / scales).round().to(torch::kDouble) * scales).view_as(tensor);
}

TEST(ServedPrecision, LayersMultiplyTheRoundedNumbersExactly) {
  const torch::NoGradGuard no_grad;
  std::mt19937 engine;
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(engine);
  };
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kInt8}) {
    if (!has_instructions(dtype))
      GTEST_SKIP() << "this processor has no instructions for " << dtype;
    for (int i = 0; i < 90; ++i) {
      const auto served = [&](const auto& layer, const Tensor& x) {
        const auto net = bg::wrap(nn::Sequential(layer, nn::ReLU()));
        net.config().precision(dtype);
        return bg::optimize_for_inference(net)(x);
      };
      // A number on the edge between two integers may round either way.
      const double allowed = dtype == torch::kInt8 ? 5e-4 : 2e-6;
      nn::Linear linear(4 * between(1, i % 9 == 0 ? 900 : 60), between(2, 100));
      const Tensor rows = torch::randn({between(4, i % 7 == 0 ? 500 : 50), linear->weight.size(1)});
      EXPECT_LT(error_of(served(linear, rows),
                         torch::linear(rounded(rows, dtype), rounded(linear->weight, dtype),
                                       linear->bias.to(torch::kDouble))
                             .relu()),
                allowed)
          << i;

      const auto options = nn::Conv2dOptions(between(1, i % 9 == 0 ? 300 : 40), between(1, 40),
                                             {between(1, 3), between(1, 4)})
                               .stride(between(1, 2))
                               .padding(between(0, 2));
      nn::Conv2d layer(options);
      layer->bias.add_(2);
      const Tensor images =
          torch::rand({between(1, 4), options.in_channels(), between(4, 20), between(4, 30)}) -
          (i % 2) * 0.4;
      const Tensor expected =
          torch::conv2d(rounded(images, dtype, i % 2 == 0 ? 255 : 127),
                        rounded(layer->weight, dtype), layer->bias.to(torch::kDouble),
                        options.stride(), std::get<torch::ExpandingArray<2>>(options.padding()))
              .relu();
      EXPECT_LT(error_of(served(layer, images), expected), allowed) << i;
      const Tensor beside_others = served(layer, torch::cat({images, torch::randn_like(images)}));
      EXPECT_LT(error_of(beside_others.narrow(0, 0, images.size(0)), expected), allowed) << i;
    }
  }
}

TEST(ServedPrecision, FollowsTheBlocksTheWeightsAndANan) {
  if (!has_instructions(torch::kInt8))
    GTEST_SKIP() << "this processor has no instructions for int8";
  nn::Sequential model(nn::Linear(32, 32), nn::Linear(32, 32));
  const auto net = bg::wrap(model);
  const auto fast = bg::optimize_for_inference(net);
  const Tensor x = torch::randn({8, 32});
  net["1"].config().precision(torch::kInt8);
  const bg::Profile profile = fast.profile(x);
  std::vector<std::string> kernels;
  for (const bg::Node& node : profile.graph().nodes()) {
    if (node.op_name() == "aten::addmm") kernels.emplace_back(profile.kernel(node.id()));
  }
  EXPECT_THAT(kernels, testing::ElementsAre("linear", "linear in int8"));
  const torch::NoGradGuard no_grad;
  model->parameters()[2].mul_(-3);
  EXPECT_LT(error_of(fast(x), model->forward(x)), 0.02);
  x[3][0] = NAN;
  EXPECT_TRUE(fast(x).isnan().equal(model->forward(x).isnan()));
}

TEST(ServedPrecision, WithoutInstructionsItSaysSoAndStaysInFloat32) {
  hwy::SetSupportedTargetsForTest(hwy::SupportedTargets() & ~(2 * HWY_AVX3 - 1));
  const auto restore = c10::make_scope_exit([] { hwy::SetSupportedTargetsForTest(0); });
  const auto net = bg::wrap(nn::Linear(32, 32));
  const auto fast = bg::optimize_for_inference(net);
  const Tensor x = torch::randn({8, 32});
  const Tensor expected = fast(x);
  net.config().precision(torch::kBFloat16);
  EXPECT_THAT(support::logged_by([&] { EXPECT_TRUE(same_bits(fast(x), expected)); }),
              HasSubstr("no bfloat16 instructions"));
}

/// The first layer's outputs nearly cancel in the second, which magnifies their rounding.
nn::Sequential with_a_touchy_layer() {
  torch::manual_seed(0);
  const torch::NoGradGuard no_grad;
  nn::Sequential model(nn::Linear(64, 64), nn::Linear(64, 64), nn::Tanh(), nn::Linear(64, 64),
                       nn::Tanh(), nn::Linear(64, 64));
  const std::vector<Tensor> parameters = model->parameters();
  parameters[1].add_(50);
  parameters[2].sub_(parameters[2].mean(1, true));
  return model;
}

TEST(PrecisionToFit, KeepsInFloat32WhatTheBudgetNeeds) {
  nn::Sequential model = with_a_touchy_layer();
  const auto net = bg::wrap(model);
  const Tensor x = torch::randn({16, 64});
  const bg::PrecisionReport report = net.precision_to_fit(torch::kBFloat16, 0.01, x);
  EXPECT_THAT(report.blocks, testing::ElementsAre("0", "1"));
  EXPECT_DOUBLE_EQ(report.lowered, 0.5);
  EXPECT_LE(report.error, 0.01);
  EXPECT_NEAR(error_of(net(x), model->forward(x)), report.error, 1e-6);
  EXPECT_THAT(c10::str(report), HasSubstr("In float32: 1"));
  {
    const support::Autocast of_the_caller(torch::kBFloat16);
    EXPECT_EQ(net.precision_to_fit(torch::kBFloat16, 0.01, x).error, report.error);
  }
  EXPECT_THAT(net.precision_to_fit(torch::kBFloat16, 10, x).blocks, testing::IsEmpty());
  EXPECT_EQ(net.precision_to_fit(torch::kBFloat16, 0, x).lowered, 0);
  EXPECT_TRUE(same_bits(net(x), model->forward(x)));

  if (!has_instructions(torch::kInt8)) return;
  // In an optimized net a layer's result stays in float32, so only the reader suffers.
  EXPECT_THAT(bg::optimize_for_inference(net).precision_to_fit(torch::kInt8, 0.02, x).blocks,
              testing::ElementsAre("1"));
}

TEST(PrecisionToFit, RefusesWhatItWouldChangeAndLeavesTheConfig) {
  nn::Sequential model(nn::Linear(4, 4), nn::BatchNorm1d(4));
  const auto net = bg::wrap(model);
  net["0"].config().precision(torch::kFloat16);
  const Tensor x = torch::randn({3, 4});
  const std::vector<Tensor> before = support::state_of(*model);
  EXPECT_TRUE(refuses([&] { net.precision_to_fit(torch::kBFloat16, 0.1, x); }, {"in 1", "eval()"}));
  EXPECT_TRUE(
      refuses([&] { net.precision_to_fit(torch::kInt8, 0.1, x); }, {"optimize_for_inference"}));
  EXPECT_TRUE(refuses([&] { net.precision_to_fit(torch::kBFloat16, -1, x); }, {"at least 0"}));
  EXPECT_TRUE(same_bits(before, support::state_of(*model)));
  EXPECT_EQ(net["0"].config().precision(), torch::kFloat16);
}

}  // namespace served_precision_test
