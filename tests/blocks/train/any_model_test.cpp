// Models that no static graph can hold, trained alone, on replicas, sharded and checkpointed.

#include <random>

#include "models/moe.h"
#include "support/logs.h"
#include "support/ranks.h"
#include "support/training.h"

namespace any_model_test {

using support::Backend;
using support::close;
using support::holds_part_of;
using support::kForward;
using support::on_ranks;
using support::refuses;
using support::same_bits;

std::shared_ptr<nn::SequentialImpl> mlp() {
  return support::seeded<nn::SequentialImpl>(nn::Linear(4, 16), nn::Tanh(), nn::Linear(16, 16),
                                             nn::Tanh(), nn::Linear(16, 1));
}

/// Trains a model for some steps, whole and sharded, with and without checkpointing. An eager twin
/// takes the replicas' shares one after the other. A null `backend` stands for one process.
template <class Make, class Function>
void expect_eager_training(const Backend& backend, Make make, Function loss, int64_t samples = 3,
                           int64_t width = 4, int steps = 3) {
  const int replicas = backend ? backend->getSize() : 1;
  const int replica = backend ? backend->getRank() : 0;
  for (const int variant : {0, 1, 2, 3}) {
    const bool sharded = variant % 2 == 1;
    const bool checkpointed = variant >= 2;
    SCOPED_TRACE(c10::str("sharded ", sharded, ", checkpointed ", checkpointed));
    torch::manual_seed(0);
    const auto eager = make();
    torch::manual_seed(0);
    const auto net = bg::wrap(make());
    net.config().sharded(sharded).activation_checkpointing(checkpointed);
    const auto pipeline = net.pipeline(loss, {.backend = backend, .replicas = replicas});
    pipeline.prepare(torch::randn({samples, width}));
    torch::optim::SGD eager_optimizer(eager->parameters(), 0.05);
    torch::optim::SGD optimizer(pipeline.parameters(), 0.05);
    for (int step = 0; step < steps; ++step) {
      const Tensor x = torch::randn({samples * replicas, width});
      eager_optimizer.zero_grad();
      optimizer.zero_grad();
      const Tensor expected = support::accumulate(
          replicas, [&](const Tensor& share) { return loss(*eager, share); }, x);
      EXPECT_TRUE(close({pipeline.step(x.chunk(replicas)[replica])}, {expected})) << step;
      eager_optimizer.step();
      optimizer.step();
      EXPECT_TRUE(holds_part_of(*eager, pipeline, replica, replicas)) << step;
    }
  }
}

template <class Function>
void expect_eager_anywhere(Function loss) {
  if (std::getenv("RANK") == nullptr) expect_eager_training(nullptr, mlp, loss);
  on_ranks(2, [&](const Backend& backend) { expect_eager_training(backend, mlp, loss); });
}

Tensor slope(const Tensor& y, const Tensor& x) {
  return torch::autograd::grad({y.sum()}, {x}, {}, std::nullopt, /*create_graph=*/true)[0];
}

TEST(AnyModel, AGradientPenalty) {
  expect_eager_anywhere([](nn::SequentialImpl& critic, const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    const Tensor score = critic.forward(x);
    return score.mean() + 10 * (slope(score, x).norm(2, 1) - 1).square().mean();
  });
}

TEST(AnyModel, APhysicsInformedLossWithSecondDerivatives) {
  expect_eager_anywhere([](nn::SequentialImpl& field, const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    const Tensor first = slope(field.forward(x), x);
    return (first.select(1, 0) - slope(first.select(1, 1), x).select(1, 1)).square().mean();
  });
}

TEST(AnyModel, ALossThatReadsValuesAndPointers) {
  expect_eager_anywhere([](nn::SequentialImpl& model, const Tensor& x) {
    const Tensor y = model.forward(x);
    const float first = *y.const_data_ptr<float>();
    const auto larger = y.masked_select(y > y.median().item<float>()).numel();
    return (y - first).square().mean() * (larger + 1);
  });
}

TEST(AnyModel, ExpertsThatEachReplicaChoosesForItself) {
  const auto make = [] {
    return std::make_shared<models::MoeImpl>(
        models::MoeConfig{.features = 4, .width = 8, .layers = 2, .experts = 6, .dropout = 0});
  };
  const auto loss = [](models::MoeImpl& model, const Tensor& x) {
    return model.forward(x).square().mean();
  };
  if (std::getenv("RANK") == nullptr) expect_eager_training(nullptr, make, loss);
  on_ranks(3, [&](const Backend& gloo) {
    // With two tokens a replica, most experts are idle on each.
    expect_eager_training(gloo, make, loss, 2, 4, /*steps=*/6);
    expect_eager_training(c10::make_intrusive<support::TaglessBackend>(gloo), make, loss, 1);
  });
}

/// Its input decides which layers run, how often and in which order.
struct Wandering : nn::Module {
  Wandering() {
    for (int i = 0; i < 7; ++i) layers->push_back(nn::Linear(4, 4));
  }
  Tensor forward(Tensor x) {
    std::mt19937 choices(std::bit_cast<uint32_t>(x[0][0].item<float>()));
    for (auto left = choices() % 9; left > 0; --left)
      x = layers[choices() % layers->size()]->as<nn::Linear>()->forward(x).tanh();
    return (x * gain).square().mean();
  }
  nn::ModuleList layers = register_module("layers", nn::ModuleList());
  Tensor gain = register_parameter("gain", torch::ones(4));
};

TEST(AnyModel, ReplicasThatTakeRandomPaths) {
  on_ranks(3, [](const Backend& gloo) {
    const auto make = [] { return std::make_shared<Wandering>(); };
    expect_eager_training(gloo, make, kForward, 2, 4, /*steps=*/12);
    expect_eager_training(c10::make_intrusive<support::TaglessBackend>(gloo), make, kForward, 2, 4,
                          /*steps=*/12);
  });
}

/// Keeps the best boxes that do not overlap a better one, and matches each target to its nearest.
bg::Loss detection_loss(nn::SequentialImpl& model, const Tensor& images,
                        const std::vector<Tensor>& targets) {
  const Tensor proposals = model.forward(images).squeeze(2);
  bg::Loss loss{.sum = proposals.sum() * 0, .count = torch::zeros({})};
  for (size_t image = 0; image < targets.size(); ++image) {
    const Tensor sorted = std::get<0>(proposals[static_cast<int64_t>(image)].sort());
    const auto values = sorted.accessor<float, 1>();
    std::vector<int64_t> kept{0};
    for (int64_t box = 1; box < values.size(0); ++box) {
      if (values[box] - values[kept.back()] > 0.05) kept.push_back(box);
    }
    const Tensor distances = targets[image].unsqueeze(1) - sorted.index({torch::tensor(kept)});
    loss.sum = loss.sum + distances.abs().amin(1).sum();
    loss.count = loss.count + targets[image].size(0);
  }
  return loss;
}

TEST(AnyModel, ADetectorWithAListOfTargetsForEachImage) {
  on_ranks(2, [](const Backend& backend) {
    const int rank = backend->getRank();
    for (const auto& [sharded, micro_batches] : {std::pair(false, 1), std::pair(true, 2)}) {
      torch::manual_seed(0);
      const auto eager = mlp();
      torch::manual_seed(0);
      const auto net = bg::wrap(mlp());
      net.config().sharded(sharded);
      const auto pipeline = net.pipeline(detection_loss, {.micro_batches = micro_batches,
                                                          .split_dims = {0, bg::kListItems},
                                                          .backend = backend,
                                                          .replicas = 2});
      const Tensor images = torch::randn({6, 9, 4});
      std::vector<Tensor> targets;
      for (const int count : {2, 0, 5, 1, 3, 3}) targets.push_back(torch::randn(count));
      const bg::Loss expected = detection_loss(*eager, images, targets);
      (expected.sum / expected.count).backward();
      const std::vector<Tensor> own(targets.begin() + 3L * rank, targets.begin() + 3L * rank + 3);
      Tensor loss;
      EXPECT_EQ(support::logged_by([&] { loss = pipeline.step(images.chunk(2)[rank], own); }), "");
      EXPECT_TRUE(close({loss}, {expected.sum / expected.count}));
      EXPECT_TRUE(holds_part_of(*eager, pipeline, rank, 2));
    }
  });
}

TEST(AnyModel, ACheckForNanAfterANormAndDropout) {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.5));
  };
  const auto loss = [](nn::SequentialImpl& model, const Tensor& x) {
    const Tensor y = model.forward(x);
    TORCH_CHECK(!y.isnan().any().item<bool>(), "not a number");
    return y.square().mean();
  };
  const Tensor x = torch::randn({8, 4});
  nn::Sequential eager = make();
  const Tensor expected = loss(*eager, x);
  expected.backward();
  const std::vector<Tensor> state = support::state_of(*eager);
  nn::Sequential model = make();
  const auto pipeline = bg::wrap(model).pipeline(loss);
  EXPECT_TRUE(same_bits(pipeline.step(x), expected));
  EXPECT_TRUE(same_bits(state, support::state_of(*model)));
  EXPECT_THROW(pipeline.step(x / 0), c10::Error);
  EXPECT_TRUE(same_bits(eager->buffers(), model->buffers()));
}

TEST(AnyModel, AcrossStagesAReadOfTrainedValuesIsRefusedAtOnce) {
  on_ranks(2, [](const Backend& backend) {
    const auto net = bg::wrap((torch::manual_seed(0), mlp()));
    net["2"].config().stage_id(1);
    const Tensor x = torch::randn({8, 4});
    const auto reads_output = [](nn::SequentialImpl& model, const Tensor& x) {
      const Tensor y = model.forward(x);
      return y.mean() * y.max().item<float>();
    };
    EXPECT_TRUE(refuses([&] { net.pipeline(reads_output, {.backend = backend}).step(x); },
                        {"any_model_test.cpp:", "only its stage's rank holds", "without stages"}));

    const auto eager = (torch::manual_seed(0), mlp());
    const auto reads_input = [](nn::SequentialImpl& model, const Tensor& x) {
      const Tensor kept = x.slice(1, 0, 1) > 0;
      return bg::Loss{.sum = model.forward(x).masked_select(kept).sum(), .count = kept.sum()};
    };
    const auto pipeline = net.pipeline(reads_input, {.micro_batches = 2, .backend = backend});
    for (int step = 0; step < 3; ++step) {
      const Tensor batch = torch::randn({8, 4});
      const bg::Loss expected = reads_input(*eager, batch);
      EXPECT_TRUE(close({pipeline.step(batch)}, {expected.sum / expected.count}));
    }
  });
}

TEST(AnyModel, StagesRefuseAGradientInTheLossAndNameTheRemedy) {
  const auto net = bg::wrap(mlp());
  net["2"].config().stage_id(1);
  const auto pipeline = net.pipeline([](nn::SequentialImpl& critic, const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    return slope(critic.forward(x), x).square().mean();
  });
  EXPECT_TRUE(refuses([&] { pipeline.step(torch::randn({8, 4})); },
                      {"autograd's engine", "without stages"}));
}

TEST(AnyModel, AReplicaThatThrowsHalfwayLeavesNobodyWaiting) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = (torch::manual_seed(0), mlp());
    const auto net = bg::wrap((torch::manual_seed(0), mlp()));
    net.config().sharded(true);
    int failing_place = -1;
    const auto fail_at = [&](int place) {
      TORCH_CHECK(place != failing_place || backend->getRank() == 0, "this replica gives up");
    };
    const auto loss = [&](nn::SequentialImpl& model, const Tensor& x) {
      fail_at(0);
      const Tensor hidden = model.at<nn::LinearImpl>(0).forward(x);
      fail_at(1);
      hidden.register_hook([&](const Tensor& /*gradient*/) { fail_at(2); });
      return model.at<nn::LinearImpl>(2).forward(hidden).square().mean();
    };
    const auto pipeline =
        net.pipeline(loss, {.micro_batches = 2, .backend = backend, .replicas = 2});
    const Tensor x = torch::randn({4, 4});
    for (const int place : {0, 1, 2, 1}) {
      failing_place = place;
      EXPECT_THAT([&] { pipeline.step(x); },
                  testing::ThrowsMessage<std::exception>(testing::HasSubstr("gives up")));
      failing_place = -1;
      pipeline.step(x);
      loss(*eager, x).backward();
      EXPECT_TRUE(holds_part_of(*eager, pipeline, backend->getRank(), 2)) << place;
    }
  });
}

TEST(AnyModel, TheMessagesOfAStepDoNotGrowWithTheParametersInAUnit) {
  on_ranks(8, [](const Backend& gloo) {
    // The same 64 KiB lie in 16 parameters or in 256.
    const auto messages_with = [&](int parameters, bool sharded) {
      const auto model = std::make_shared<nn::ParameterListImpl>();
      for (int i = 0; i < parameters; ++i)
        model->append(torch::ones(16384 / parameters, torch::requires_grad()));
      const auto net = bg::wrap(model);
      net.config().sharded(sharded);
      const auto counted = c10::make_intrusive<support::TaglessBackend>(gloo);
      const auto loss = [](nn::ParameterListImpl& list, Tensor x) {
        for (const auto& parameter : list) x = x * parameter.value().mean();
        return x.mean();
      };
      const auto pipeline = net.pipeline(loss, {.backend = counted, .replicas = 8});
      for (int step = 0; step < 2; ++step) {
        counted->messages = 0;
        EXPECT_EQ(pipeline.step(torch::ones(2)).item<float>(), 1);
      }
      return counted->messages;
    };
    for (const bool sharded : {false, true}) {
      const int64_t with_few = messages_with(16, sharded);
      EXPECT_EQ(messages_with(256, sharded), with_few);
      EXPECT_LT(with_few, sharded ? 36 : 16);
    }
  });
}

}  // namespace any_model_test
