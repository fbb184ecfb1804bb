#include "support/ranks.h"
#include "support/training.h"

namespace replicas_test {

using support::Backend;
using support::close;
using support::holds_part_of;
using support::kForward;
using support::next_token_loss;
using support::on_ranks;
using support::refuses;
using Gpt = models::Gpt2Impl;

std::vector<Tensor> of_all_ranks(const Backend& backend, const Tensor& own) {
  std::vector<std::vector<Tensor>> all(1);
  for (int rank = 0; rank < backend->getSize(); ++rank) all[0].push_back(torch::empty_like(own));
  std::vector inputs{own.detach().contiguous()};
  backend->allgather(all, inputs)->wait();
  return all[0];
}

TEST(Replicas, TwoOfTwoStagesTrainAsOneEagerProcess) {
  on_ranks(4, [](const Backend& gloo) {
    const int replica = gloo->getRank() / 2;
    const Backend tagless = c10::make_intrusive<support::TaglessBackend>(gloo);
    for (const auto& [backend, schedule, stages] :
         {std::tuple(gloo, bg::Schedule::k1F1B, 2), std::tuple(tagless, bg::Schedule::k1F1B, 2),
          std::tuple(gloo, bg::Schedule::kZeroBubble, 2),
          std::tuple(gloo, bg::Schedule::kInterleaved1F1B, 4)}) {
      const auto eager = support::seeded<Gpt>(support::small_gpt());
      const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
      support::split_evenly(net, stages);
      const auto pipeline = net.pipeline(support::summed_loss, {.micro_batches = 2,
                                                                .schedule = schedule,
                                                                .backend = backend,
                                                                .replicas = 2,
                                                                .store = support::shared_store()});
      pipeline.prepare(support::tokens(3), support::tokens(3));
      torch::optim::SGD eager_optimizer(eager->parameters(), 0.5);
      torch::optim::SGD optimizer(pipeline.parameters(), 0.5);
      // The shares are uneven, then the second is one sample of only padding, and then it is empty.
      for (const auto& [samples, first] : {std::pair(5, 3), std::pair(5, 4), std::pair(2, 2)}) {
        const Tensor x = support::tokens(samples);
        const Tensor y = support::padded(x);
        const auto share = [&](const Tensor& whole) {
          return replica == 0 ? whole.slice(0, 0, first) : whole.slice(0, first);
        };
        eager_optimizer.zero_grad();
        optimizer.zero_grad();
        const bg::Loss expected = support::summed_loss(*eager, x, y);
        (expected.sum / expected.count).backward();
        EXPECT_TRUE(close({pipeline.step(share(x), share(y))}, {expected.sum / expected.count}));
        EXPECT_TRUE(close({pipeline.metrics().at("right")}, {expected.metrics.at("right")}));
        EXPECT_NEAR(pipeline.clip_grad_norm(0.1),
                    nn::utils::clip_grad_norm_(eager->parameters(), 0.1), 1e-4);
        eager_optimizer.step();
        optimizer.step();
        EXPECT_TRUE(holds_part_of(*eager, pipeline));
      }
    }
  });
}

TEST(Replicas, APlainLossCountsByEachShareOfTheSamples) {
  on_ranks(3, [](const Backend& backend) {
    // Several buckets are under way in a model of this size.
    models::Gpt2Config config = support::small_gpt(0, 2);
    config.width = 512;
    const auto eager = support::seeded<Gpt>(config);
    const auto net = bg::wrap(support::seeded<Gpt>(config));
    const auto pipeline =
        net.pipeline(next_token_loss, {.micro_batches = 2, .backend = backend, .replicas = 3});
    const Tensor x = support::tokens(6);
    const Tensor share = x.split_with_sizes({3, 1, 2})[backend->getRank()];
    for (int step = 0; step < 2; ++step) {
      const Tensor loss = next_token_loss(*eager, x, x);
      loss.backward();
      EXPECT_TRUE(
          close({pipeline.step(share, share), pipeline.forward(share, share)}, {loss, loss}));
      EXPECT_TRUE(holds_part_of(*eager, pipeline));
    }
    const auto gradients = of_all_ranks(backend, net["wte.weight"].origin().tensor.grad());
    EXPECT_TRUE(support::same_bits({gradients[0], gradients[0]}, {gradients[1], gradients[2]}));
    const Tensor logits =
        net.pipeline(kForward, {.backend = backend, .replicas = 3}).forward(share);
    EXPECT_TRUE(torch::allclose(logits, eager->forward(share), 1e-4, 1e-5));
  });
}

struct Assorted : nn::Module {
  Assorted() { frozen->weight.requires_grad_(false); }
  Tensor forward(const Tensor& ids) {
    const Tensor x = frozen(sparse(ids));
    return (takes_branch ? branch(x) : x).square().mean();
  }
  nn::Embedding sparse =
      register_module("sparse", nn::Embedding(nn::EmbeddingOptions(50, 4).sparse(true)));
  nn::Linear frozen = register_module("frozen", nn::Linear(4, 4));
  nn::Linear branch = register_module("branch", nn::Linear(4, 4));
  nn::Linear unused = register_module("unused", nn::Linear(4, 4));
  bool takes_branch = false;
};

TEST(Replicas, UnusedFrozenAndSparseParametersWork) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<Assorted>();
    const auto model = support::seeded<Assorted>();
    const Tensor x = support::tokens(4);
    for (const int replica : {0, 1}) {
      eager->takes_branch = replica == 1;
      (eager->forward(x.chunk(2)[replica]) / 2).backward();
    }
    model->takes_branch = backend->getRank() == 1;
    const auto pipeline = bg::wrap(model).pipeline(kForward, {.backend = backend, .replicas = 2});
    pipeline.step(x.chunk(2)[backend->getRank()]);
    EXPECT_TRUE(holds_part_of(*eager, pipeline));
  });
}

TEST(Replicas, TheMeanOverAnEmptyShareSpoilsNothing) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<nn::LinearImpl>(4, 4);
    const auto loss = [](nn::LinearImpl& m, const Tensor& x) {
      return m.forward(x).square().mean() * m.bias[0];
    };
    const Tensor x = torch::randn({3, 4});
    loss(*eager, x).backward();
    const auto pipeline = bg::wrap(support::seeded<nn::LinearImpl>(4, 4))
                              .pipeline(loss, {.backend = backend, .replicas = 2});
    EXPECT_TRUE(close({pipeline.step(x.slice(0, 0, 3 * backend->getRank()))}, {loss(*eager, x)}));
    EXPECT_TRUE(holds_part_of(*eager, pipeline));
  });
}

TEST(Replicas, TheyStartAlikeDrawOtherMasksAndKeepTheFirstOnesBuffers) {
  on_ranks(2, [](const Backend& backend) {
    const auto make = [](int seed) {
      torch::manual_seed(seed);
      return nn::Sequential(nn::Linear(4, 64), nn::BatchNorm1d(64), nn::Dropout(0.5));
    };
    nn::Sequential first = make(0);
    const nn::Sequential model = make(backend->getRank());
    torch::manual_seed(3);
    const Tensor x = torch::randn({8, 4});
    const auto pipeline =
        bg::wrap(model).pipeline(kForward, {.micro_batches = 1, .backend = backend, .replicas = 2});
    const auto masks = of_all_ranks(
        backend, pipeline.forward(x.chunk(2)[backend->getRank()]).eq(0).to(torch::kInt));
    EXPECT_GT((masks[0] != masks[1]).sum().item<int64_t>(), 64);
    first->forward(x.chunk(2)[0]);
    EXPECT_TRUE(support::same_bits(first->parameters(), model->parameters()));
    EXPECT_TRUE(support::same_bits(first->buffers(), model->buffers()));
  });
}

TEST(Replicas, AllHearOfOneRanksOverflowOrFailure) {
  on_ranks(2, [](const Backend& backend) {
    const int rank = backend->getRank();
    const auto model = support::seeded<Gpt>(support::small_gpt());
    const auto net = bg::wrap(model);
    const Tensor x = support::tokens(4);
    const auto with = [&](int replicas) {
      return net.pipeline(next_token_loss, {.backend = backend, .replicas = replicas});
    };
    EXPECT_TRUE(refuses([&] { with(3); }, {"replicas is 3", "world size"}));
    EXPECT_TRUE(refuses([&] { with(1).step(x, x); }, {"set replicas to 2"}));
    EXPECT_TRUE(refuses([&] { with(1 + rank).step(x, x); }, {"pipeline: "}));

    const auto pipeline = with(2);
    pipeline.step(x, x);
    const std::vector<Tensor> before = support::state_of(*model);
    EXPECT_TRUE(refuses([&] { pipeline.step(x, x + 99 * rank); }, {"out of bounds"}));
    EXPECT_TRUE(
        refuses([&] { rank == 0 ? void(pipeline.step(x, x)) : void(pipeline.clip_grad_norm(1)); },
                {"whether this is"}));
    model->ln_f->bias.requires_grad_(rank == 0);
    EXPECT_TRUE(refuses([&] { pipeline.step(x, x); }, {"which are frozen"}));
    model->ln_f->bias.requires_grad_(true);
    EXPECT_TRUE(support::same_bits(before, support::state_of(*model)));

    EXPECT_TRUE(pipeline.has_finite_gradients());
    if (rank == 1) model->ln_f->bias.grad()[0].fill_(INFINITY);
    EXPECT_FALSE(pipeline.has_finite_gradients());
  });
}

TEST(Replicas, LossScalingInFloat16FindsItsScaleOnEveryRank) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<Gpt>(support::small_gpt());
    const auto model = support::seeded<Gpt>(support::small_gpt());
    model->to(torch::kHalf);
    const auto net = bg::wrap(model);
    support::split_evenly(net, 2);
    const auto scaled = [](Gpt& gpt, const Tensor& x, const Tensor& scale) {
      return torch::cross_entropy_loss(gpt.forward(x).flatten(0, 1).to(torch::kFloat),
                                       x.flatten()) *
             scale;
    };
    const auto pipeline = net.pipeline(scaled, {.backend = backend});
    const Tensor x = support::tokens(4);
    double scale = 1 << 22;
    for (pipeline.step(x, torch::tensor(scale)); !pipeline.has_finite_gradients();
         pipeline.step(x, torch::tensor(scale /= 2)))
      model->zero_grad();
    EXPECT_LT(scale, 1 << 22);
    next_token_loss(*eager, x, x).backward();
    EXPECT_NEAR(pipeline.clip_grad_norm(INFINITY) / scale /
                    nn::utils::clip_grad_norm_(eager->parameters(), 1),
                1, 0.01);
  });
}

}  // namespace replicas_test
