#include <fstream>

#include "support/autocast.h"
#include "support/memory.h"
#include "support/ranks.h"
#include "support/training.h"

namespace precision_test {

using support::in_precision;
using support::next_token_loss;
using support::refuses;
using support::same_bits;
using testing::HasSubstr;
using Gpt = models::Gpt2Impl;
using Tensors = std::vector<Tensor>;

std::shared_ptr<Gpt> gpt() { return support::seeded<Gpt>(support::small_gpt(0.1)); }

TEST(Precision, OnTheRootIsEagerUnderAutocast) {
  const Tensor x = support::tokens(3);
  for (const at::ScalarType dtype : {torch::kBFloat16, torch::kHalf}) {
    const auto eager = gpt();
    const Tensors expected = support::train(
        *eager, [&] { return in_precision(dtype, [&] { return next_token_loss(*eager, x, x); }); });
    for (const int way : {0, 1, 2, 3}) {
      const auto model = gpt();
      const auto net = bg::wrap(model);
      net.config().precision(dtype);
      net["h"].config().activation_checkpointing(way % 2 == 1);
      const auto graph = support::frozen(net.trace_with(next_token_loss, x, x));
      EXPECT_TRUE(same_bits(expected, support::train(*model,
                                                     [&] {
                                                       return way < 2 ? net.call_with(
                                                                            next_token_loss, x, x)
                                                                      : graph(x, x);
                                                     })))
          << way;
      EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
    }
  }
}

TEST(Precision, EachBlockComputesInItsOwn) {
  const Tensor x = support::tokens(3);
  const auto eager = gpt();
  // This is forward as a user would have to edit it.
  const auto by_hand = [&] {
    Tensor y = eager->wte(x);
    y = eager->drop(y + eager->wpe(torch::arange(x.size(1))));
    for (const size_t i : {0, 1, 2, 3}) {
      auto& layer = eager->h->at<models::Gpt2BlockImpl>(i);
      const support::Autocast autocast(i == 3 ? torch::kHalf : torch::kBFloat16);
      y = y + layer.attn(layer.ln_1(y));
      if (i != 1) {
        y = y + layer.mlp(layer.ln_2(y));
        continue;
      }
      const Tensor wide = layer.mlp->act(layer.mlp->c_fc(layer.ln_2(y)));
      y = y + layer.mlp->dropout(in_precision(
                  torch::kFloat, [&] { return layer.mlp->c_proj(wide.to(torch::kFloat)); }));
    }
    return torch::linear(eager->ln_f(y), eager->wte->weight);
  };
  const Tensors expected = support::train(*eager, by_hand);
  for (const int way : {0, 1, 2}) {
    const auto model = gpt();
    const auto net = bg::wrap(model);
    net["h"].config().precision(torch::kBFloat16).activation_checkpointing(way == 1);
    net["h.1.mlp.c_proj"].config().precision(torch::kFloat32);
    net["h.3"].config().precision(torch::kFloat16);
    const auto traced = net.trace(x);
    const auto graph = support::frozen(traced);
    EXPECT_TRUE(
        same_bits(expected, support::train(*model, [&] { return way < 2 ? net(x) : graph(x); })))
        << way;
    EXPECT_NO_THROW(traced.verify(x));
  }
}

struct Careful : nn::Module {
  Tensor forward(const Tensor& x) {
    const support::Autocast off(torch::kFloat);
    return x.to(torch::kFloat).mm(weight);
  }
  Tensor weight = register_parameter("weight", torch::randn({8, 8}));
};

TEST(Precision, Float32CancelsTheCallersAutocastAndForwardsOwnChoiceStands) {
  const Tensor x = torch::randn({4, 8});
  const auto careful = std::make_shared<Careful>();
  const Tensor& weight = careful->weight;
  nn::Sequential model(nn::Linear(8, 8), nn::Linear(8, 8), careful);
  const auto net = bg::wrap(model);
  const auto layer = [&](size_t i, const Tensor& y) {
    return model->at<nn::LinearImpl>(i).forward(y);
  };
  net["1"].config().precision(torch::kFloat32);
  const Tensor first = in_precision(torch::kBFloat16, [&] { return layer(0, x); });
  EXPECT_TRUE(same_bits(in_precision(torch::kBFloat16, [&] { return net(x); }),
                        layer(1, first.to(torch::kFloat)).mm(weight)));
  net["2"].config().precision(torch::kBFloat16);
  EXPECT_TRUE(same_bits(net(x), model->forward(x)));
}

TEST(Precision, AHookComputesAsItsBlockDoes) {
  nn::Sequential model(nn::Linear(8, 8), nn::Linear(8, 8));
  const Tensor x = torch::randn({4, 8});
  const Tensor adapter = torch::randn({8, 8});
  const auto net = bg::wrap(model);
  net["0"].config().precision(torch::kBFloat16);
  net["0"].register_forward_hook(
      [&](const bg::HookCall& call, const Tensor& y) { return y + call.inputs()[0].mm(adapter); });
  net["1"].register_forward_pre_hook([](const bg::HookCall&, const Tensor& y) { return y * 2; });
  const Tensor first = in_precision(
      torch::kBFloat16, [&] { return model->at<nn::LinearImpl>(0).forward(x) + x.mm(adapter); });
  const Tensor expected = model->at<nn::LinearImpl>(1).forward(first.to(torch::kFloat) * 2);
  EXPECT_TRUE(same_bits(net(x), expected));
  EXPECT_TRUE(same_bits(support::replayed(net, x), expected));
}

struct Custom : nn::Module {
  explicit Custom(Tensor (*function)(Tensor)) : function(function) {}
  Tensor forward(const Tensor& x) {
    const bg::ScopeGuard guard(*this);
    return function(x);
  }
  Tensor (*function)(Tensor);
};

TEST(Precision, AFloat32BlockLosesNoWriteAndMakesItsOwnTensorsInFloat32) {
  const Tensor x = torch::randn({4, 8});
  const std::vector<Tensor (*)(Tensor)> functions{
      [](Tensor y) {
        torch::dropout(y, 0.5, /*train=*/false).mul_(2);
        y.unsafe_chunk(2)[0].zero_();
        return y + 1;
      },
      [](Tensor y) { return torch::zeros_like(y).index_add_(0, torch::arange(4), y * 3); },
      [](Tensor y) {
        return torch::zeros({4, 8}, y.options()).index_add_(0, torch::arange(4), y * 2) + 1;
      },
      [](Tensor y) {
        Tensor sum = y.new_zeros({4, 8});
        for (int i = 0; i < 300; ++i) sum += y;
        return sum;
      }};
  const torch::NoGradGuard no_grad;
  for (const auto& function : functions) {
    SCOPED_TRACE(&function - functions.data());
    const nn::Linear layer(8, 8);
    const auto net = bg::wrap(nn::Sequential(layer, std::make_shared<Custom>(function)));
    net.config().precision(torch::kBFloat16);
    net["1"].config().precision(torch::kFloat32);
    const Tensor expected = function(
        in_precision(torch::kBFloat16, [&] { return layer.ptr()->forward(x); }).to(torch::kFloat));
    EXPECT_TRUE(same_bits(net(x), expected));
    EXPECT_TRUE(same_bits(support::replayed(net, x), expected));
  }
}

TEST(Precision, ANormWith16BitStatisticsGoesOnUpdatingThem) {
  for (const char* path : {"1", "2"}) {
    nn::Sequential model(nn::Linear(8, 8), nn::BatchNorm1d(8), nn::Linear(8, 8), nn::Linear(8, 8));
    const auto eager = std::dynamic_pointer_cast<nn::SequentialImpl>(model->clone());
    model->to(torch::kBFloat16);
    eager->to(torch::kBFloat16);
    const Tensor x = (torch::randn({16, 8}) + 3).to(torch::kBFloat16);
    eager->forward(x);
    const auto net = bg::wrap(model);
    net[path].config().precision(torch::kFloat32);
    net(x);
    EXPECT_TRUE(same_bits(model->buffers(), eager->buffers())) << path;
  }
}

TEST(Precision, AnInnerNetInheritsThatOfTheBlockWhichCallsIt) {
  static const nn::Sequential model(nn::Linear(8, 8), nn::Linear(8, 8));
  const auto call = [](Tensor y) {
    const auto inner = bg::wrap(model);
    inner["0"].config().precision(torch::kFloat32);
    return inner(y);
  };
  const auto net = bg::wrap(nn::Sequential(nn::Linear(8, 8), std::make_shared<Custom>(call)));
  EXPECT_EQ(net(torch::ones({2, 8})).dtype(), torch::kFloat);
  net["1"].config().precision(torch::kBFloat16);
  EXPECT_EQ(net(torch::ones({2, 8})).dtype(), torch::kBFloat16);
}

struct Squaring : nn::Module {
  explicit Squaring(bool has_guard) : has_guard(has_guard) {}
  Tensor forward(const Tensor& x) {
    std::optional<bg::ScopeGuard> guard;
    if (has_guard) guard.emplace(*this);
    return x.mm(x);
  }
  bool has_guard;
};

/// Nothing that it does shows which of its two children it calls.
struct Choosing : nn::Module {
  explicit Choosing(bool has_guards) {
    for (const char* name : {"left", "right"})
      children.push_back(register_module(name, std::make_shared<Squaring>(has_guards)));
  }
  Tensor forward(const Tensor& x, size_t which) {
    const std::array all{children[0].get(), children[1].get()};
    return all.at(which)->forward(x);
  }
  std::vector<std::shared_ptr<Squaring>> children;
};

TEST(Precision, ABorderThatIsAGuessIsRefusedWithARemedyThatWorks) {
  const Tensor x = torch::randn({4, 4});
  const auto net = bg::wrap(std::make_shared<Choosing>(false));
  net["right"].config().precision(torch::kBFloat16);
  EXPECT_TRUE(refuses([&] { net(x, 1); },
                      {"has another precision", "precision_test.cpp:", "bg::ScopeGuard"}));
  EXPECT_TRUE(refuses([&] { net.trace(x, 1); }, {"has another precision"}));
  net["left"].config().precision(torch::kBFloat16);
  EXPECT_EQ(net(x, 1).dtype(), torch::kBFloat16);

  const auto guarded = bg::wrap(std::make_shared<Choosing>(true));
  guarded["right"].config().precision(torch::kBFloat16);
  EXPECT_EQ(guarded(x, 0).dtype(), torch::kFloat);
  EXPECT_EQ(guarded(x, 1).dtype(), torch::kBFloat16);
}

TEST(Precision, WhatCannotBeDoneIsRefused) {
  const auto net = bg::wrap(gpt());
  const Tensor x = support::tokens(1);
  EXPECT_TRUE(refuses([&] { net.config().precision(torch::kDouble); }, {"Double", "kBFloat16"}));
  EXPECT_TRUE(refuses(
      [] {
        support::wrap_lambda([](Tensor y) {
          const bg::ScopeGuard guard("part", bg::BlockConfig().precision(torch::kHalf));
          return y;
        })(torch::ones(1));
      },
      {"part sets precision"}));
  const auto traced = net.trace(x);
  net["h.2"].config().precision(torch::kBFloat16);
  EXPECT_THROW(bg::Program{traced.graph()}, bg::Error);
  net["h.2"].config().precision(torch::kInt8);
  EXPECT_TRUE(refuses([&] { net(x); }, {"h.2 computes in int8", "NoGradGuard"}));
  EXPECT_TRUE(refuses([&] { net.trace(x); }, {"h.2 computes in int8"}));
  const torch::NoGradGuard no_grad;
  EXPECT_EQ(net(x).dtype(), torch::kFloat);
}

TEST(Precision, ShowsInTheTreeTheSummaryThePicturesAndPredictedMemory) {
  const auto model = support::seeded<Gpt>(support::small_gpt());
  const auto net = bg::wrap(model);
  const Tensor x = support::tokens(64, 32);
  const int64_t in_float32 = net.trace_with(next_token_loss, x, x).summary().peak_training_bytes;
  net.config().precision(torch::kBFloat16);
  net["h.1"].config().precision(torch::kFloat32);
  EXPECT_THAT(net.to_string(), HasSubstr("(h.1:Gpt2Block:MODULE) precision=float32"));
  const auto traced = net.trace_with(next_token_loss, x, x);
  EXPECT_THAT(c10::str(traced.summary()),
              testing::AllOf(HasSubstr("Precision"), HasSubstr("bfloat16")));
  const support::Scratch scratch;
  bg::draw(traced.graph(), scratch / "model.dot");
  EXPECT_THAT((std::ostringstream() << std::ifstream(scratch / "model.dot").rdbuf()).str(),
              HasSubstr("Gpt2Block, float32"));

  const auto predicted = static_cast<double>(traced.summary().peak_training_bytes);
  EXPECT_LT(predicted, 0.8 * static_cast<double>(in_float32));
  const int64_t measured = 4 * traced.summary().parameters +
                           support::TensorMemory::get().peak_of([&] { traced(x, x).backward(); });
  EXPECT_NEAR(predicted / static_cast<double>(measured), 1, 0.1);
}

Tensor tiny_loss(nn::SequentialImpl& model, const Tensor& x, const Tensor& size) {
  return model.forward(x).to(torch::kFloat).mean() * size;
}

TEST(LossScale, KeepsSmallGradientsAndDropsAStepThatOverflows) {
  for (const bool has_stages : {false, true}) {
    torch::manual_seed(0);
    nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
    const Tensor x = torch::rand({8, 4});
    const Tensor expected =
        torch::autograd::grad({tiny_loss(*model, x, torch::tensor(1.F))}, model->parameters())[0];
    const auto net = bg::wrap(model);
    net.config().precision(torch::kFloat16);
    if (has_stages) net["1"].config().stage_id(1);
    const auto pipeline = net.pipeline(tiny_loss);
    const Tensor weight = model->parameters()[0];
    pipeline.step(x, torch::tensor(1e-7F));
    EXPECT_TRUE(torch::allclose(weight.grad() * 1e7, expected, 0.02, 1e-3));
    EXPECT_TRUE(pipeline.has_finite_gradients());

    model->zero_grad();
    EXPECT_TRUE(pipeline.step(x, torch::tensor(1e3F)).isfinite().item<bool>());
    EXPECT_FALSE(weight.grad().defined());
    EXPECT_FALSE(pipeline.has_finite_gradients());
    EXPECT_EQ(pipeline.loss_scale(), 32768);
    for (int step = 0; step < 20 && !weight.grad().defined(); ++step)
      pipeline.step(x, torch::tensor(1e3F));
    EXPECT_TRUE(torch::allclose(weight.grad() / 1e3, expected, 0.02, 1e-3));
  }
}

TEST(LossScale, DoesNotReachWhatCameBeforeTheStep) {
  nn::Sequential model(nn::Linear(4, 4));
  const std::vector leaves{torch::rand({8, 4}, torch::requires_grad()),
                           torch::rand({}, torch::requires_grad()),
                           torch::rand({}, torch::requires_grad())};
  const Tensor captured = leaves[2].exp();
  const auto loss = [&](nn::SequentialImpl& m, const Tensor& x, const Tensor& size) {
    return tiny_loss(m, x, size) * captured;
  };
  const Tensors expected = torch::autograd::grad({loss(*model, leaves[0].sin(), leaves[1])}, leaves,
                                                 {}, /*retain_graph=*/true);
  const auto net = bg::wrap(model);
  net.config().precision(torch::kFloat16);
  const auto pipeline = net.pipeline(loss);
  pipeline.step(leaves[0].sin() * 1e6, leaves[1]);
  EXPECT_FALSE(pipeline.has_finite_gradients());
  for (const Tensor& leaf : leaves) EXPECT_FALSE(leaf.grad().defined());
  pipeline.step(leaves[0].sin(), leaves[1]);
  for (size_t i = 0; i < leaves.size(); ++i)
    EXPECT_TRUE(torch::allclose(leaves[i].grad(), expected[i], 0.02, 2e-3)) << i;
}

TEST(LossScale, DoublesAfterManyGoodSteps) {
  nn::Sequential model(nn::Linear(1, 1));
  const auto net = bg::wrap(model);
  net.config().precision(torch::kFloat16);
  const auto pipeline = net.pipeline(tiny_loss);
  for (int step = 0; step < 1999; ++step) pipeline.step(torch::ones({1, 1}), torch::tensor(1e-3F));
  EXPECT_EQ(pipeline.loss_scale(), 65536);
  pipeline.step(torch::ones({1, 1}), torch::tensor(1e-3F));
  EXPECT_EQ(pipeline.loss_scale(), 131072);
}

TEST(LossScale, IsAgreedAcrossRanksAndSavedWithTheRun) {
  support::on_ranks(2, [](const support::Backend& backend) {
    for (const int replicas : {1, 2}) {
      const auto make = [&] {
        torch::manual_seed(0);
        const auto net = bg::wrap(nn::Sequential(nn::Linear(4, 4), nn::Linear(4, 4)));
        // With stages, only the first one overflows.
        net["0"].config().precision(torch::kFloat16);
        replicas == 1 ? net["1"].config().stage_id(1) : net.config().sharded(true);
        const auto pipeline = net.pipeline(tiny_loss, {.backend = backend, .replicas = replicas});
        pipeline.prepare(torch::ones({4, 4}), torch::tensor(1.F));
        return pipeline;
      };
      const auto pipeline = make();
      torch::optim::SGD optimizer(pipeline.parameters(), 0.1);
      pipeline.step(torch::ones({4, 4}),
                    torch::tensor(replicas == 1 || backend->getRank() == 0 ? 1e4F : 1e-3F));
      EXPECT_FALSE(pipeline.parameters()[0].grad().defined());
      EXPECT_EQ(pipeline.loss_scale(), 32768);
      const auto folder = support::shared_folder() / std::to_string(replicas);
      pipeline.save(folder, optimizer, {{"step", 1}});
      const auto resumed = make();
      torch::optim::SGD other(resumed.parameters(), 0.1);
      EXPECT_EQ(resumed.load(folder, other).size(), 1U);
      EXPECT_EQ(resumed.loss_scale(), 32768);
    }
  });
}

TEST(Precision, ShardedWeightsTravelInTheSmallerTypeAndChangeNoResult) {
  struct Measuring : support::TaglessBackend {
    using TaglessBackend::TaglessBackend;
    Work _allgather_base(Tensor& all, Tensor& own, const c10d::AllgatherOptions& options) override {
      bytes += static_cast<double>(all.nbytes());
      return TaglessBackend::_allgather_base(all, own, options);
    }
    double bytes = 0;
  };
  support::on_ranks(2, [](const support::Backend& gloo) {
    const auto backend = c10::make_intrusive<Measuring>(gloo);
    const auto make = [&](at::ScalarType precision, bool is_sharded) {
      torch::manual_seed(0);
      const auto net = bg::wrap(nn::Sequential(
          nn::Linear(255, 255), nn::LayerNorm(nn::LayerNormOptions({255})), nn::Linear(255, 255)));
      net.config().precision(precision).sharded(is_sharded);
      return net;
    };
    const Tensor x = torch::linspace(gloo->getRank(), 3, 510).view({2, 255});
    const auto step = [&](const auto& net, const auto& loss) {
      const auto pipeline = net.pipeline(loss, {.backend = backend, .replicas = 2});
      pipeline.prepare(x, torch::tensor(1.F));
      backend->bytes = 0;
      const Tensor value = pipeline.step(x, torch::tensor(1.F));
      return Tensors{value, pipeline.parameters()[0].grad()};
    };
    const Tensors whole = step(make(torch::kBFloat16, false), tiny_loss);
    EXPECT_TRUE(same_bits(step(make(torch::kBFloat16, true), tiny_loss),
                          {whole[0], support::rows_of(whole[1], gloo->getRank(), 2)}));
    EXPECT_LT(backend->bytes, 0.6 * 2 * 4 * 255 * 255 * 2);

    const auto penalized = [](nn::SequentialImpl& m, const Tensor& y, const Tensor& size) {
      return tiny_loss(m, y, size) + m.parameters()[0].square().sum();
    };
    const auto net = make(torch::kBFloat16, true);
    EXPECT_TRUE(refuses([&] { step(net, penalized); },
                        {"gathered in bfloat16", "precision(torch::kFloat32)"}));
    net["0.weight"].config().precision(torch::kFloat32);
    EXPECT_TRUE(
        same_bits(step(net, penalized)[0], step(make(torch::kBFloat16, false), penalized)[0]));
  });
}

}  // namespace precision_test
