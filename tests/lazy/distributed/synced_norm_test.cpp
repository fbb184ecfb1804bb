#include "support/ranks.h"
#include "support/training.h"

namespace synced_norm_test {

using support::Backend;
using support::close;
using support::on_ranks;

/// A norm with no `momentum` reads its count of batches, which only a live step can.
nn::Sequential convolutions(std::optional<double> momentum) {
  torch::manual_seed(0);
  nn::Sequential model(nn::Conv2d(2, 4, 3), nn::BatchNorm2d(4), nn::Tanh(), nn::Conv2d(4, 4, 1),
                       nn::BatchNorm2d(nn::BatchNormOptions(4).momentum(momentum)), nn::Tanh());
  model->to(torch::kDouble);
  return model;
}

Tensor loss_of(nn::SequentialImpl& model, const Tensor& x) {
  return (model.forward(x) - 0.3).square().mean();
}

void expect_the_whole_batch(const Backend& backend, int stages, bool sharded, bool checkpointed) {
  SCOPED_TRACE(c10::str("sharded ", sharded, ", checkpointed ", checkpointed));
  const int replica = backend->getRank() / stages;
  const auto momentum = stages > 1 ? std::optional(0.3) : std::nullopt;
  nn::Sequential eager = convolutions(momentum);
  const auto net = bg::wrap(convolutions(momentum));
  net["3"].config().stage_id(stages - 1);
  net.config().sync_batch_norm(true).sharded(sharded).activation_checkpointing(checkpointed);
  const auto pipeline =
      net.pipeline(loss_of, {.micro_batches = 1, .backend = backend, .replicas = 2});
  for (const int64_t first : {3, 1, 0}) {
    const Tensor x = torch::randn({5, 2, 5, 5}, torch::kDouble) + 100;
    const Tensor expected = loss_of(*eager, x);
    expected.backward();
    EXPECT_TRUE(
        close({pipeline.step(x.split_with_sizes({first, 5 - first})[replica])}, {expected}));
    EXPECT_TRUE(support::holds_part_of(*eager, pipeline, replica, 2));
  }
  const bg::Gathered whole = pipeline.gather();
  EXPECT_TRUE(close(eager->buffers(), net.origin().module->buffers()));
}

TEST(SyncedNorms, ReplicasNormaliseByTheWholeBatch) {
  on_ranks(2, [](const Backend& backend) {
    expect_the_whole_batch(backend, 1, false, false);
    expect_the_whole_batch(backend, 1, true, true);
  });
}

TEST(SyncedNorms, SoDoReplicasOfStages) {
  on_ranks(4, [](const Backend& backend) {
    expect_the_whole_batch(backend, 2, false, false);
    expect_the_whole_batch(backend, 2, true, true);
    const auto net = bg::wrap(convolutions(std::nullopt));
    net["3"].config().stage_id(1);
    const auto pipeline =
        net.pipeline(loss_of, {.micro_batches = 1, .backend = backend, .replicas = 2});
    EXPECT_TRUE(support::refuses([&] { pipeline.step(torch::ones({2, 2, 5, 5}, torch::kDouble)); },
                                 {"4.num_batches_tracked", "without stages"}));
  });
}

TEST(SyncedNorms, ReplicasAtDifferentNormsGetAnError) {
  on_ranks(2, [](const Backend& backend) {
    const auto net = bg::wrap(nn::Sequential(nn::BatchNorm1d(4), nn::BatchNorm1d(4)));
    net.config().sync_batch_norm(true);
    const auto own_norm = [&](nn::SequentialImpl& model, const Tensor& x) {
      return model[backend->getRank()]->as<nn::BatchNorm1d>()->forward(x).square().mean();
    };
    const auto pipeline = net.pipeline(own_norm, {.backend = backend, .replicas = 2});
    EXPECT_TRUE(support::refuses([&] { pipeline.step(torch::randn({4, 4})); },
                                 {"different batch norms", "sync_batch_norm(false)"}));
  });
}

}  // namespace synced_norm_test
