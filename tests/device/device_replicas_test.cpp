#include "device/cards.h"
#include "device/fake_nccl.h"

namespace device_replicas_test {

using namespace cards;
using support::Backend;

std::shared_ptr<nn::SequentialImpl> layers(int count, int64_t width) {
  torch::manual_seed(0);
  const auto model = std::make_shared<nn::SequentialImpl>();
  for (int i = 0; i < count; ++i) model->push_back(nn::Linear(width, width));
  return model;
}

Tensor loss_of(nn::SequentialImpl& model, const Tensor& x) {
  return model.forward(x).square().mean();
}

TEST(DeviceReplicas, EightNeedOneCommunicatorAndThePredictedMemory) {
  support::on_ranks(8, [](const Backend& gloo) {
    const auto nccl = c10::make_intrusive<fake::Nccl>(gloo, card0);
    const int64_t empty = fake::bytes_in_use();
    const auto net = bg::wrap(bg::defer([] { return layers(24, 512); }));
    net.config().sharded(true);
    const int64_t predicted =
        net.trace_with(loss_of, bg::lazy_tensor({2, 512}))
            .stage_report({.micro_batches = 4, .replicas = 8, .optimizer_tensors = 0})
            .stages[0]
            .peak_bytes;
    const auto pipeline = net.pipeline(
        loss_of, {.micro_batches = 4, .devices = {card0}, .backend = nccl, .replicas = 8});
    const Tensor x = torch::ones({8, 512}, card0);
    pipeline.prepare(x);
    bg::materialize(pipeline.part(), {.device = card0});
    pipeline.step(x);
    net.origin().module->zero_grad();
    const int64_t peak = fake::peak_bytes_of([&] { pipeline.step(x); }) - empty;
    EXPECT_NEAR(static_cast<double>(predicted) / static_cast<double>(peak), 1, 0.1) << peak;
    EXPECT_LT(peak, 32 << 20);
    EXPECT_EQ(nccl->communicators(), 1);
  });
}

TEST(DeviceReplicas, ALiveStepOnCardsEqualsEagerOnTheCpu) {
  support::on_ranks(2, [](const Backend& gloo) {
    const int rank = gloo->getRank();
    const at::Device own = rank == 0 ? card0 : card1;
    const auto make = [] {
      torch::manual_seed(0);
      return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Tanh(), nn::Linear(8, 2));
    };
    for (const Backend& backend : {gloo, Backend(c10::make_intrusive<fake::Nccl>(gloo, own))}) {
      for (const bool sharded : {false, true}) {
        nn::Sequential eager = make();
        const auto net = bg::wrap(make());
        net.config().sharded(sharded).sync_batch_norm(true);
        const auto pipeline =
            net.pipeline(loss_of, {.devices = {own}, .backend = backend, .replicas = 2});
        for (int step = 0; step < 2; ++step) {
          const Tensor x = torch::randn({8, 4});
          EXPECT_TRUE(support::close({pipeline.step(x.chunk(2)[rank]).cpu()},
                                     {differentiated(loss_of(*eager, x))}));
        }
        EXPECT_TRUE(support::holds_part_of(*eager, pipeline, rank, 2));
        const bg::Gathered whole = pipeline.gather();
        EXPECT_EQ(net.origin().module->parameters()[0].device(), own);
        EXPECT_TRUE(support::close(eager->parameters(), net.origin().module->parameters()));
      }
    }
  });
}

TEST(DeviceReplicas, UnderTorchrunALostRankThrowsAndDoesNotAbort) {
  const auto body = [](const Backend& /*gloo*/) {
    setenv("TORCHELASTIC_RUN_ID", "none", 1);
    setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", 1);
    setenv("LOCAL_RANK", "0", 1);
    const Backend nccl =
        c10::make_intrusive<fake::Nccl>(bg::connect_ranks({.device = card0}), card0);
    const auto pipeline =
        bg::wrap(layers(2, 4))
            .pipeline(loss_of, {.devices = {card0}, .backend = nccl, .replicas = 2});
    pipeline.step(torch::ones({2, 4}));
    if (nccl->getRank() == 1) raise(SIGKILL);
    EXPECT_TRUE(
        support::refuses([&] { pipeline.step(torch::ones({2, 4})); }, {"lost another rank"}));
  };
  support::on_ranks(2, body, /*killed=*/1);
}

}  // namespace device_replicas_test
