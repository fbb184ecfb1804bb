#include <fstream>

#include "support/memory.h"
#include "support/ranks.h"
#include "support/training.h"

namespace sharding_test {

using support::Backend;
using support::close;
using support::holds_part_of;
using support::kForward;
using support::next_token_loss;
using support::on_ranks;
using support::refuses;
using Gpt = models::Gpt2Impl;
using enum bg::Schedule;

void expect_eager_training(const Backend& backend, int stages, bg::Schedule schedule,
                           bool checkpointed, bool deferred) {
  SCOPED_TRACE(c10::str(backend->getBackendName(), ", schedule ", static_cast<int>(schedule),
                        ", checkpointed ", checkpointed, ", deferred ", deferred));
  const int replicas = backend->getSize() / stages;
  const int replica = backend->getRank() / stages;
  const auto make = [] {
    auto model = support::seeded<Gpt>(support::small_gpt());
    model->named_parameters()["h.3.mlp.c_fc.weight"].requires_grad_(false);
    return model;
  };
  const auto eager = make();
  const auto net = bg::wrap(deferred ? bg::defer(make) : make());
  support::split_evenly(net, stages);
  net.config().sharded(true);
  net["h.1"].config().sharded(false);
  net["h"].config().activation_checkpointing(checkpointed);
  const auto pipeline = net.pipeline(support::summed_loss, {.micro_batches = 3,
                                                            .schedule = schedule,
                                                            .backend = backend,
                                                            .replicas = replicas,
                                                            .store = support::shared_store()});
  pipeline.prepare(support::tokens(3), support::tokens(3));
  if (deferred) bg::materialize(pipeline.part());
  const auto options = torch::optim::AdamWOptions(1e-3).eps(1e-3);
  torch::optim::AdamW eager_optimizer(eager->parameters(), options);
  torch::optim::AdamW optimizer(pipeline.parameters(), options);
  for (const int samples : {7, replicas - 1}) {
    const Tensor x = support::tokens(samples);
    const Tensor y = support::padded(x);
    const auto share = [&](const Tensor& whole) { return whole.tensor_split(replicas)[replica]; };
    eager_optimizer.zero_grad();
    optimizer.zero_grad();
    const Tensor loss = next_token_loss(*eager, x, y);
    loss.backward();
    EXPECT_TRUE(close({pipeline.step(share(x), share(y))}, {loss}));
    const bg::Loss evaluated = pipeline.forward(share(x), share(y));
    EXPECT_TRUE(close({evaluated.sum / evaluated.count}, {loss}));
    EXPECT_NEAR(pipeline.clip_grad_norm(0.1), nn::utils::clip_grad_norm_(eager->parameters(), 0.1),
                1e-4);
    eager_optimizer.step();
    optimizer.step();
    EXPECT_TRUE(holds_part_of(*eager, pipeline, replica, replicas));
  }
  EXPECT_TRUE(bg::is_lazy(net["wte.weight"].origin().tensor));
}

TEST(Sharding, ThreeReplicasWithUnevenRowsTrainAsEager) {
  on_ranks(3, [](const Backend& gloo) {
    expect_eager_training(gloo, 1, k1F1B, false, false);
    expect_eager_training(c10::make_intrusive<support::TaglessBackend>(gloo), 1, kGPipe, true,
                          true);
  });
}

TEST(Sharding, ComposesWithStagesCheckpointingAndZeroBubble) {
  on_ranks(4, [](const Backend& gloo) {
    expect_eager_training(gloo, 2, k1F1B, true, true);
    expect_eager_training(gloo, 2, kZeroBubble, false, false);
    expect_eager_training(c10::make_intrusive<support::TaglessBackend>(gloo), 2, kZeroBubble, true,
                          true);
  });
}

struct Scale : torch::autograd::Function<Scale> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& gain) {
    context->save_for_backward({x, gain});
    return x * gain;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    const auto saved = context->get_saved_variables();
    return {given[0] * saved[1], (given[0] * saved[0]).sum_to_size(saved[1].sizes())};
  }
};

/// Its layers keep weights in their own ways, and one has fewer rows than there are replicas.
struct Assorted : nn::Module {
  Tensor forward(const Tensor& ids) {
    const Tensor x =
        norm(convolution(Scale::apply(sparse(ids), gain).transpose(1, 2))).transpose(1, 2);
    return (head(std::get<0>(lstm(x + positions.expand({ids.size(0), -1, -1})))) * temperature)
        .square()
        .mean();
  }
  nn::Embedding sparse =
      register_module("sparse", nn::Embedding(nn::EmbeddingOptions(50, 4).sparse(true)));
  nn::Conv1d convolution = register_module("convolution", nn::Conv1d(4, 6, 3));
  nn::GroupNorm norm = register_module("norm", nn::GroupNorm(2, 6));
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(6, 5).batch_first(true)));
  nn::Linear head = register_module("head", nn::Linear(5, 1));
  nn::Linear unused = register_module("unused", nn::Linear(4, 4));
  Tensor positions = register_parameter("positions", torch::randn({1, 6, 6}));
  Tensor gain = register_parameter("gain", torch::randn(4));
  Tensor temperature = register_parameter("temperature", torch::tensor(2.F));
};

TEST(Sharding, AssortedLayersAccumulateAndFollowZeroGrad) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<Assorted>();
    const auto model = support::seeded<Assorted>();
    const auto net = bg::wrap(model);
    net.config().sharded(true);
    const auto pipeline =
        net.pipeline(kForward, {.micro_batches = 2, .backend = backend, .replicas = 2});
    for (int step = 0; step < 3; ++step) {
      for (const auto& each : {eager, model}) {
        if (step == 2) each->zero_grad();
        each->convolution->weight.requires_grad_(step != 2);
      }
      const Tensor x = support::tokens(8);
      eager->forward(x).backward();
      pipeline.step(x.chunk(2)[backend->getRank()]);
      EXPECT_TRUE(holds_part_of(*eager, pipeline, backend->getRank(), 2)) << step;
    }
  });
}

TEST(Sharding, ADeferredModelIsNeverWholeAndItsPeakIsPredicted) {
  on_ranks(2, [](const Backend& backend) {
    auto& memory = support::TensorMemory::get();
    const models::Gpt2Config config{
        .vocabulary = 50, .context = 32, .width = 384, .layers = 8, .heads = 2, .dropout = 0};
    const auto make = [&] { return support::seeded<Gpt>(config); };
    const auto file = support::shared_folder() / c10::str(backend->getRank(), ".safetensors");
    bg::save_weights(bg::wrap(make()), file);
    const auto whole = static_cast<double>(std::filesystem::file_size(file));
    for (const int micro_batches : {1, 2}) {
      const int64_t empty = memory.live();
      const auto net = bg::wrap(bg::defer(make));
      net.config().sharded(true);
      const Tensor x = support::tokens(4, 32);
      const Tensor one = x.chunk(micro_batches)[0];
      const auto predicted =
          net.trace_with(next_token_loss, one, one.clone())
              .stage_report(
                  {.micro_batches = micro_batches, .replicas = 2, .optimizer_tensors = 2});
      const auto pipeline = net.pipeline(
          next_token_loss, {.micro_batches = micro_batches, .backend = backend, .replicas = 2});
      pipeline.prepare(x, x);
      EXPECT_LT(memory.peak_of([&] {
        micro_batches == 1 ? bg::materialize(pipeline.part())
                           : void(bg::load_weights(pipeline.part(), file));
      }),
                0.6 * whole);
      EXPECT_TRUE(holds_part_of(*make(), pipeline, backend->getRank(), 2));
      torch::optim::AdamW optimizer(pipeline.parameters());
      const auto step = [&] {
        pipeline.step(x, x);
        optimizer.step();
        optimizer.zero_grad();
      };
      step();
      const int64_t resting = memory.live() - empty;
      EXPECT_NEAR(
          static_cast<double>(predicted.stages[0].peak_bytes) / (resting + memory.peak_of(step)), 1,
          0.05);
    }
  });
}

TEST(Sharding, MistakesAreRefusedAndAFailedStepChangesNothing) {
  on_ranks(2, [](const Backend& backend) {
    const int rank = backend->getRank();
    const auto eager = support::seeded<Gpt>(support::small_gpt());
    const auto model = support::seeded<Gpt>(support::small_gpt());
    const auto net = bg::wrap(model);
    const Tensor x = support::tokens(4);
    const auto pipeline = net.pipeline(next_token_loss, {.backend = backend, .replicas = 2});
    const auto step = [&] { pipeline.step(x, x); };
    net.config().sharded(true);
    net["h.0"].config().sharded(rank == 0);
    EXPECT_TRUE(refuses(step, {"disagree", "sharded"}));
    net["h.0"].config().sharded(std::nullopt);
    model->ln_f->bias.register_hook([](const Tensor& gradient) { return gradient * 2; });
    eager->ln_f->bias.register_hook([](const Tensor& gradient) { return gradient * 2; });
    EXPECT_TRUE(refuses(step, {"ln_f.bias has a hook", "sharded(false)"}));
    EXPECT_TRUE(support::same_bits(eager->parameters(), model->parameters()));
    net["ln_f.bias"].config().sharded(false);

    torch::optim::SGD too_early(model->parameters(), 0.1);
    step();
    next_token_loss(*eager, x, x).backward();
    EXPECT_THAT([&] { too_early.step(); },
                testing::ThrowsMessage<c10::Error>(testing::HasSubstr("pipeline.parameters()")));
    EXPECT_THAT([&] { net(x); }, testing::ThrowsMessage<c10::Error>(testing::HasSubstr("sharded")));
    EXPECT_TRUE(refuses([&] { bg::save_weights(net, support::shared_folder() / "a.safetensors"); },
                        {"sharded", "pipeline's save"}));
    EXPECT_TRUE(refuses([&] { pipeline.step(x, x + 99 * rank); }, {"out of bounds"}));
    net["h.2"].config().sharded(false);
    EXPECT_TRUE(refuses(step, {"h.2.", "cannot be made whole"}));
    net["h.2"].config().sharded(true);
    EXPECT_TRUE(holds_part_of(*eager, pipeline, rank, 2));
    step();
    next_token_loss(*eager, x, x).backward();
    EXPECT_TRUE(holds_part_of(*eager, pipeline, rank, 2));
  });
}

TEST(Sharding, ShowsInTheTreeAndThePicturesAndDoesNothingWithoutReplicas) {
  const auto model = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(model);
  net["h"].config().sharded(true);
  net["h.1"].config().sharded(false);
  EXPECT_TRUE(net["h.0.mlp.c_fc.weight"].scope()->sharded());
  EXPECT_FALSE(net["h.1.mlp"].scope()->sharded());
  EXPECT_THAT(c10::str(net), testing::HasSubstr("(h:ModuleList:MODULE) sharded=true"));
  const Tensor x = support::tokens(4);
  const support::Scratch scratch;
  bg::draw(net.trace(x).graph(), scratch / "a.dot");
  EXPECT_THAT(c10::str(std::ifstream(scratch / "a.dot").rdbuf()), testing::HasSubstr("sharded"));
  net.pipeline(next_token_loss).step(x, x);
  EXPECT_TRUE(std::ranges::none_of(model->parameters(),
                                   [](const Tensor& parameter) { return bg::is_lazy(parameter); }));
}

}  // namespace sharding_test
