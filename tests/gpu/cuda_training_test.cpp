#include "support/ranks.h"
#include "support/training.h"

namespace cuda_training_test {

using support::Backend;
using support::close;
using support::next_token_loss;
using support::on_ranks;
using support::same_bits;
using Gpt = models::Gpt2Impl;

class CudaTraining : public testing::Test {
  void SetUp() override {
    if (!torch::cuda::is_available()) GTEST_SKIP() << "no CUDA device";
  }
};

TEST_F(CudaTraining, CheckpointingWithDropoutEqualsEager) {
  const auto eager = support::seeded<Gpt>(support::small_gpt(0.2));
  const auto model = support::seeded<Gpt>(support::small_gpt(0.2));
  eager->to(torch::kCUDA);
  model->to(torch::kCUDA);
  const auto net = bg::wrap(model);
  net["h"].config().activation_checkpointing(true);
  const Tensor x = support::tokens(2).cuda();
  const auto state = [] { return at::globalContext().defaultGenerator(torch::kCUDA).get_state(); };
  const auto expected = support::train(*eager, [&] { return eager->forward(x); });
  const Tensor after = state();
  EXPECT_TRUE(same_bits(expected, support::train(*model, [&] { return net(x); })));
  EXPECT_TRUE(same_bits(after, state()));
}

/// The losses of some steps, and then the parameters.
std::vector<Tensor> train_on(const std::vector<at::Device>& devices, double dropout,
                             bool checkpointed) {
  const auto model = support::seeded<Gpt>(support::small_gpt(dropout));
  const auto net = bg::wrap(model);
  support::split_evenly(net, 2);
  net["h"].config().activation_checkpointing(checkpointed);
  const auto pipeline = net.pipeline(next_token_loss, {.micro_batches = 3, .devices = devices});
  torch::optim::SGD optimizer(pipeline.parameters(), 0.1);
  std::vector<Tensor> history;
  for (int step = 0; step < 3; ++step) {
    const Tensor x = support::tokens(6 + step);
    optimizer.zero_grad();
    history.push_back(pipeline.step(x, x));
    optimizer.step();
  }
  EXPECT_EQ(model->wpe->weight.device().type(), devices[0].type());
  EXPECT_EQ(model->ln_f->weight.device().type(), devices[1].type());
  for (const Tensor& parameter : model->parameters()) history.push_back(parameter);
  return history;
}

TEST_F(CudaTraining, StagesOnTheCpuAndOnCudaMatchTheCpuAlone) {
  const auto expected = train_on({torch::kCPU, torch::kCPU}, 0, false);
  EXPECT_TRUE(close(expected, train_on({torch::kCPU, torch::kCUDA}, 0, true)));
  EXPECT_TRUE(close(expected, train_on({torch::kCUDA, torch::kCPU}, 0, false)));
}

TEST_F(CudaTraining, DropoutRepeatsOnTwoStagesOfOneDevice) {
  EXPECT_TRUE(close(train_on({torch::kCUDA, torch::kCUDA}, 0.3, false),
                    train_on({torch::kCUDA, torch::kCUDA}, 0.3, true)));
}

TEST_F(CudaTraining, OneRankStepsOverNccl) {
  on_ranks(1, [](const Backend& /*gloo*/) {
    const Backend nccl = bg::connect_ranks({.device = torch::kCUDA});
    EXPECT_EQ(nccl->getBackendName(), "nccl");
    const auto model = support::seeded<Gpt>(support::small_gpt());
    const Tensor x = support::tokens(4);
    const Tensor expected = next_token_loss(*model, x, x);
    const auto pipeline =
        bg::wrap(model).pipeline(next_token_loss, {.devices = {torch::kCUDA}, .backend = nccl});
    EXPECT_TRUE(close({pipeline.step(x, x)}, {expected}));
    nccl->shutdown();
  });
}

TEST_F(CudaTraining, TwoRanksStepOverGloo) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<Gpt>(support::small_gpt());
    const Tensor x = support::tokens(4);
    next_token_loss(*eager, x, x).backward();
    using Devices = std::vector<at::Device>;
    for (const Devices& devices :
         {Devices{torch::kCPU, torch::kCUDA}, Devices{torch::kCUDA, torch::kCUDA}, Devices{}}) {
      const auto model = support::seeded<Gpt>(support::small_gpt());
      if (devices.empty()) model->to(torch::kCUDA);
      const auto net = bg::wrap(model);
      support::split_evenly(net, 2);
      const Tensor given = devices.empty() ? x.cuda() : x;
      net.pipeline(next_token_loss, {.devices = devices, .backend = backend}).step(given, given);
      EXPECT_TRUE(close({model->wte->weight.grad()}, {eager->wte->weight.grad()}));
    }
  });
}

}  // namespace cuda_training_test
