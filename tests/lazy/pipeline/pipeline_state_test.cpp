// A pipeline runs forward once for each micro-batch, so state passes between them as in eager.

#include <random>

#include "support/ranks.h"
#include "support/training.h"

namespace pipeline_state_test {

using support::Backend;
using support::close;
using support::kForward;
using support::refuses;
using support::same_bits;

/// Four layers, of which the third begins a second stage, and a head.
struct Stack : nn::Module {
  Stack() {
    for (int i = 0; i < 4; ++i) layers->push_back(nn::Linear(3, 3));
    register_module("layers", layers);
    register_module("head", head);
  }
  Tensor layer(int i, const Tensor& x) { return layers[i]->as<nn::Linear>()->forward(x).tanh(); }
  Tensor lower(const Tensor& x) { return layer(1, layer(0, x)); }
  Tensor upper(const Tensor& x) { return layer(3, layer(2, x)); }
  Tensor loss(const Tensor& x) { return head(x).square().mean(); }

  nn::ModuleList layers;
  nn::Linear head{3, 1};
};

struct LayerDrop : Stack {
  Tensor forward(Tensor x) {
    for (int i = 0; i < 4; ++i) {
      if (engine() % 2 == 0) x = x + layer(i, x);
    }
    return loss(x);
  }
  std::mt19937 engine{3};
};

struct TorchLayerDrop : Stack {
  Tensor forward(Tensor x) {
    for (int i = 0; i < 4; ++i) {
      const Tensor draw = i % 2 == 0 ? torch::rand({1}) : torch::empty({}).uniform_();
      if (draw.item<float>() < 0.5) x = x + layer(i, x);
    }
    return loss(x);
  }
};

struct Counting : Stack {
  Tensor forward(const Tensor& x) {
    position.accessor<float, 1>()[0] += 1;
    ticks = ticks + 1;
    return loss(upper(lower(x / ++calls) + position) / ticks.item<float>());
  }
  int calls = 0;
  Tensor position = torch::zeros(1), ticks = torch::zeros({});
};

/// Both stages read each table: one made from shapes, and one from the first samples.
struct Tables : Stack {
  Tensor forward(const Tensor& x) {
    if (!masks.contains(3)) masks[3] = torch::arange(3).cos();
    const Tensor h = lower(x * masks[3]);
    if (!centre) centre = std::make_unique<Tensor>(h.detach().mean(0));
    return loss(upper(h - *centre) * masks[3] + *centre);
  }
  std::map<int, Tensor> masks;
  std::unique_ptr<Tensor> centre;
};

struct Initialising : Stack {
  Tensor forward(const Tensor& x) {
    if (!std::exchange(ready, true)) {
      head->weight.data().mul_(5);
      table.set_data(torch::arange(3.0) + 1);
    }
    return loss(upper(lower(x * table / table.size(0))));
  }
  bool ready = false;
  Tensor table = register_buffer("table", torch::ones(1));
};

struct Remembering : Stack {
  Tensor forward(const Tensor& x) {
    const Tensor h = upper(lower(x));
    const Tensor mean = h.detach().mean(0);
    past.push_back(mean);
    if (!sum.defined()) sum = mean * 0;
    return loss(h * sum.add_(mean) + torch::stack(past).mean(0));
  }
  std::vector<Tensor> past;
  Tensor sum;
};

/// The losses of three steps, each followed by the gradients of what the optimizer has.
template <class Model>
void expect_eager_accumulation(const Backend& backend) {
  SCOPED_TRACE(c10::demangle_type<Model>());
  const auto eager = support::seeded<Model>();
  const auto model = support::seeded<Model>();
  const Tensor x = torch::randn({12, 3});
  const auto net = bg::wrap(model);
  net["layers.2"].config().stage_id(1).activation_checkpointing(true);
  const auto pipeline = net.pipeline(kForward, {.micro_batches = 4, .backend = backend});
  for (int step = 0; step < 3; ++step) {
    eager->zero_grad();
    model->zero_grad();
    torch::manual_seed(step);
    const Tensor expected =
        support::accumulate(4, [&](const Tensor& t) { return eager->forward(t); }, x);
    const Tensor generator = support::generator_state();
    torch::manual_seed(step);
    EXPECT_TRUE(close({pipeline.step(x)}, {expected})) << "step " << step;
    EXPECT_TRUE(same_bits(support::generator_state(), generator));
    for (const auto& item : model->named_parameters()) {
      const bool first_stage = item.key() < "layers.2" && item.key() > "layers";
      const bool local = !backend || backend->getRank() == (first_stage ? 0 : 1);
      EXPECT_TRUE(close({item.value().grad()},
                        {local ? eager->named_parameters()[item.key()].grad() : Tensor()}))
          << item.key() << " at step " << step;
    }
  }
}

void expect_all(const Backend& backend) {
  expect_eager_accumulation<LayerDrop>(backend);
  expect_eager_accumulation<TorchLayerDrop>(backend);
  expect_eager_accumulation<Counting>(backend);
  expect_eager_accumulation<Tables>(backend);
  expect_eager_accumulation<Initialising>(backend);
  expect_eager_accumulation<Remembering>(backend);
}

TEST(PipelineState, EqualsEagerAccumulationOnThreads) { expect_all(nullptr); }

TEST(PipelineState, EqualsEagerAccumulationOnRanks) { support::on_ranks(2, expect_all); }

TEST(PipelineState, RanksThatTakeDifferentPathsFindOut) {
  support::on_ranks(2, [](const Backend& backend) {
    const auto model = support::seeded<LayerDrop>();
    model->engine.seed(backend->getRank());
    const auto net = bg::wrap(model);
    net["layers.2"].config().stage_id(1);
    const auto pipeline = net.pipeline(kForward, {.backend = backend});
    EXPECT_TRUE(refuses([&] { pipeline.step(torch::ones({8, 3})); }, {"different paths", "seeds"}));
    model->engine.seed(5);
    EXPECT_NO_THROW(pipeline.step(torch::ones({8, 3})));
  });
}

TEST(PipelineState, ForwardRunsOnceForEachMicroBatchAndPrepareCountsAsNone) {
  const auto model = std::make_shared<Counting>();
  const auto net = bg::wrap(model);
  const auto features = [](Counting& m, const Tensor& x) { return m.upper(x / ++m.calls); };
  const auto pipeline = net.pipeline(features, {.micro_batches = 4});
  pipeline.prepare(bg::lazy_tensor({8, 3}));
  EXPECT_EQ(model->calls, 0);
  // Micro-batches of three samples look like the three features, and need the whole batch traced.
  for (const int64_t size : {2, 3}) {
    const Tensor x = torch::randn({4 * size, 3});
    model->calls = 0;
    const Tensor divisors = torch::arange(1, 5).repeat_interleave(size).unsqueeze(1);
    EXPECT_TRUE(close({pipeline.forward(x)}, {model->upper(x / divisors)}));
    EXPECT_EQ(model->calls, 4);
  }
}

TEST(PipelineState, AFailedStepLeavesTheModelUsable) {
  const auto check = [](const auto& model, const auto& eager) {
    const auto net = bg::wrap(model);
    net["layers.2"].config().stage_id(7);
    const Tensor x = torch::randn({8, 3});
    EXPECT_TRUE(refuses([&] { net.pipeline(kForward).step(x); }, {"no op is in stage 1"}));
    for (const Tensor& part : x.chunk(4)) eager->forward(part);
    EXPECT_TRUE(close({model->forward(x)}, {eager->forward(x)}));
  };
  check(support::seeded<Initialising>(), support::seeded<Initialising>());
  check(support::seeded<Tables>(), support::seeded<Tables>());
}

TEST(PipelineState, StateCannotFlowToAnEarlierStage) {
  const auto net = bg::wrap(std::make_shared<Remembering>());
  net["layers.2"].config().stage_id(1);
  const auto feeding_back = [](Remembering& m, const Tensor& x) {
    const Tensor h = m.upper(m.lower(m.sum.defined() ? x + m.sum : x));
    m.sum = h.detach().mean(0);
    return m.loss(h);
  };
  EXPECT_TRUE(refuses([&] { net.pipeline(feeding_back).step(torch::ones({4, 3})); },
                      {"pipeline_state_test.cpp:", "in stage 0 reads", "in stage 1", "one stage"}));
}

}  // namespace pipeline_state_test
