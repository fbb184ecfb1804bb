#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>

#include "models/resnet.h"
#include "support/memory.h"
#include "support/training.h"

namespace pipeline_test {

using bg::Schedule;
using support::accumulate;
using support::close;
using support::gradients_of;
using support::kForward;
using support::next_token_loss;
using support::refuses;
using support::same_bits;
using Gpt = models::Gpt2Impl;

constexpr std::array kSchedules{Schedule::kGPipe, Schedule::k1F1B, Schedule::kInterleaved1F1B};

/// The losses and the state after each of three steps.
std::vector<Tensor> run_steps(nn::Module& model, const std::function<Tensor()>& step) {
  torch::manual_seed(5);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  std::vector<Tensor> history;
  for (int i = 0; i < 3; ++i) {
    if (i != 1) optimizer.zero_grad();  // The second step adds to the first's gradients.
    history.push_back(step());
    optimizer.step();
    for (Tensor& tensor : support::state_of(model)) history.push_back(std::move(tensor));
  }
  return history;
}

TEST(Pipeline, GptMatchesEagerAccumulationUnderEverySchedule) {
  const Tensor x = support::tokens(11);
  const Tensor y = support::tokens(11);
  const auto eager = support::seeded<Gpt>(support::small_gpt());
  const auto expected = run_steps(*eager, [&] {
    return accumulate(5, [&](Tensor a, Tensor b) { return next_token_loss(*eager, a, b); }, x, y);
  });
  for (const Schedule schedule : kSchedules) {
    for (const int stages : {1, 2, 4}) {
      const auto model = support::seeded<Gpt>(support::small_gpt());
      const auto net = bg::wrap(model);
      support::split_evenly(net, stages);
      net["h"].config().activation_checkpointing(stages == 2);
      const auto pipeline =
          net.pipeline(next_token_loss, {.micro_batches = 5, .schedule = schedule});
      EXPECT_TRUE(close(expected, run_steps(*model, [&] { return pipeline.step(x, y); })))
          << stages;
    }
  }
}

TEST(Pipeline, WithoutTiesItIsBitEqualBatchNormIncluded) {
  // The stages share the threads, whose number decides how an op sums.
  const int threads = torch::get_num_threads();
  torch::set_num_threads(1);
  const models::ResNetConfig config{.bottleneck = false, .depths = {1, 1, 1, 1}, .classes = 10};
  const Tensor x = torch::randn({7, 3, 32, 32});
  const auto loss = [](models::ResNetImpl& m, const Tensor& t) {
    return m.forward(t).square().mean();
  };
  const auto eager = support::seeded<models::ResNetImpl>(config);
  const auto model = support::seeded<models::ResNetImpl>(config);
  const auto net = bg::wrap(model);
  net["layer2"].config().stage_id(1).activation_checkpointing(true);
  net["layer4.0.bn2"].config().stage_id(2);
  const auto pipeline = net.pipeline(loss, {.micro_batches = 3});
  EXPECT_TRUE(same_bits(
      run_steps(*eager,
                [&] { return accumulate(3, [&](Tensor t) { return loss(*eager, t); }, x); }),
      run_steps(*model, [&] { return pipeline.step(x); })));
  torch::set_num_threads(threads);
}

struct Scalar : nn::Module {
  Tensor w = register_parameter("w", torch::full({}, 3.0));
};

TEST(Pipeline, UnevenMicroBatchesCountByTheirSize) {
  const auto model = std::make_shared<Scalar>();
  const auto mean = [](Scalar& m, const Tensor& x) { return (m.w * x).mean(); };
  const Tensor loss =
      bg::wrap(model).pipeline(mean, {.micro_batches = 3}).step(torch::arange(1.0, 9));
  EXPECT_FLOAT_EQ(model->w.grad().item<float>(), 4.5);
  EXPECT_FLOAT_EQ(loss.item<float>(), 13.5);
}

Tensor in_stage(int stage, const std::function<Tensor()>& body) {
  const bg::ScopeGuard guard("part" + std::to_string(stage), bg::BlockConfig().stage_id(stage));
  return body();
}

TEST(Pipeline, ATiedParameterGetsTheSumAndItsHookOnce) {
  const auto model = std::make_shared<Scalar>();
  int hooked = 0;
  model->w.register_hook([&](const Tensor&) { ++hooked; });
  const auto tied = [](Scalar& m, const Tensor& x) {
    const Tensor inner = in_stage(0, [&] { return m.w * x; });
    return in_stage(1, [&] { return (m.w * inner).mean(); });
  };
  bg::wrap(model).pipeline(tied, {.micro_batches = 2, .workers = 2}).step(torch::full({2}, 2.0));
  EXPECT_FLOAT_EQ(model->w.grad().item<float>(), 12);
  EXPECT_EQ(hooked, 1);
}

TEST(Pipeline, StagesThatOnlyGuardsSetAreFoundByPrepareOrByTheFirstCall) {
  const auto guarded = [](Scalar& m, const Tensor& x) {
    const Tensor inner = m.w * x;
    return in_stage(1, [&] { return inner.mean(); });
  };
  for (const bool prepares : {false, true}) {
    const auto pipeline =
        bg::wrap(std::make_shared<Scalar>()).pipeline(guarded, {.timeline = true});
    if (prepares) pipeline.prepare(torch::ones(4));
    for (const int workers : {prepares ? 2 : 1, 2}) {
      EXPECT_EQ(pipeline.step(torch::ones(4)).item<float>(), 3);
      EXPECT_EQ(pipeline.timeline().workers, workers);
    }
  }
}

TEST(Pipeline, SkipsIntegersMasksAndArgumentGradients) {
  const Tensor leaf = torch::randn({6, 4}, torch::requires_grad());
  const auto eager = support::seeded<support::Skipping>();
  const Tensor loss = eager->forward(leaf * 2);
  loss.backward();
  const Tensor expected = std::exchange(leaf.mutable_grad(), {});

  const auto model = support::seeded<support::Skipping>();
  const auto net = bg::wrap(model);
  net["b"].config().stage_id(1);
  EXPECT_TRUE(close({net.pipeline(kForward, {.micro_batches = 3}).step(leaf * 2)}, {loss}));
  EXPECT_TRUE(close(gradients_of(model->parameters()), gradients_of(eager->parameters())));
  EXPECT_TRUE(close({leaf.grad()}, {expected}));
}

TEST(Pipeline, AWriteThroughAViewReachesLaterStages) {
  const auto writing = [](Scalar& m, const Tensor& x) {
    const Tensor base = in_stage(0, [&] { return x * 2; });
    in_stage(1, [&] { return base.select(1, 0).mul_(m.w); });
    return in_stage(2, [&] { return (base * m.w).mean(); });
  };
  const Tensor x = torch::randn({4, 3});
  const auto eager = std::make_shared<Scalar>();
  const auto model = std::make_shared<Scalar>();
  const Tensor loss = writing(*eager, x);
  loss.backward();
  EXPECT_TRUE(close({bg::wrap(model).pipeline(writing, {.workers = 3}).step(x), model->w.grad()},
                    {loss, eager->w.grad()}));
}

TEST(Pipeline, DropoutRepeatsUnderOneSeedWhateverTheScheduleOrCheckpointing) {
  const Tensor x = support::tokens(1).expand({4, -1}).contiguous();
  std::vector<Tensor> first;
  for (const Schedule schedule : kSchedules) {
    for (const bool checkpointed : {false, true}) {
      const auto model = support::seeded<Gpt>(support::small_gpt(0.3));
      const auto net = bg::wrap(model);
      support::split_evenly(net, 4);
      net.config().activation_checkpointing(checkpointed);
      const auto pipeline = net.pipeline(next_token_loss, {.schedule = schedule});
      const auto history = run_steps(*model, [&] { return pipeline.step(x, x); });
      if (first.empty()) first = history;
      EXPECT_TRUE(close(first, history));
      const auto logits = net.pipeline(kForward);
      const Tensor once = logits.forward(x);
      EXPECT_FALSE(once[0].equal(once[1]));
      EXPECT_FALSE(once.equal(logits.forward(x)));
    }
  }
}

TEST(Pipeline, ForwardJoinsAnyResultAlongTheSplitDimension) {
  const auto net = bg::wrap(std::make_shared<Scalar>());
  const auto function = [](Scalar& m, const Tensor& table, const Tensor& x, double scale) {
    const Tensor rows = in_stage(0, [&] { return x.view(-1).view_as(x) * m.w + table; });
    return std::tuple(in_stage(1, [&] { return rows * scale; }), rows.mean(), "text");
  };
  const Tensor table = torch::randn({3, 1});
  const Tensor x = torch::randn({3, 5});
  const auto pipeline = net.pipeline(
      function, {.micro_batches = 2, .workers = 2, .split_dims = {std::nullopt, -1, 0}});
  const auto [scaled, mean, text] = pipeline.forward(table, x, 2.0);
  EXPECT_TRUE(close({scaled, mean}, {(x * 3 + table) * 2, (x * 3 + table).mean()}));
  EXPECT_FALSE(scaled.requires_grad());
  EXPECT_STREQ(text, "text");
}

TEST(Pipeline, ForwardFindsTheSamplesInEachResult) {
  const nn::LSTM lstm(nn::LSTMOptions(3, 2).num_layers(2).batch_first(true));
  const Tensor x = torch::randn({8, 2, 3});
  const auto [output, state] = bg::wrap(lstm).pipeline(kForward, {.micro_batches = 4}).forward(x);
  const auto [expected, expected_state] = lstm.ptr()->forward(x);
  EXPECT_TRUE(close({output, std::get<0>(state)}, {expected, std::get<0>(expected_state)}));
  const auto net = bg::wrap(std::make_shared<Scalar>());
  EXPECT_TRUE(refuses(
      [&] {
        net.pipeline([](Scalar&, const Tensor& t) { return t.sum(0); }, {.micro_batches = 4})
            .forward(x);
      },
      {"neither joined"}));
  EXPECT_TRUE(refuses(
      [&] {
        net.pipeline([](Scalar&, const Tensor& t) { return t.transpose(0, 1).flatten(); },
                     {.micro_batches = 4})
            .forward(x);
      },
      {"float32[12] for 2 samples and float32[36] for 6"}));
}

struct Rescaling : nn::Module {
  explicit Rescaling(int how) : how(how) {}
  Tensor forward(const Tensor& x) {
    const Tensor h = a(x.mul_(2));
    {
      const torch::NoGradGuard no_grad;
      const Tensor next = scale * 0.5 + h.abs().mean();
      if (how == 0) scale.data().copy_(next);
      if (how == 1) scale.set_data(next);
      if (how == 2) scale.copy_(next);
      gain.mul_(0.9);
    }
    return b(h / scale * gain).square().mean();
  }
  int how;
  nn::Linear a = register_module("a", nn::Linear(3, 3));
  nn::Linear b = register_module("b", nn::Linear(3, 3));
  Tensor gain = register_parameter("gain", torch::ones(3));
  Tensor scale = register_buffer("scale", torch::ones({}));
};

TEST(Pipeline, BackwardSeesTheStateOfItsOwnForwardAndArgumentsTheirWrites) {
  for (int how = 0; how < 6; ++how) {
    const auto eager = support::seeded<Rescaling>(how % 3);
    const auto model = support::seeded<Rescaling>(how % 3);
    const auto net = bg::wrap(model);
    net["b"].config().stage_id(1);
    net.config().activation_checkpointing(how >= 3);
    const Tensor x = torch::randn({8, 3});
    const Tensor copy = x.clone();
    const auto pipeline = net.pipeline(kForward, {.micro_batches = 4});
    EXPECT_TRUE(same_bits(
        run_steps(*eager,
                  [&] { return accumulate(4, [&](Tensor t) { return eager->forward(t); }, x); }),
        run_steps(*model, [&] { return pipeline.step(copy); })))
        << how;
    EXPECT_TRUE(same_bits(x, copy));
  }
}

TEST(Pipeline, ItFollowsShapesConfigModeAndAutocast) {
  const auto model = support::seeded<Gpt>(support::small_gpt(0.5));
  const auto net = bg::wrap(model);
  const auto pipeline = net.pipeline(kForward, {.micro_batches = 2});
  pipeline.forward(support::tokens(2));
  model->eval();
  support::split_evenly(net, 2);
  const Tensor x = support::tokens(3, 5);
  EXPECT_TRUE(close({pipeline.forward(x)}, {model->forward(x)}));
  net["h.3"].config().stage_id(5);
  EXPECT_TRUE(refuses([&] { pipeline.forward(x); }, {"no op is in stage 2", "h.2", "h.3"}));
  net["h.3"].config().stage_id(2);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const Tensor before = pipeline.forward(x);
  model->wte->weight.data().mul_(2);
  EXPECT_FALSE(pipeline.forward(x).equal(before));
  at::autocast::set_autocast_enabled(at::kCPU, false);
  EXPECT_EQ(before.dtype(), torch::kBFloat16);
}

TEST(Pipeline, EachMicroBatchTakesItsOwnBranch) {
  const auto model = std::make_shared<Scalar>();
  const auto branching = [](Scalar& m, const Tensor& x) {
    return x.sum().item<float>() > 0 ? (x * m.w).mean() : (x * m.w * m.w).mean();
  };
  bg::wrap(model).pipeline(branching, {.micro_batches = 2}).step(torch::tensor({1.F, -1.F}));
  EXPECT_FLOAT_EQ(model->w.grad().item<float>(), (1 - 6) / 2.F);
}

TEST(Pipeline, OneForwardOneBackwardHoldsLessThanGPipe) {
  const auto net = bg::wrap(std::make_shared<Gpt>(support::small_gpt()));
  support::split_evenly(net, 2);
  const Tensor x = support::tokens(128, 32);
  const auto peak = [&](Schedule schedule) {
    const auto pipeline =
        net.pipeline(next_token_loss, {.micro_batches = 16, .schedule = schedule});
    return support::TensorMemory::get().peak_of([&] { pipeline.step(x, x); });
  };
  EXPECT_LT(3 * peak(Schedule::k1F1B), peak(Schedule::kGPipe));
}

TEST(PipelineFaults, BadStagesAreRefusedUpFrontByBlock) {
  const auto net = bg::wrap(bg::defer([] { return models::Gpt2(support::small_gpt()); }));
  const Tensor x = bg::lazy_tensor({4, 8}, torch::kLong);
  const auto prepare = [&](const bg::PipelineOptions& options) {
    return [&net, &x, options] { net.pipeline(next_token_loss, options).prepare(x, x); };
  };
  net["h.1"].config().stage_id(1);
  net["h.2"].config().stage_id(0);
  EXPECT_TRUE(
      refuses(prepare({}), {"h.2.ln_1 (gpt2.h:", "in stage 0 reads", "h.1 (", "earlier stage"}));
  net["h.2"].config().stage_id(std::nullopt);
  EXPECT_NO_THROW(prepare({})());

  EXPECT_TRUE(refuses(prepare({.micro_batches = 0}), {"micro_batches is 0"}));
  EXPECT_TRUE(refuses(prepare({.workers = 3}), {"2 stages", "1 from h.1", "workers is 3"}));
  EXPECT_TRUE(refuses(prepare({.split_dims = {0}}), {"2 arguments"}));
  EXPECT_TRUE(refuses(prepare({.split_dims = {0, 2}}), {"argument 1", "no dimension 2"}));
  EXPECT_TRUE(refuses(prepare({.split_dims = {0, 1}}), {"4 samples", "argument 1 has 8"}));
  EXPECT_TRUE(refuses(prepare({.devices = {torch::kCPU}}), {"2 stages", "1 devices"}));

  const auto pipeline = net.pipeline(next_token_loss);
  EXPECT_TRUE(refuses([&] { pipeline.part(); }, {"Call prepare"}));
  const Tensor real = support::tokens(4);
  EXPECT_TRUE(refuses([&] { pipeline.step(real, real); }, {"wte.weight", "materialize"}));
  bg::materialize(pipeline.part());
  EXPECT_TRUE(refuses([&] { pipeline.step(real, x); }, {"stage 1 reads argument 1", "lazy"}));
  EXPECT_TRUE(refuses([&] { net.pipeline(kForward).step(real); }, {"scalar loss", "[1, 8, 50]"}));
}

struct Stateful : Scalar {
  Tensor total = register_buffer("total", torch::zeros({}));
  Tensor last = torch::zeros({});
  Tensor offset;
};

TEST(PipelineFaults, WhatStagesCouldNotKeepApartIsRefused) {
  const auto model = std::make_shared<Stateful>();
  const auto step = [&](auto function) {
    const auto staged = [=](Stateful& m, const Tensor& x) {
      const Tensor loss = function(m, x);
      return in_stage(1, [&] { return loss * 1; });
    };
    return [=] {
      bg::wrap(model)
          .pipeline(staged, {.micro_batches = 4, .workers = 2})
          .step(torch::ones({4, 2}));
    };
  };
  EXPECT_TRUE(refuses(step([](Stateful& m, const Tensor& x) {
                        in_stage(0, [&] { return m.total.add_(1); });
                        return in_stage(1, [&] { return (x * m.total * m.w).mean(); });
                      }),
                      {"part1", "uses total", "part0"}));
  EXPECT_TRUE(refuses(step([](Stateful& m, const Tensor& x) {
                        const Tensor base = x * m.w;
                        const Tensor view = base.select(1, 0);
                        return in_stage(1, [&] { return view.mul_(2).mean() + base.mean(); });
                      }),
                      {"another view"}));
  EXPECT_TRUE(refuses(step([](Stateful& m, const Tensor& x) {
                        const Tensor base = x * m.w;
                        const Tensor sum = in_stage(1, [&] { return base.sum(); });
                        return sum + base.mul_(2).sum();
                      }),
                      {"writes to a tensor that part1"}));
  EXPECT_TRUE(
      refuses(step([](Stateful& m, const Tensor& x) { return m.last = m.last + (x * m.w).mean(); }),
              {"reads a member that forward then replaces"}));
  EXPECT_TRUE(refuses(step([](Stateful& m, const Tensor& x) {
                        return (x * m.w).mean() * m.total.add_(1).item<float>();
                      }),
                      {"follows from total, which forward changes"}));
  EXPECT_TRUE(refuses(step([](Stateful& m, const Tensor& x) {
                        const Tensor gate = (x * m.w).sigmoid();
                        return in_stage(1, [&] {
                          gate.data().clamp_(0.4, 0.6);
                          return gate.mean();
                        });
                      }),
                      {"writes through data()"}));
  const at::Generator generator = at::detail::createCPUGenerator(1);
  EXPECT_TRUE(refuses(
      step([&](Stateful& m, const Tensor& x) {
        const Tensor noisy = in_stage(0, [&] { return x * m.w + torch::rand({2}, generator); });
        return in_stage(1, [&] { return (noisy + torch::rand({2}, generator)).mean(); });
      }),
      {"draw from one generator"}));
  const auto adding = [](Stateful& m, const Tensor& x, const Tensor& sum) {
    return sum.add_(x.sum()) * m.w;
  };
  EXPECT_TRUE(refuses(
      [&] {
        bg::wrap(model)
            .pipeline(adding, {.micro_batches = 4})
            .step(torch::ones(4), torch::zeros({}));
      },
      {"writes to argument 1"}));
  step([](Stateful& m, const Tensor& x) { return m.offset = (x * m.w).mean(); })();
  step([](Stateful& m, const Tensor& x) { return m.last = (x * m.w).mean(); })();
  EXPECT_EQ(model->last.item<float>(), 3);
}

TEST(PipelineFaults, AnExceptionEndsTheStepAndLeavesTheModelAsItWas) {
  const nn::Sequential model(nn::Linear(4, 4), nn::BatchNorm1d(4), nn::Linear(4, 3));
  const auto net = bg::wrap(model);
  net["2"].config().stage_id(1);
  const auto pipeline = net.pipeline([](nn::SequentialImpl& m, const Tensor& x, const Tensor& y) {
    return torch::cross_entropy_loss(m.forward(x), y);
  });
  const Tensor x = torch::randn({8, 4});
  const Tensor y = torch::zeros(8, torch::kLong);
  const Tensor bad = y.clone().index_fill_(0, torch::tensor(7), 99);
  for (int round = 0; round < 2; ++round) {
    const auto before = support::state_of(*model.ptr());
    EXPECT_TRUE(
        refuses([&] { pipeline.step(x, bad); }, {"stage 1", "micro-batch 3", "out of bounds"}));
    EXPECT_TRUE(same_bits(before, support::state_of(*model.ptr())));
    pipeline.step(x, y);
  }
}

}  // namespace pipeline_test
