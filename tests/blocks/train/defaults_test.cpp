// With default options, a pipeline gives the whole batch's eager result or refuses.

#include "support/logs.h"
#include "support/ranks.h"
#include "support/training.h"

namespace defaults_test {

using support::Backend;
using support::close;
using support::gradients_of;
using support::on_ranks;
using support::refuses;
using support::same_bits;
using Model = nn::SequentialImpl;

nn::Sequential two_layers() {
  torch::manual_seed(0);
  return nn::Sequential(nn::Linear(4, 8), nn::Tanh(), nn::Linear(8, 4));
}

bg::Net<Model> net_of(int stages) {
  const auto net = bg::wrap(two_layers());
  net["2"].config().stage_id(stages - 1);
  return net;
}

TEST(Defaults, WithoutStagesAStepIsEagerBitForBit) {
  const auto make = [] {
    torch::manual_seed(0);
    return nn::Sequential(nn::Linear(4, 8), nn::BatchNorm1d(8), nn::Dropout(0.3), nn::Linear(8, 2));
  };
  const auto loss = [](Model& model, const Tensor& x) { return model.forward(x).square().sum(); };
  const Tensor x = torch::randn({8, 4});
  nn::Sequential eager = make();
  std::vector<Tensor> expected;
  for (int step = 0; step < 2; ++step) expected.emplace_back(loss(*eager, x)).backward();
  const std::vector<Tensor> state = support::state_of(*eager);
  nn::Sequential model = make();
  const auto pipeline = bg::wrap(model).pipeline(loss);
  EXPECT_TRUE(same_bits({pipeline.step(x), pipeline.step(x)}, expected));
  EXPECT_TRUE(same_bits(state, support::state_of(*model)));
}

using Criterion = std::function<Tensor(const Tensor& logits, const Tensor& labels)>;

/// Steps on a batch in two parts, and compares that with eager on the whole batch.
void step_in_parts(const Criterion& criterion, const Tensor& labels, int stages,
                   const Backend& replicas = nullptr) {
  const auto loss = [&](Model& model, const Tensor& x, const Tensor& y) {
    return criterion(model.forward(x), y);
  };
  const auto net = net_of(stages);
  nn::Sequential eager = two_layers();
  const Tensor x = torch::randn({labels.size(0), 4});
  const Tensor expected = loss(*eager, x, labels);
  expected.backward();
  const auto pipeline = replicas ? net.pipeline(loss, {.backend = replicas, .replicas = 2})
                                 : net.pipeline(loss, {.micro_batches = 2});
  const auto share = [&](const Tensor& t) {
    return replicas ? t.chunk(2)[replicas->getRank()] : t;
  };
  EXPECT_TRUE(close({pipeline.step(share(x), share(labels))}, {expected}));
  EXPECT_TRUE(support::holds_part_of(*eager, pipeline));
}

void expect_right_or_refused(int stages, const Backend& replicas = nullptr) {
  const Tensor labels = torch::tensor({0, 1, 2, 3, 3, 3, 1, 0});
  const Tensor uneven = torch::tensor({0, 1, 2, 3, -100, -100, -100, 0});
  const auto picked = [](const Tensor& z, const Tensor& y) {
    return -z.log_softmax(1).gather(1, y.clamp_min(0).unsqueeze(1)).squeeze(1);
  };
  const Criterion mean = [](const Tensor& z, const Tensor& y) {
    return torch::cross_entropy_loss(z, y);
  };
  const std::vector<Criterion> wrong_when_split{
      [](const Tensor& z, const Tensor&) { return torch::mse_loss(z, z * 0, at::Reduction::Sum); },
      [](const Tensor& z, const Tensor&) { return z.square().sum(); },
      [](const Tensor& z, const Tensor&) { return z.square().sum() / 8; },
      [](const Tensor& z, const Tensor&) { return z.square().mean() * z.size(0); },
      [](const Tensor& z, const Tensor&) { return z.norm(1); },
      [](const Tensor& z, const Tensor&) { return z.repeat({2, 1}).sum(0).mean(); },
      [](const Tensor& z, const Tensor&) {
        Tensor total = torch::zeros({});
        for (const Tensor& row : z.split(1)) total = total + row.mean();
        return total;
      },
      [](const Tensor& z, const Tensor& y) {
        return torch::zeros({5, 1}).index_add(0, y.clamp_min(0), z.slice(1, 0, 1)).mean();
      },
      [&](const Tensor& z, const Tensor& y) {
        return picked(z, y).index({torch::where(y >= 0)[0]}).mean();
      },
      [&](const Tensor& z, const Tensor& y) {
        const Tensor kept = (y >= 0).to(torch::kFloat);
        return (picked(z, y) * kept).mean() / kept.mean().item<float>();
      },
      [](const Tensor& z, const Tensor&) { return z.mean() + 0.1 * z.abs().sum(); },
      mean,
      [](const Tensor& z, const Tensor& y) {
        return torch::cross_entropy_loss(z, y.clamp_min(0), torch::arange(1., 5.));
      },
      [&](const Tensor& z, const Tensor& y) { return picked(z, y).masked_select(y >= 0).mean(); },
      [&](const Tensor& z, const Tensor& y) {
        return (picked(z, y) * (y >= 0)).sum() / (y >= 0).sum();
      },
      [&](const Tensor& z, const Tensor& y) {
        const Tensor weights = torch::zeros(y.size(0));
        for (int64_t row = 0; row < y.size(0); ++row) weights[row].copy_(y[row] >= 0);
        return (picked(z, y) * weights).sum() / weights.sum();
      }};
  for (size_t i = 0; i < wrong_when_split.size(); ++i) {
    EXPECT_TRUE(refuses([&] { step_in_parts(wrong_when_split[i], uneven, stages, replicas); },
                        {"defaults_test.cpp:", "bg::Loss"}))
        << "loss " << i;
  }
  const std::vector<Criterion> means{
      mean,
      [](const Tensor& z, const Tensor&) { return z.square().sum() / z.size(0); },
      [](const Tensor& z, const Tensor&) { return z.square().sum(1).mean(); },
      [](const Tensor& z, const Tensor&) { return 1 - z.tanh().mean(); },
      [](const Tensor& z, const Tensor&) { return z.square().mean() * 4; },
      [](const Tensor& z, const Tensor&) { return torch::divide(z.square().sum(), z.size(0)); },
      [](const Tensor& z, const Tensor&) {
        const Tensor loss = z.square().sum() / (3 * z.size(0));
        EXPECT_GT(loss.item<float>(), 0);
        return loss;
      },
      [](const Tensor& z, const Tensor&) { return z.repeat_interleave(2, 0).square().mean(); },
      [&](const Tensor& z, const Tensor& y) { return picked(z, y).mean() + z.abs().mean(); }};
  for (size_t i = 0; i < means.size(); ++i) {
    SCOPED_TRACE(i);
    EXPECT_EQ(support::logged_by([&] { step_in_parts(means[i], labels, stages, replicas); }), "");
  }
  step_in_parts(mean, torch::tensor({0, -100, 2, 3, 1, 2, -100, 0}), stages, replicas);
}

TEST(Defaults, ASplitGivesTheWholeBatchsLossOrIsRefused) {
  for (const int stages : {1, 2}) {
    SCOPED_TRACE(stages);
    expect_right_or_refused(stages);
  }
}

TEST(Defaults, SoDoReplicas) {
  on_ranks(2, [](const Backend& backend) { expect_right_or_refused(1, backend); });
}

TEST(Defaults, ASplitThatNobodyAskedForRefusesToMixSamples) {
  const auto contrastive = [](Model& model, const Tensor& x) {
    const Tensor z = model.forward(x);
    return z.mm(z.t()).logsumexp(1).mean();
  };
  const Tensor x = torch::randn({8, 4});
  EXPECT_TRUE(refuses([&] { net_of(2).pipeline(contrastive).step(x); },
                      {"defaults_test.cpp:", "mixes samples", "micro_batches"}));
  const Tensor expected = contrastive(*two_layers(), x);
  EXPECT_EQ(support::logged_by([&] {
              EXPECT_TRUE(close({net_of(2).pipeline(contrastive, {.micro_batches = 1}).step(x),
                                 net_of(1).pipeline(contrastive).step(x)},
                                {expected, expected}));
            }),
            "");
}

TEST(Defaults, PairsOfSamplesAreFoundInAnyNotation) {
  const std::vector<std::function<Tensor(const Tensor&)>> pairings{
      [](const Tensor& z) { return torch::einsum("id,jd->ij", {z, z.tanh()}); },
      [](const Tensor& z) { return torch::cosine_similarity(z.unsqueeze(1), z.unsqueeze(0), 2); },
      [](const Tensor& z) { return z.unsqueeze(1) - z.unsqueeze(0); },
      [](const Tensor& z) { return z.slice(0, 1) - z.slice(0, 0, -1); },
      [](const Tensor& z) { return torch::cov(z.t()); },
      [](const Tensor& z) { return torch::pdist(z); }};
  for (const auto& pair : pairings) {
    const auto loss = [&](Model& m, const Tensor& x) { return pair(m.forward(x)).square().mean(); };
    for (const int64_t samples : {12, 4}) {
      EXPECT_TRUE(refuses([&] { net_of(2).pipeline(loss).step(torch::randn({samples, 4})); },
                          {"mixes samples"}))
          << &pair - pairings.data() << " on " << samples;
    }
  }
  const auto slope_of_mean = [](Model& model, const Tensor& given) {
    const Tensor x = given.detach().requires_grad_();
    return torch::autograd::grad({model.forward(x).mean()}, {x}, {}, true, true)[0].abs().mean();
  };
  EXPECT_THAT(support::logged_by([&] {
                net_of(1).pipeline(slope_of_mean, {.micro_batches = 2}).step(torch::randn({8, 4}));
              }),
              testing::HasSubstr("mixes samples"));
}

TEST(Defaults, ASumOverTheBatchsSizeTakesNoExtraCall) {
  int64_t seen = 0;
  const auto loss = [&](Model& model, const Tensor& x) {
    seen += x.size(0);
    return model.forward(x).square().sum() / x.size(0) * (0.37 * static_cast<double>(seen));
  };
  net_of(1).pipeline(loss, {.micro_batches = 2}).step(torch::randn({8, 4}));
  EXPECT_EQ(seen, 8);
}

TEST(Defaults, ASumWhoseWeightBeginsAtZeroIsRefusedOnceItCounts) {
  double weight = 0;
  const auto loss = [&](Model& model, const Tensor& x) {
    return model.forward(x).mean() + weight * model.forward(x).square().sum();
  };
  const auto pipeline = net_of(1).pipeline(loss, {.micro_batches = 2});
  pipeline.step(torch::randn({8, 4}));
  weight = 0.5;
  EXPECT_TRUE(refuses([&] { pipeline.step(torch::randn({8, 4})); }, {"is a sum"}));
}

TEST(Defaults, AHookOnAnActivationSeesEagersScale) {
  const auto loss = [](Model& model, const Tensor& x, const Tensor& counted) {
    const Tensor z = model.forward(x);
    z.register_hook([](const Tensor& gradient) { return gradient.clamp(-0.1, 0.1); });
    return bg::Loss{.sum = (z.square().sum(1) * counted).sum(), .count = counted.sum()};
  };
  const Tensor x = torch::randn({16, 4});
  const Tensor counted = (torch::arange(16) > 2).to(torch::kFloat);
  nn::Sequential eager = two_layers();
  const bg::Loss whole = loss(*eager, x, counted);
  (whole.sum / whole.count).backward();
  for (const auto& [stages, parts] : {std::pair(1, 1), std::pair(1, 4), std::pair(2, 4)}) {
    const auto pipeline = net_of(stages).pipeline(loss, {.micro_batches = parts});
    pipeline.step(x, counted);
    EXPECT_TRUE(support::holds_part_of(*eager, pipeline)) << stages << " stages, " << parts;
  }
}

TEST(Defaults, AFloat16GradientDoesNotVanish) {
  for (const int parts : {1, 2}) {
    const auto model = std::make_shared<nn::ParameterListImpl>();
    model->append(torch::ones(2, torch::kHalf).requires_grad_());
    const auto loss = [](nn::ParameterListImpl& list, const Tensor& x) {
      return bg::Loss{.sum = (x * list[0]).mean({1}).to(torch::kFloat).sum(),
                      .count = torch::tensor(x.size(0))};
    };
    bg::wrap(model)
        .pipeline(loss, {.micro_batches = parts})
        .step(torch::ones({2, 8192, 2}, torch::kHalf));
    EXPECT_TRUE(same_bits((*model)[0].grad(), torch::ones(2, torch::kHalf)));
  }
}

TEST(Defaults, ATrainedTensorThatNoModuleRegistersCounts) {
  for (const int stages : {1, 2}) {
    const support::Scratch scratch;
    const auto net = net_of(stages);
    for (const bg::Block& block : net.parameters()) block.origin().tensor.requires_grad_(false);
    const Tensor adapter = torch::zeros({4, 8}).requires_grad_();
    net["2.weight"].set_lazy_origin_builder([&](const Tensor& weight) { return weight + adapter; });
    const auto pipeline = net.pipeline(
        [](Model& model, const Tensor& x) { return model.forward(x).square().mean(); });
    torch::optim::Adam optimizer({adapter});
    pipeline.step(torch::randn({8, 4}));
    EXPECT_NEAR(pipeline.clip_grad_norm(INFINITY), adapter.grad().norm().item<double>(), 1e-6);
    optimizer.step();
    pipeline.save(scratch.path(), optimizer);
    const Tensor trained = adapter.detach().clone();
    adapter.grad()[0].fill_(NAN);
    EXPECT_FALSE(pipeline.has_finite_gradients());
    adapter.detach().zero_();
    pipeline.load(scratch.path(), optimizer);
    EXPECT_TRUE(same_bits(adapter, trained));
  }
}

struct Totalling : nn::Module {
  Tensor forward(const Tensor& x) {
    total = total + x.mean();
    return (x * weight).mean();
  }
  Tensor weight = register_parameter("weight", torch::ones(1));
  Tensor total = register_buffer("total", torch::zeros({}));
};

TEST(Defaults, ABufferThatForwardAssignsIsSharedAndKept) {
  on_ranks(2, [](const Backend& backend) {
    for (const int run : {1, 2}) {
      const auto model = std::make_shared<Totalling>();
      const auto pipeline =
          bg::wrap(model).pipeline(support::kForward, {.backend = backend, .replicas = 2});
      torch::optim::SGD optimizer(pipeline.parameters(), 0.1);
      if (run == 2) pipeline.load(support::shared_folder(), optimizer);
      pipeline.step(torch::ones({2, 1}) * (backend->getRank() + 1));
      EXPECT_EQ(model->total.item<float>(), run);
      pipeline.save(support::shared_folder(), optimizer);
    }
  });
}

TEST(Defaults, ABufferOfAnotherShapeIsKeptForEachReplica) {
  on_ranks(2, [](const Backend& backend) {
    const auto widening = [](Totalling& model, const Tensor& x) {
      model.total = model.total + x.mean(0);
      return (x * model.weight).mean();
    };
    for (const int run : {1, 2}) {
      const auto model = std::make_shared<Totalling>();
      const auto pipeline = bg::wrap(model).pipeline(widening, {.backend = backend, .replicas = 2});
      if (run == 2) pipeline.load(support::shared_folder(), bg::TrainingState());
      const Tensor x = torch::ones({2, 3}) * (backend->getRank() + 1);
      pipeline.step(x);
      EXPECT_TRUE(same_bits(model->total, x[0] * run));
      pipeline.save(support::shared_folder(), bg::TrainingState());
    }
  });
}

TEST(Defaults, ALoadSparesAnArgumentThatABufferWasAssignedFrom) {
  const support::Scratch scratch;
  const auto model = std::make_shared<Totalling>();
  const auto net = bg::wrap(model);
  const auto keeping = [](Totalling& m, const Tensor& x) {
    m.total = x[0];
    return (x * m.weight).mean();
  };
  net.call_with(keeping, torch::ones(2));
  const auto pipeline = net.pipeline(keeping);
  pipeline.save(scratch.path(), bg::TrainingState());
  const Tensor later = torch::full({2}, 5.F);
  pipeline.step(later);
  pipeline.load(scratch.path(), bg::TrainingState());
  EXPECT_EQ(model->total.item<float>(), 1);
  EXPECT_EQ(later.sum().item<float>(), 10);
  pipeline.step(torch::ones({2, 3}));
  EXPECT_TRUE(
      refuses([&] { pipeline.load(scratch.path(), bg::TrainingState()); }, {"total", "new model"}));
}

TEST(Defaults, AFailedStepPutsBackAssignedBuffersAndTheStatisticsOfAnyMicroBatch) {
  for (const int with_norm : {0, 1}) {
    const auto model = std::make_shared<Totalling>();
    nn::BatchNorm1d norm = model->register_module("norm", nn::BatchNorm1d(1));
    int calls = 0;
    const auto loss = [&](Totalling& m, const Tensor& x) {
      TORCH_CHECK(calls < 3, "the last micro-batch fails");
      return m.forward(calls++ == with_norm ? norm(x) + 1 : x);
    };
    EXPECT_THROW(bg::wrap(model).pipeline(loss, {.micro_batches = 4}).step(torch::ones({8, 1})),
                 bg::Error);
    EXPECT_EQ(model->total.item<float>(), 0);
    EXPECT_TRUE(same_bits(norm->buffers(), nn::BatchNorm1d(1)->buffers()));
  }
}

TEST(Defaults, AHookThatThrowsOnOneRankFailsTheStepOnAll) {
  on_ranks(2, [](const Backend& backend) {
    const auto model = std::make_shared<Totalling>();
    bool throws = backend->getRank() == 1;
    model->weight.register_hook(
        [&](const Tensor& /*gradient*/) { TORCH_CHECK(!throws, "from the hook"); });
    const auto pipeline =
        bg::wrap(model).pipeline(support::kForward, {.backend = backend, .replicas = 2});
    EXPECT_THAT([&] { pipeline.step(torch::ones({2, 1})); },
                testing::ThrowsMessage<std::exception>(testing::HasSubstr("from the hook")));
    throws = false;
    pipeline.step(torch::ones({2, 1}));
    EXPECT_EQ(model->weight.grad().item<float>(), 1);
  });
}

TEST(Defaults, TheModelsZeroGradReachesItsShards) {
  on_ranks(2, [](const Backend& backend) {
    nn::Sequential model = two_layers();
    const auto net = bg::wrap(model);
    net.config().sharded(true);
    const auto pipeline =
        net.pipeline([](Model& m, const Tensor& x) { return m.forward(x).mean(); },
                     {.backend = backend, .replicas = 2});
    pipeline.prepare(torch::randn({2, 4}));
    torch::optim::SGD optimizer(pipeline.parameters(), 1);
    for (const bool set_to_none : {true, false}) {
      pipeline.step(torch::randn({2, 4}));
      model->zero_grad(set_to_none);
      const Tensor before = pipeline.parameters()[0].detach().clone();
      optimizer.step();
      EXPECT_TRUE(same_bits(before, pipeline.parameters()[0])) << set_to_none;
    }
  });
}

TEST(Defaults, EveryRowOfAShardedEmbeddingGetsItsGradient) {
  on_ranks(2, [](const Backend& backend) {
    const auto eager = support::seeded<nn::EmbeddingImpl>(8, 3);
    const auto net = bg::wrap(support::seeded<nn::EmbeddingImpl>(8, 3));
    net.config().sharded(true);
    const auto loss = [](nn::EmbeddingImpl& m, const Tensor& ids) { return m.forward(ids).mean(); };
    const Tensor ids = torch::tensor({0, 1});
    const auto pipeline = net.pipeline(loss, {.backend = backend, .replicas = 2});
    pipeline.step(ids.slice(0, 2L * backend->getRank()));
    loss(*eager, ids).backward();
    EXPECT_TRUE(support::holds_part_of(*eager, pipeline, backend->getRank(), 2));
  });
}

}  // namespace defaults_test
