#include "models/llama.h"
#include "support/training.h"

namespace training_plan_test {

using support::refuses;
using testing::HasSubstr;

constexpr int64_t kGiB = int64_t{1} << 30;

bg::Net<models::LlamaImpl> deferred_llama(const models::LlamaConfig& config) {
  return bg::wrap(bg::defer([&] {
    models::Llama llama(config);
    llama->to(torch::kBFloat16);
    return llama;
  }));
}

int64_t largest_peak(const bg::StageReport& report) {
  return std::ranges::max(report.stages, {}, &bg::StageLoad::peak_bytes).peak_bytes;
}

TEST(TrainingPlan, CountsTheLazyForwardsOfStages) {
  const auto traced =
      deferred_llama(models::llama_7b()).trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  const auto plan_for = [&](double seconds_per_lazy_op) {
    return traced.plan_training({.devices = 8,
                                 .device_bytes = 40 * kGiB,
                                 .micro_batches = 64,
                                 .link_bytes_per_second = 1e9,
                                 .seconds_per_lazy_op = seconds_per_lazy_op});
  };
  const bg::TrainingPlan free = plan_for(0);
  const auto ops = static_cast<double>(traced.graph().nodes().size());
  EXPECT_NEAR(plan_for(1e-6).seconds - free.seconds, 1e-6 * ops * *free.options.micro_batches,
              1e-6);
  EXPECT_EQ(plan_for(1).stages.stages.size(), 1);
}

TEST(TrainingPlan, TakesTheCheapestRemedyAsMemoryShrinks) {
  const auto net = deferred_llama(models::llama_7b());
  const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  const auto plan_for = [&](int64_t bytes, double link = 5e10) {
    const bg::TrainingPlan plan = traced.plan_training(
        {.devices = 8, .device_bytes = bytes, .micro_batches = 64, .link_bytes_per_second = link});
    EXPECT_EQ(*plan.options.workers * plan.options.replicas, 8);
    EXPECT_EQ(*plan.options.micro_batches * plan.options.replicas, 64);
    // The config is set, so that any later report says the same.
    const bg::StageReport report = traced.stage_report({.micro_batches = plan.options.micro_batches,
                                                        .replicas = plan.options.replicas,
                                                        .optimizer_tensors = 2});
    EXPECT_EQ(largest_peak(report), largest_peak(plan.stages));
    EXPECT_LE(largest_peak(report), bytes);
    EXPECT_EQ(net["lm_head"].scope()->sharded(), plan.sharded);
    return plan;
  };
  const bg::TrainingPlan roomy = plan_for(200 * kGiB);
  EXPECT_EQ(roomy.options.replicas, 8);
  EXPECT_FALSE(roomy.sharded);
  EXPECT_THAT(roomy.checkpointed, testing::IsEmpty());
  // Kaplan and others, 2020: training takes three multiply-adds for each parameter and token.
  EXPECT_THAT(roomy.seconds / (3 * 6.74e9 * 4096 * 8 / 2e14),
              testing::AllOf(testing::Gt(1), testing::Lt(1.6)));

  const bg::TrainingPlan tight = plan_for(16 * kGiB);
  EXPECT_GT(tight.recomputed, 0);
  EXPECT_GT(tight.seconds, roomy.seconds);
  EXPECT_TRUE(plan_for(45 * kGiB, 1e12).sharded);
  EXPECT_GT(plan_for(45 * kGiB, 1e9).stages.stages.size(), 1);
  EXPECT_THAT(c10::str(tight), testing::AllOf(HasSubstr("Replicas: "), HasSubstr("predictions")));
}

TEST(TrainingPlan, FitsThe405BModelOn1024Devices) {
  const auto traced =
      deferred_llama(models::llama_405b()).trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  const bg::TrainingPlan plan =
      traced.plan_training({.devices = 1024, .device_bytes = 70 * kGiB, .micro_batches = 4096});
  EXPECT_EQ(std::ssize(plan.stages.stages) * plan.options.replicas, 1024);
  EXPECT_LE(largest_peak(plan.stages), 70 * kGiB);
}

TEST(TrainingPlan, ARefusalNamesTheCauseAndChangesNothing) {
  const auto net = deferred_llama(models::llama_7b());
  net["model.layers.5"].config().stage_id(1).activation_checkpointing(true).sharded(true);
  const std::string before = c10::str(net);
  const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  const auto plan = [&](const bg::TrainingOptions& options) {
    return [&traced, options] { traced.plan_training(options); };
  };
  // Weights, gradients and Adam's two tensors take eight bytes for each parameter.
  EXPECT_TRUE(refuses(plan({.devices = 2, .device_bytes = 20 * kGiB}),
                      {"2 devices of 20.0 GiB", "25.1 GiB", "more devices"}));
  EXPECT_TRUE(refuses(plan({.devices = 2, .device_bytes = 26 * kGiB}), {"smaller micro-batch"}));
  EXPECT_TRUE(
      refuses(plan({.devices = 1021, .device_bytes = kGiB}), {"1021 devices cannot all be used"}));
  EXPECT_TRUE(refuses(plan({.devices = 0}), {"devices is 0"}));
  EXPECT_TRUE(refuses(plan({}), {"device_bytes is 0"}));
  EXPECT_TRUE(refuses(plan({.device_bytes = 1, .link_bytes_per_second = 0}),
                      {"link_bytes_per_second is 0"}));
  EXPECT_EQ(c10::str(net), before);
}

/// It calls one encoder on two views, with a layer before the second call and one after each.
struct Siamese : nn::Module {
  Siamese() {
    for (int i = 0; i < 4; ++i)
      encoder->extend(*nn::Sequential(nn::Linear(16, 16), nn::BatchNorm1d(16), nn::ReLU(true)));
  }
  Tensor forward(const Tensor& x) {
    const Tensor a = left(encoder->forward(x));
    const Tensor b = right(encoder->forward(chained ? a : blur(x).mul_(2)));
    return (a - b).square().mean();
  }
  nn::Sequential encoder = register_module("encoder", nn::Sequential());
  nn::Linear blur = register_module("blur", nn::Linear(16, 16));
  nn::Linear left = register_module("left", nn::Linear(16, 2 * 8));
  nn::Linear right = register_module("right", nn::Linear(16, 2 * 8));
  bool chained = false;
};

TEST(Balance, CutsInsideAnEncoderThatIsCalledTwice) {
  for (const int stages : {2, 4}) {
    const auto eager = support::seeded<Siamese>();
    const auto model = support::seeded<Siamese>();
    const auto net = bg::wrap(model);
    const Tensor x = torch::randn({16, 16});
    const bg::StageReport report = net.trace(x.narrow(0, 0, 4)).balance_stages(stages);
    for (const bg::StageLoad& stage : report.stages) EXPECT_LT(stage.load, 1.4 / stages);
    EXPECT_THAT(report.stages[1].first_block, testing::StartsWith("encoder."));
    support::accumulate(4, [&](const Tensor& part) { return eager->forward(part); }, x);
    net.pipeline(support::kForward).step(x);
    EXPECT_TRUE(support::close(support::state_of(*eager), support::state_of(*model)));
  }
}

TEST(Balance, LeavesAnEncoderWholeIfOneCallFeedsTheOther) {
  const auto model = support::seeded<Siamese>();
  model->chained = true;
  EXPECT_EQ(bg::wrap(model).trace(torch::randn({4, 16})).balance_stages(2).stages[1].first_block,
            "right");
}

}  // namespace training_plan_test
