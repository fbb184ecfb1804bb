#include "support/ranks.h"
#include "support/training.h"

namespace gather_test {

using support::Backend;
using support::close;
using support::next_token_loss;
using support::on_ranks;
using support::refuses;
using Gpt = models::Gpt2Impl;

/// A deferred GPT under one layout, and an eager twin.
struct Training {
  Training(const Backend& backend, int stages, bool sharded)
      : replicas(backend->getSize() / stages),
        replica(backend->getRank() / stages),
        model(bg::defer([] { return support::seeded<Gpt>(support::small_gpt()); })),
        net(bg::wrap(model)),
        pipeline(net.pipeline(&next_token_loss, {.backend = backend, .replicas = replicas})) {
    support::split_evenly(net, stages);
    net.config().sharded(sharded);
    pipeline.prepare(support::tokens(4), support::tokens(4));
    bg::materialize(pipeline.part());
    optimizer.emplace(pipeline.parameters(), 0.5);
  }

  void step() {
    const Tensor x = support::tokens(4L * replicas);
    eager->zero_grad();
    next_token_loss(*eager, x, x).backward();
    torch::optim::SGD(eager->parameters(), 0.5).step();
    optimizer->zero_grad();
    pipeline.step(x.chunk(replicas)[replica], x.chunk(replicas)[replica]);
    optimizer->step();
  }

  int replicas, replica;
  std::shared_ptr<Gpt> eager = support::seeded<Gpt>(support::small_gpt());
  std::shared_ptr<Gpt> model;
  bg::Net<Gpt> net;
  bg::Pipeline<Gpt, decltype(&next_token_loss)> pipeline;
  std::optional<torch::optim::SGD> optimizer;
};

void expect_whole_model(const Backend& backend, int stages, bool sharded) {
  Training training(backend, stages, sharded);
  const auto& [replicas, replica, eager, model, net, pipeline, optimizer] = training;
  const auto file = support::shared_folder() / c10::str(backend->getRank(), ".safetensors");
  const Tensor x = support::tokens(2);
  const auto is_near = [&](const Tensor& logits) {
    return torch::allclose(logits, eager->forward(x), 1e-3, 1e-4);
  };
  const std::vector<Tensor> trained = pipeline.parameters();
  const auto says_how = testing::ThrowsMessage<std::exception>(testing::HasSubstr("gather()"));
  for (int round = 0; round < 2; ++round) {
    training.step();
    EXPECT_THAT([&] { net(x); }, says_how);
    EXPECT_THAT([&] { model->forward(x); }, says_how);
    EXPECT_THAT([&] { bg::save_weights(net, file); }, says_how);
    model->eval();
    EXPECT_THAT([&] { bg::optimize_for_inference(net)(x); }, says_how);

    const bg::Gathered whole = pipeline.gather();
    EXPECT_TRUE(is_near(net(x)));
    EXPECT_TRUE(is_near(bg::optimize_for_inference(net)(x)));
    model->train();
    bg::save_weights(net, file);
    const auto loaded = support::seeded<Gpt>(support::small_gpt());
    bg::load_weights(bg::wrap(loaded), file);
    EXPECT_TRUE(is_near(loaded->forward(x)));
    EXPECT_TRUE(refuses([&] { pipeline.step(x, x); }, {"still gathered"}));
    EXPECT_THAT([&] { torch::optim::AdamW(trained, 1).step(); },
                testing::ThrowsMessage<std::exception>(testing::HasSubstr("is gathered")));
  }
  EXPECT_TRUE(support::holds_part_of(*eager, pipeline, replica, replicas));
}

TEST(Gather, AStagedOrShardedModelIsWholeOrSaysHowToGetThat) {
  support::in_turn({{2, [](const Backend& backend) { expect_whole_model(backend, 2, false); }},
                    {3, [](const Backend& backend) { expect_whole_model(backend, 1, true); }},
                    {4, [](const Backend& backend) { expect_whole_model(backend, 2, true); }}});
}

TEST(Gather, ABackwardMeanwhileLeavesTrainingAsItWasAndAHookStays) {
  on_ranks(2, [](const Backend& backend) {
    for (const int stages : {1, 2}) {
      Training training(backend, stages, /*sharded=*/stages == 1);
      training.step();
      int hooked = 0;
      {
        const bg::Gathered whole = training.pipeline.gather();
        const Tensor x = support::tokens(2);
        const auto other = training.net.pipeline(&next_token_loss, {.backend = backend});
        EXPECT_TRUE(refuses([&] { other.forward(x, x); }, {"still gathered"}));
        training.model->zero_grad();
        next_token_loss(*training.model, x, x).backward();
        if (stages == 2)
          training.model->wte->weight.register_hook([&](const Tensor&) { ++hooked; });
      }
      EXPECT_EQ(training.pipeline.clip_grad_norm(INFINITY), 0);
      training.step();
      EXPECT_TRUE(support::holds_part_of(*training.eager, training.pipeline, training.replica,
                                         training.replicas));
      EXPECT_EQ(hooked, stages - 1);
      training.model->zero_grad();
      EXPECT_EQ(training.pipeline.clip_grad_norm(INFINITY), 0);
    }
  });
}

TEST(Gather, AdaptersAreSavedAlone) {
  on_ranks(4, [](const Backend& backend) {
    Training training(backend, 2, /*sharded=*/true);
    training.step();
    const auto is_adapter = [](const bg::Block& tensor) { return tensor.path().ends_with("bias"); };
    const auto file = support::shared_folder() / c10::str(backend->getRank(), ".safetensors");
    const bg::Gathered adapters = training.pipeline.gather(is_adapter);
    EXPECT_TRUE(bg::is_lazy(training.model->wte->weight));
    bg::save_weights(training.net, file, {.filter = is_adapter});
    const auto loaded = support::seeded<Gpt>(support::small_gpt());
    bg::load_weights(bg::wrap(loaded), file, {.allow_missing = true});
    for (const std::string path : {"h.0.mlp.c_fc.bias", "ln_f.bias"})
      EXPECT_TRUE(
          close({loaded->named_parameters()[path]}, {training.eager->named_parameters()[path]}));
  });
}

TEST(Gather, ParametersAreListedByPathForTheNormOfASubset) {
  on_ranks(4, [](const Backend& backend) {
    Training training(backend, 2, /*sharded=*/true);
    training.step();
    const auto matrices_of = [](const torch::OrderedDict<std::string, Tensor>& named) {
      std::vector<Tensor> matrices;
      for (const auto& item : named) {
        if (item.key().starts_with("h.") && item.value().dim() == 2)
          matrices.push_back(item.value());
      }
      return matrices;
    };
    EXPECT_NEAR(
        training.pipeline.clip_grad_norm(0.01, matrices_of(training.pipeline.named_parameters())),
        nn::utils::clip_grad_norm_(matrices_of(training.eager->named_parameters()), 0.01), 1e-5);
    EXPECT_TRUE(support::holds_part_of(*training.eager, training.pipeline, training.replica, 2));
  });
}

}  // namespace gather_test
