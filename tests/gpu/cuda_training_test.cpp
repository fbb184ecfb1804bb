#include "models/moe.h"
#include "support/autocast.h"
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

TEST_F(CudaTraining, PrecisionOnTheRootIsEagerUnderAutocast) {
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kHalf}) {
    const auto model = support::seeded<Gpt>(support::small_gpt());
    model->to(torch::kCUDA);
    const Tensor x = support::tokens(2).cuda();
    const auto net = bg::wrap(model);
    net.config().precision(dtype);
    const Tensor expected =
        support::in_precision(dtype, [&] { return model->forward(x); }, at::kCUDA);
    EXPECT_TRUE(same_bits(net(x), expected));
    EXPECT_TRUE(same_bits(support::replayed(net, x), expected));
    net["h.1"].config().precision(torch::kFloat32);
    EXPECT_TRUE(same_bits(support::replayed(net, x), net(x)));
  }
}

TEST_F(CudaTraining, Float16WithFusedStepsFollowsFloat32) {
  const auto eager = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
  net.config().precision(torch::kFloat16);
  const auto pipeline = net.pipeline(next_token_loss, {.devices = {torch::kCUDA}});
  torch::optim::AdamW optimizer(pipeline.parameters(), 1e-3);
  torch::optim::AdamW eager_optimizer(eager->parameters(), 1e-3);
  const Tensor x = support::tokens(4);
  int taken = 0;
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    eager_optimizer.zero_grad();
    const Tensor expected = next_token_loss(*eager, x, x);
    EXPECT_NEAR(pipeline.step(x, x).item<float>(), expected.item<float>(), 0.02);
    bg::fused_step(optimizer);
    if (!pipeline.has_finite_gradients()) continue;
    expected.backward();
    eager_optimizer.step();
    ++taken;
  }
  EXPECT_GT(taken, 10);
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

/// NCCL refuses two ranks on one GPU of one host, so each rank here passes for a host of its own.
Backend nccl_on_one_gpu(const Backend& gloo) {
  setenv("NCCL_HOSTID", c10::str("host", gloo->getRank()).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  return bg::connect_ranks({.device = {torch::kCUDA, 0}, .timeout = std::chrono::seconds(40)});
}

/// Trains under one layout beside an eager twin on the CPU, saves, loads and gathers.
void expect_eager_training(const Backend& backend, int stages, bool sharded,
                           bg::Schedule schedule = bg::Schedule::k1F1B) {
  SCOPED_TRACE(c10::str(stages, " stages, sharded ", sharded));
  const int replicas = backend->getSize() / stages;
  const int replica = backend->getRank() / stages;
  const auto eager = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
  support::split_evenly(net, stages);
  net.config().sharded(sharded);
  net["h"].config().activation_checkpointing(sharded);
  const auto pipeline =
      net.pipeline(support::summed_loss, {.micro_batches = 2,
                                          .schedule = schedule,
                                          .devices = std::vector<at::Device>(stages, torch::kCUDA),
                                          .backend = backend,
                                          .timeout = std::chrono::seconds(40),
                                          .replicas = replicas});
  pipeline.prepare(support::tokens(3), support::tokens(3));
  const auto options = torch::optim::SGDOptions(0.1).momentum(0.9);
  torch::optim::SGD eager_optimizer(eager->parameters(), options);
  torch::optim::SGD optimizer(pipeline.parameters(), options);
  const auto folder = support::shared_folder() / c10::str(stages, sharded);
  for (int step = 0; step < 3; ++step) {
    const Tensor x = support::tokens(6);
    const Tensor y = support::padded(x);
    eager_optimizer.zero_grad();
    optimizer.zero_grad();
    const Tensor loss = next_token_loss(*eager, x, y);
    loss.backward();
    EXPECT_TRUE(
        close({pipeline.step(x.chunk(replicas)[replica], y.chunk(replicas)[replica])}, {loss}));
    EXPECT_NEAR(pipeline.clip_grad_norm(0.1), nn::utils::clip_grad_norm_(eager->parameters(), 0.1),
                1e-4);
    eager_optimizer.step();
    optimizer.step();
    EXPECT_TRUE(support::holds_part_of(*eager, pipeline, replica, replicas));
    pipeline.save(folder, optimizer);
    pipeline.load(folder, optimizer);
  }
  const bg::Gathered whole = pipeline.gather();
  EXPECT_TRUE(close(eager->parameters(), net.origin().module->parameters()));
}

TEST_F(CudaTraining, TwoRanksTrainOverNccl) {
  on_ranks(2, [](const Backend& gloo) {
    const Backend nccl = nccl_on_one_gpu(gloo);
    expect_eager_training(nccl, 1, false);
    expect_eager_training(nccl, 1, true);
    expect_eager_training(nccl, 2, false);
    expect_eager_training(gloo, 1, true);
  });
}

TEST_F(CudaTraining, ReplicasOfStagesSplitNccl) {
  on_ranks(4, [](const Backend& gloo) {
    const Backend nccl = nccl_on_one_gpu(gloo);
    expect_eager_training(nccl, 2, false);
    expect_eager_training(nccl, 2, true, bg::Schedule::kZeroBubble);
  });
}

template <class Make, class Function>
void expect_eager_gradients(const Backend& nccl, Make make, Function loss, int64_t samples) {
  torch::manual_seed(0);
  const auto eager = make();
  torch::manual_seed(0);
  const auto net = bg::wrap(make());
  net.config().sharded(true).sync_batch_norm(true);
  const auto pipeline =
      net.pipeline(loss, {.devices = {torch::kCUDA}, .backend = nccl, .replicas = 2});
  for (int step = 0; step < 4; ++step) {
    const Tensor x = torch::randn({samples, 16});
    const Tensor expected = loss(*eager, x);
    expected.backward();
    EXPECT_TRUE(close({pipeline.step(x.chunk(2)[nccl->getRank()])}, {expected}));
  }
  EXPECT_TRUE(support::holds_part_of(*eager, pipeline, nccl->getRank(), 2));
}

TEST_F(CudaTraining, ExpertsPenaltiesAndSyncedNormsTrainShardedOverNccl) {
  on_ranks(2, [](const Backend& gloo) {
    const Backend nccl = nccl_on_one_gpu(gloo);
    const auto square = [](auto& model, const Tensor& x) {
      return model.forward(x).square().mean();
    };
    const models::MoeConfig config{.layers = 2, .experts = 8, .dropout = 0};
    expect_eager_gradients(
        nccl, [&] { return std::make_shared<models::MoeImpl>(config); }, square, 4);
    const auto normed = [] {
      return nn::Sequential(nn::Linear(16, 8), nn::BatchNorm1d(8), nn::Tanh(), nn::Linear(8, 1))
          .ptr();
    };
    expect_eager_gradients(nccl, normed, square, 16);
    const auto penalty = [](nn::SequentialImpl& critic, const Tensor& given) {
      const Tensor x = given.detach().requires_grad_();
      return torch::autograd::grad({critic.forward(x).sum()}, {x}, {}, true, true)[0]
          .square()
          .mean();
    };
    const auto critic = [] { return nn::Sequential(nn::Linear(16, 8), nn::Tanh()).ptr(); };
    expect_eager_gradients(nccl, critic, penalty, 4);
  });
}

TEST_F(CudaTraining, WithoutStagesAStepWithDropoutEqualsEager) {
  const auto eager = support::seeded<Gpt>(support::small_gpt(0.2));
  const auto model = support::seeded<Gpt>(support::small_gpt(0.2));
  eager->to(torch::kCUDA);
  const Tensor x = support::tokens(4);
  torch::manual_seed(1);
  const Tensor expected = next_token_loss(*eager, x.cuda(), x.cuda());
  expected.backward();
  torch::manual_seed(1);
  const auto pipeline = bg::wrap(model).pipeline(next_token_loss, {.devices = {torch::kCUDA}});
  EXPECT_TRUE(same_bits(pipeline.step(x, x), expected));
  EXPECT_TRUE(support::holds_part_of(*eager, pipeline));
}

TEST_F(CudaTraining, UnderTorchrunALostRankThrowsOverNccl) {
  const auto body = [](const Backend& gloo) {
    setenv("TORCHELASTIC_RUN_ID", "none", 1);
    setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", 1);
    const auto pipeline = bg::wrap(support::seeded<Gpt>(support::small_gpt()))
                              .pipeline(next_token_loss, {.devices = {torch::kCUDA},
                                                          .backend = nccl_on_one_gpu(gloo),
                                                          .timeout = std::chrono::seconds(10),
                                                          .replicas = 2});
    const Tensor x = support::tokens(2);
    pipeline.step(x, x);
    gloo->barrier()->wait();
    if (gloo->getRank() == 1) raise(SIGKILL);
    EXPECT_TRUE(support::refuses([&] { pipeline.step(x, x); }, {"lost another rank"}));
  };
  on_ranks(2, body, /*killed=*/1);
}

}  // namespace cuda_training_test
