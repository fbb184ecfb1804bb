#include "support/ranks.h"

#include <thread>

#include "support/training.h"

namespace ranks_test {

using namespace std::chrono_literals;
using support::Backend;
using support::close;
using support::free_port;
using support::next_token_loss;
using support::on_ranks;
using support::refuses;
using support::TaglessBackend;
using Gpt = models::Gpt2Impl;

/// A deferred GPT of which this process fills its own part.
struct Trainer {
  Trainer(const Backend& backend, int stages, bg::Schedule schedule, double dropout)
      : model(bg::defer([&] { return support::seeded<Gpt>(support::small_gpt(dropout)); })),
        net(bg::wrap(model)),
        pipeline(net.pipeline(&next_token_loss,
                              {.micro_batches = 5, .schedule = schedule, .backend = backend})) {
    support::split_evenly(net, stages);
    net["h"].config().activation_checkpointing(true);
    pipeline.prepare(bg::lazy_tensor({11, 8}, torch::kLong),
                     bg::lazy_tensor({11, 8}, torch::kLong));
  }

  std::vector<Tensor> train(int seed) const {
    torch::manual_seed(seed);
    torch::optim::SGD optimizer(pipeline.parameters(), 0.1);
    std::vector<Tensor> losses;
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      const Tensor x = support::tokens(11);
      losses.push_back(pipeline.step(x, x));
      optimizer.step();
    }
    return losses;
  }

  std::shared_ptr<Gpt> model;
  bg::Net<Gpt> net;
  bg::Pipeline<Gpt, decltype(&next_token_loss)> pipeline;
};

TEST(Ranks, EachHoldsItsOwnStagesAndGetsTheBitsOfThreads) {
  on_ranks(2, [](const Backend& gloo) {
    for (const Backend& backend : {gloo, Backend(c10::make_intrusive<TaglessBackend>(gloo))}) {
      for (const auto& [schedule, stages] :
           {std::pair(bg::Schedule::k1F1B, 2), std::pair(bg::Schedule::kZeroBubble, 2),
            std::pair(bg::Schedule::kGPipe, 4), std::pair(bg::Schedule::kInterleaved1F1B, 4)}) {
        const Trainer threads(nullptr, stages, schedule, 0.2);
        const Trainer rank(backend, stages, schedule, 0.2);
        bg::materialize(threads.net);
        bg::materialize(rank.pipeline.part());
        EXPECT_EQ(bg::is_lazy(rank.model->ln_f->weight), gloo->getRank() == 0);
        EXPECT_EQ(bg::is_lazy(rank.model->wpe->weight), gloo->getRank() == 1);
        EXPECT_TRUE(support::same_bits(threads.train(1), rank.train(1)));
        for (const bg::Block& block : rank.pipeline.part().tensors())
          EXPECT_TRUE(
              support::same_bits(block.origin().tensor, threads.net[block.path()].origin().tensor))
              << block.path();
      }
    }
  });
}

TEST(Ranks, LossesMatchEagerAndAShardResumes) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<Gpt>(support::small_gpt());
    torch::optim::SGD optimizer(eager->parameters(), 0.1);
    const auto train_eagerly = [&](int seed) {
      torch::manual_seed(seed);
      std::vector<Tensor> losses;
      for (int step = 0; step < 3; ++step) {
        optimizer.zero_grad();
        losses.push_back(support::accumulate(
            5, [&](Tensor x) { return next_token_loss(*eager, x, x); }, support::tokens(11)));
        optimizer.step();
      }
      return losses;
    };
    const Trainer first(backend, 2, bg::Schedule::k1F1B, 0);
    bg::materialize(first.pipeline.part());
    EXPECT_TRUE(close(first.train(1), train_eagerly(1)));
    const auto shard = support::shared_folder() / c10::str(backend->getRank(), ".safetensors");
    bg::save_weights(first.pipeline.part(), shard);

    const Trainer second(backend, 2, bg::Schedule::k1F1B, 0);
    bg::load_weights(second.pipeline.part(), shard);
    EXPECT_TRUE(close(second.train(2), train_eagerly(2)));
    const Tensor x = support::tokens(3);
    const auto logits =
        second.net.pipeline(support::kForward, {.micro_batches = 2, .backend = backend});
    EXPECT_TRUE(torch::allclose(logits.forward(x), eager->forward(x), 1e-4, 1e-5));
  });
}

TEST(Ranks, SkipsIntegersMasksAndStridesCrossThreeProcesses) {
  on_ranks(3, [](const Backend& gloo) {
    for (const Backend& backend : {gloo, Backend(c10::make_intrusive<TaglessBackend>(gloo))}) {
      const auto eager = support::seeded<support::Skipping>();
      const auto net = bg::wrap(support::seeded<support::Skipping>());
      net["b"].config().stage_id(1);
      const auto pipeline = net.pipeline(support::kForward, {.backend = backend});
      const Tensor x = torch::randn({9, 4});
      const Tensor loss = eager->forward(x);
      loss.backward();
      EXPECT_TRUE(close({pipeline.step(x)}, {loss}));
      EXPECT_GE(pipeline.parameters().size(), 2);
      for (const bg::Block& block : pipeline.part().tensors())
        EXPECT_TRUE(close({block.origin().tensor.grad()},
                          {eager->named_parameters()[block.path()].grad()}));
    }
  });
}

struct Masking : nn::Module {
  Tensor forward(const Tensor& x) {
    if (!mask.defined()) mask = torch::ones({4, 4}).tril();
    return b(a(x).matmul(mask)).mean();
  }
  nn::Linear a = register_module("a", nn::Linear(4, 4));
  nn::Linear b = register_module("b", nn::Linear(4, 4));
  Tensor mask;
};

TEST(Ranks, ACacheThatOneRankFillsReachesAll) {
  on_ranks(2, [](const Backend& backend) {
    const auto model = support::seeded<Masking>();
    const auto net = bg::wrap(model);
    net["b"].config().stage_id(1);
    const auto pipeline = net.pipeline(support::kForward, {.backend = backend});
    const Tensor x = torch::randn({4, 4});
    const std::vector losses{pipeline.step(x), pipeline.step(x)};
    const bg::Gathered whole = pipeline.gather();
    EXPECT_TRUE(close(losses, {model->forward(x), model->forward(x)}));
  });
}

TEST(Ranks, DisagreementsAndErrorsReachEveryRank) {
  on_ranks(2, [](const Backend& backend) {
    const int rank = backend->getRank();
    const Tensor x = torch::ones({4, 8}, torch::kLong);
    const auto model = support::seeded<Gpt>(support::small_gpt());
    const auto net = bg::wrap(model);
    const auto pipeline = net.pipeline(next_token_loss, {.backend = backend});
    const auto step = [&] { pipeline.step(x, x); };
    EXPECT_TRUE(refuses(step, {"1 stages", "world size is 2"}));
    net[rank == 0 ? "h.1" : "h.2"].config().stage_id(1);
    EXPECT_TRUE(refuses(step, {"rank 1 and rank 0 disagree on the graph"}));
    net["h.1"].config().stage_id(1);
    EXPECT_TRUE(refuses([&] { pipeline.step(x.repeat({1 + rank, 1}), x.repeat({1 + rank, 1})); },
                        {"shapes of the arguments"}));
    EXPECT_TRUE(refuses([&] { pipeline.step(x, rank == 0 ? x : x[0]); }, {"argument 1 has 8"}));
    const Tensor tied = model->wte->weight.detach().clone();
    model->wte->weight.data().add_(rank);
    EXPECT_TRUE(refuses(step, {"share wte.weight", "different values"}));
    model->wte->weight.data().copy_(tied);

    const Tensor bad = x.clone();
    bad[2][0] = 99;
    EXPECT_TRUE(refuses([&] { pipeline.step(bad, x); }, {"stage 0", "micro-batch 2", "wte"}));
    EXPECT_TRUE(
        refuses([&] { pipeline.step(x, bad); }, {"stage 1", "micro-batch 2", "out of bounds"}));
    for (const Tensor& parameter : model->parameters()) EXPECT_FALSE(parameter.grad().defined());
    EXPECT_TRUE(close({pipeline.step(x, x)}, {next_token_loss(*model, x, x)}));
  });
}

/// The last rank does `action` in the middle of a step.
void expect_every_other_rank_to_end(const Backend& backend, const std::function<void()>& action) {
  const auto model = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(model);
  support::split_evenly(net, backend->getSize());
  const auto pipeline = net.pipeline(next_token_loss, {.backend = backend, .timeout = 3s});
  const Tensor x = support::tokens(4);
  backend->barrier()->wait();
  pipeline.step(x, x);
  model->ln_f->weight.register_hook([&](const Tensor&) { action(); });
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(refuses([&] { pipeline.step(x, x); }, {"lost", "3000 ms", "Restart"}));
}

TEST(Ranks, AKilledPeerEndsEveryRank) {
  on_ranks(
      3,
      [](const Backend& backend) {
        expect_every_other_rank_to_end(backend, [] { raise(SIGKILL); });
      },
      2);
}

TEST(Ranks, ASilentPeerEndsEveryRankAtTheTimeout) {
  on_ranks(
      2,
      [](const Backend& backend) {
        expect_every_other_rank_to_end(backend, [] {
          std::this_thread::sleep_for(6s);
          raise(SIGKILL);
        });
      },
      1);
}

TEST(Ranks, ABadEnvironmentIsNamed) {
  unsetenv("WORLD_SIZE");
  EXPECT_TRUE(refuses([] { bg::connect_ranks(); }, {"WORLD_SIZE is not set", "torchrun"}));
  setenv("WORLD_SIZE", "2", 1);
  setenv("RANK", "2", 1);
  EXPECT_TRUE(refuses([] { bg::connect_ranks(); }, {"RANK is \"2\"", "from 0 to 1"}));
  setenv("RANK", "0", 1);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  setenv("MASTER_PORT", std::to_string(free_port()).c_str(), 1);
  EXPECT_TRUE(refuses([] { bg::connect_ranks({.timeout = 500ms}); }, {"rank 0 of 2 did not meet"}));
}

TEST(Ranks, TheyMeetAgainThoughTheirAgentsCountRestartsDifferently) {
  on_ranks(2, [](const Backend& first) {
    setenv("TORCHELASTIC_RESTART_COUNT", first->getRank() == 0 ? "0" : "2", 1);
    // The store is the same, and still has the keys of the first meeting.
    for (int again = 0; again < 2; ++again) {
      std::vector one{torch::ones(1)};
      bg::connect_ranks({.timeout = 20s})->allreduce(one)->wait();
      EXPECT_EQ(one[0].item<float>(), 2);
    }
  });
}

TEST(Ranks, EachGetsTheTimelineOfAll) {
  on_ranks(2, [](const Backend& backend) {
    const auto net = bg::wrap(support::seeded<Gpt>(support::small_gpt()));
    support::split_evenly(net, 2);
    const auto pipeline =
        net.pipeline(next_token_loss, {.micro_batches = 40, .backend = backend, .timeline = true});
    pipeline.step(support::tokens(40), support::tokens(40));
    std::map<std::pair<int, bg::Timeline::Kind>, int> counts;
    for (const auto& event : pipeline.timeline().events) ++counts[{event.stage, event.kind}];
    EXPECT_THAT(counts,
                testing::AllOf(testing::SizeIs(6), testing::Each(testing::Pair(testing::_, 40))));
  });
}

}  // namespace ranks_test
