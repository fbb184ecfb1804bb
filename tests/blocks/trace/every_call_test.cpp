// Every call of a trace runs forward, and what is frozen first confirms its graph.

#include "models/moe.h"
#include "support/checks.h"

namespace every_call_test {

using support::edited;
using support::frozen;
using support::refuses;
using support::same_bits;

double global_shift = 0;

struct Configured : nn::Module {
  Tensor forward(const Tensor& x) {
    const double named = activation == "relu" ? 1 : 2;
    return drop(fc(x) * *scale * named * temperature * mask) * *gain.data_ptr<float>() +
           shifts.back() + global_shift;
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  nn::Dropout drop = register_module("drop", nn::Dropout(1.0));
  std::unique_ptr<double> scale = std::make_unique<double>(1);
  std::deque<double> shifts{0};
  std::string activation = "relu";
  double temperature = 1;
  Tensor mask = torch::ones(2);
  Tensor gain = register_buffer("gain", torch::ones(1));
};

TEST(EveryCall, FollowsAnyChangeWhichWhatIsFrozenLaterRefuses) {
  const Tensor x = torch::ones(2);
  const std::vector<std::function<void(Configured&)>> changes{[](Configured& m) { *m.scale = 2; },
                                                              [](Configured& /*m*/) { global_shift = 1; },
                                                              [](Configured& m) { m.shifts.back() = 1; },
                                                              [](Configured& m) { m.activation = "gelu"; },
                                                              [](Configured& m) { m.temperature = 2; },
                                                              [](Configured& m) { m.mask = torch::zeros(2); },
                                                              [](Configured& m) { m.gain.data().fill_(3); },
                                                              [](Configured& m) { m.train(); }};
  for (size_t i = 0; i < changes.size(); ++i) {
    SCOPED_TRACE(i);
    global_shift = 0;
    const auto model = std::make_shared<Configured>();
    model->eval();
    const Tensor kept = model->mask;
    const auto net = bg::wrap(model);
    const auto traced = net.trace(x);
    const auto tapped = traced.with_outputs({"fc"});
    const Tensor before = model->forward(x);
    EXPECT_TRUE(
        same_bits({traced(x), tapped(x).first, frozen(traced)(x)}, {before, before, before}));
    changes[i](*model);
    const Tensor after = model->forward(x);
    ASSERT_FALSE(same_bits(after, before));
    EXPECT_TRUE(
        same_bits({traced(x), tapped(x).first, frozen(net.trace(x))(x)}, {after, after, after}));
    const std::vector<std::string> stale{"no longer gives the traced graph",
                                         "(every_call_test.cpp:", "trace again"};
    EXPECT_TRUE(refuses([&] { frozen(traced); }, stale));
    EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(traced); }, stale));
  }
}

TEST(EveryCall, RunsForwardOnceAndEditsEachGraphOnce) {
  int forwards = 0;
  int edits = 0;
  bool flipped = false;
  const auto net = support::wrap_lambda(
      [&](const Tensor& x) { return ++forwards, flipped ? x.cos() : x.sin(); });
  const Tensor x = torch::randn(3);
  const auto traced = net.trace(bg::lazy_tensor({3}));
  const auto negated = traced.transform([&](bg::GraphEditor& editor) {
    ++edits;
    const bg::Node node = editor.nodes().at(0);
    const auto other =
        editor.add(node, {editor.value(node.inputs()[0])}, [&](const std::vector<Tensor>& in) {
          return std::vector{node.op_name() == "aten::sin" ? -in[0].sin() : -in[0].cos()};
        });
    editor.replace(editor.value(node.outputs()[0]), other[0]);
  });
  for (int call = 0; call < 6; ++call) {
    flipped = call % 2 == 1;
    EXPECT_TRUE(same_bits(negated(x), -traced(x)));
  }
  EXPECT_EQ(forwards, 1 + 2 * 6);
  EXPECT_EQ(edits, 2);
}

TEST(EveryCall, TapsAMixtureOfExpertsOnAnyBatchAndInEitherMode) {
  const auto model = support::seeded<models::MoeImpl>(models::MoeConfig{.layers = 2});
  const auto tapped = bg::wrap(model).trace(torch::randn({20, 16})).with_outputs({"layers.0"});
  for (const bool training : {true, false, true}) {
    model->train(training);
    const Tensor x = torch::randn({20, 16});
    torch::manual_seed(3);
    const auto [result, inner] = tapped(x);
    torch::manual_seed(3);
    EXPECT_TRUE(same_bits(result, model->forward(x)));
    EXPECT_EQ(inner.at(0).size(0), 20);
  }
}

struct Stepping : nn::Module {
  Tensor forward(const Tensor& x) { return (last = fc(x)) * total.add_(1) * ++step; }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor total = register_buffer("total", torch::zeros(1)), last;
  int step = 0;
};

TEST(EveryCall, AnEditThatThrowsLeavesTheModelAsAfterOneCall) {
  const auto model = support::seeded<Stepping>();
  const auto eager = support::seeded<Stepping>();
  const Tensor x = torch::ones(2);
  int edits = 0;
  const auto failing = bg::wrap(model).trace(x).transform([&](bg::GraphEditor& /*editor*/) {
    if (++edits == 2) throw std::runtime_error("mine");
  });
  EXPECT_TRUE(same_bits(failing(x), eager->forward(x)));
  EXPECT_THROW(failing(x), std::runtime_error);
  eager->forward(x);
  EXPECT_TRUE(same_bits({model->last, model->total}, {eager->last, eager->total}));
  EXPECT_TRUE(same_bits(failing(x), eager->forward(x)));
}

TEST(EveryCall, AnEditMayCallTheNetButNotFreezeItsTraceInsideACall) {
  const auto net = bg::wrap(nn::Sequential(nn::Linear(2, 2)));
  const Tensor x = torch::ones(2);
  const auto traced = net.trace(x);
  const auto calling = traced.transform([&](bg::GraphEditor& /*editor*/) { net(x); });
  const auto freezing = traced.transform([&](bg::GraphEditor& /*editor*/) { frozen(traced); });
  const torch::NoGradGuard other_graph;
  EXPECT_TRUE(same_bits(calling(x), net(x)));
  EXPECT_TRUE(refuses([&] { freezing(x); }, {"Program", "inside a call of the same model"}));
}

struct Remembering : nn::Module {
  Tensor leaky(const Tensor& x) { return (state = state * 0.9 + fc(x)).tanh(); }
  Tensor growing(const Tensor& ids) {
    keys = torch::cat({keys, fc(embedding(ids))});
    return keys * ++position;
  }
  Tensor looking(const Tensor& x) {
    (state = fc(x)).retain_grad();
    return state.tanh();
  }
  Tensor seeding(const Tensor& x) {
    if (!is_training()) torch::manual_seed(5);
    return fc(x) + torch::rand(2);
  }
  Tensor logging(const Tensor& x) {
    if (is_training()) {
      sizes.push_back(x.numel());
      average.add_(x);
    }
    return fc(x);
  }
  Tensor counting(const Tensor& x) {
    if (is_training()) average.add_(position++ * 0 + 1);
    return fc(x);
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  nn::Embedding embedding = register_module("embedding", nn::Embedding(4, 2));
  Tensor state = torch::zeros(2), keys = torch::zeros({0, 2});
  Tensor average = register_buffer("average", torch::zeros(2));
  std::vector<int64_t> sizes;
  int position = 0;
};

TEST(EveryCall, AMemberCarriesItsHistoryFromOneTappedCallToTheNext) {
  const auto model = support::seeded<Remembering>();
  const auto eager = support::seeded<Remembering>();
  const Tensor x = torch::ones(2);
  const auto tapped = bg::wrap(model).trace_with(&Remembering::leaky, x).with_outputs({"fc"});
  (tapped(x).first + tapped(x).first + tapped(x).first).sum().backward();
  (eager->leaky(x) + eager->leaky(x) + eager->leaky(x)).sum().backward();
  EXPECT_TRUE(model->fc->weight.grad().allclose(eager->fc->weight.grad()));
}

TEST(EveryCall, AStoredActivationGetsItsGradient) {
  const auto model = std::make_shared<Remembering>();
  const Tensor x = torch::ones(2);
  const Tensor y = edited(bg::wrap(model).trace_with(&Remembering::looking, x))(x);
  const Tensor asked = torch::autograd::grad({y.sum()}, {model->state}, {}, true)[0];
  EXPECT_TRUE(asked.allclose(1 - y * y));
  model->state.mutable_grad().reset();
  y.sum().backward();
  EXPECT_TRUE(same_bits(model->state.grad(), asked));
}

TEST(EveryCall, AnOpThatFailsLeavesAGrowingCacheAsItWas) {
  const auto model = support::seeded<Remembering>();
  const auto eager = support::seeded<Remembering>();
  const Tensor ids = torch::ones(1, torch::kLong);
  const auto call = edited(bg::wrap(model).trace_with(&Remembering::growing, ids));
  EXPECT_TRUE(same_bits(call(ids), eager->growing(ids)));
  EXPECT_TRUE(refuses([&] { call(ids * 9); }, {"embedding", "out of range"}));
  EXPECT_TRUE(same_bits(call(ids), eager->growing(ids)));
}

TEST(EveryCall, WhatNoGraphCanRepeatIsRefusedWhenALaterCallDoesIt) {
  const auto model = std::make_shared<Remembering>();
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(model).trace_with(&Remembering::seeding, x);
  const auto call = edited(traced);
  model->eval();
  EXPECT_TRUE(refuses([&] { call(x); }, {"manual_seed"}));
  EXPECT_TRUE(refuses([&] { frozen(traced); }, {"manual_seed"}));
}

TEST(EveryCall, AnEditOfAValueThatForwardReadsIsRefusedForThatReason) {
  const auto logs = [](nn::TanhImpl& m, const Tensor& x) {
    return m.forward(x).max().item<float>() + x;
  };
  const auto traced = bg::wrap(nn::Tanh()).trace_with(logs, torch::ones(2));
  const auto bypassed = traced.transform([](bg::GraphEditor& editor) {
    const bg::Node tanh = editor.nodes().at(0);
    editor.replace(editor.value(tanh.outputs()[0]), editor.value(tanh.inputs()[0]));
  });
  EXPECT_TRUE(refuses([&] { bypassed(torch::ones(2)); },
                      {"an edit changes a value", "every_call_test.cpp:"}));
}

TEST(Freezing, ARefusalOrAVerificationLeavesTheBuffersWhole) {
  const auto model = std::make_shared<Remembering>();
  const Tensor x = torch::ones(2);
  model->eval();
  const auto logging = bg::wrap(model).trace_with(&Remembering::logging, x);
  const auto counting = bg::wrap(model).trace_with(&Remembering::counting, x);
  model->train();
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(logging); }, {"trace again"}));
  EXPECT_TRUE(same_bits(model->average, torch::zeros(2)));
  counting.verify(x);
  EXPECT_EQ(model->average[0].item<float>(), model->position);
}

struct Holding : nn::Module {
  Tensor listed(const Tensor& x) { return x + caches[0]; }
  Tensor collecting(const Tensor& x) { return (outputs = {x.tanh()})[0] + 1; }
  std::pair<Tensor, double> scaled(const Tensor& x) { return {x + 1, scale}; }
  std::vector<Tensor> caches{register_buffer("cache", torch::ones(2))}, outputs;
  double scale = 1;
};

TEST(Freezing, SeesVectorsOfTensorsAndResultsThatAreNoTensors) {
  const auto model = std::make_shared<Holding>();
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones(2);
  const auto fast = bg::optimize_for_inference(net.trace_with(&Holding::listed, x));
  EXPECT_TRUE(same_bits(fast(x), x * 2));
  model->caches[0] = torch::zeros(2);
  EXPECT_TRUE(refuses([&] { fast(x); }, {"member of Holding", "another tensor"}));
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(net.trace_with(&Holding::collecting, x)); },
                      {"member of Holding"}));
  const auto scaled = net.trace_with(&Holding::scaled, x);
  model->scale = 2;
  EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(scaled); }, {"output", "trace again"}));
}

struct Counting : nn::Module {
  Tensor hidden(const Tensor& x) { return fc(x) * ++*behind; }
  Tensor plain(const Tensor& x) { return ++step > 100 ? x : fc(x); }
  Tensor carried(const Tensor& x) { return total = total + fc(x); }
  Tensor first(const Tensor& x) { return std::exchange(is_new, false) ? x * 2 : fc(x); }
  Tensor delayed(const Tensor& x) { return std::exchange(total, fc(x).detach()); }
  Tensor alternating(const Tensor& x) { return ++*behind % 2 == 0 ? x * 2 : fc(x); }
  Tensor stored(const Tensor& x) { return (last = fc(x)).tanh(); }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  std::unique_ptr<int> behind = std::make_unique<int>();
  Tensor total = register_buffer("total", torch::zeros(2)), last;
  int step = 0;
  bool is_new = true;
};

TEST(Freezing, RefusesAForwardWhoseCallsDiffer) {
  const Tensor x = torch::ones(2);
  for (const auto& [method, cause] :
       std::vector<std::pair<Tensor (Counting::*)(const Tensor&), std::string>>{
           {&Counting::hidden, "aten::mul in Counting (every_call_test.cpp:"},
           {&Counting::plain, "changes a member of Counting"},
           {&Counting::carried, "reads a member that forward replaces"},
           {&Counting::delayed, "returns the earlier tensor"},
           {&Counting::first, "its next call differs from aten::mul in Counting"}}) {
    const auto model = std::make_shared<Counting>();
    const auto traced = bg::wrap(model).trace_with(method, x);
    EXPECT_TRUE(refuses([&] { frozen(traced); }, {"Program", cause, "or the net"}));
    EXPECT_TRUE(refuses([&] { frozen(edited(traced)); }, {cause}));
    EXPECT_TRUE(refuses([&] { bg::optimize_for_inference(traced); }, {cause, "optimize the net"}));
    EXPECT_TRUE(model->step == 0 && model->is_new);
    EXPECT_TRUE(same_bits(model->total, torch::zeros(2)));
  }
}

TEST(Freezing, ComparesTwoNewCalls) {
  const Tensor x = torch::ones(2);
  const auto traced = bg::wrap(std::make_shared<Counting>()).trace_with(&Counting::alternating, x);
  traced(x);
  EXPECT_TRUE(refuses([&] { frozen(traced); }, {"its next call differs"}));
}

TEST(Freezing, TakesASpecialFirstCallOnceItIsMadeAndReturnsAStoredActivation) {
  const Tensor x = torch::ones(2);
  const auto model = std::make_shared<Counting>();
  const auto net = bg::wrap(model);
  model->first(x);
  EXPECT_TRUE(same_bits(frozen(net.trace_with(&Counting::first, x))(x), model->first(x)));
  const bg::Program program(net.trace_with(&Counting::stored, x).graph());
  EXPECT_TRUE(same_bits(program({x}), {model->fc(x).tanh(), model->fc(x)}));
  EXPECT_FALSE(model->last.defined());
}

TEST(Freezing, AGraphIsConfirmedAfterItsTraceIsGoneAndKeepsNoModelAlive) {
  const Tensor x = torch::ones(2);
  auto model = std::make_shared<Counting>();
  const bg::Graph part =
      bg::extract(bg::wrap(model).trace_with(&Counting::hidden, x).graph(), "fc");
  EXPECT_TRUE(refuses([&] { bg::Program{part}; }, {"counter behind a pointer"}));
  const bg::Graph captured =
      bg::wrap(model)
          .trace_with([&](Counting& m, const Tensor& y) { return m.fc(y) * x; }, x)
          .graph();
  EXPECT_TRUE(refuses([&] { bg::Program{captured}; }, {"captures variables", "Keep the trace"}));
  const std::weak_ptr<Counting> watched = std::exchange(model, nullptr);
  EXPECT_TRUE(watched.expired());
}

TEST(Freezing, ImportedNodesAreConfirmedToo) {
  const Tensor x = torch::ones(2);
  const auto model = std::make_shared<Counting>();
  const bg::Graph theirs = bg::wrap(model).trace_with(&Counting::hidden, x).graph();
  bg::GraphEditor editor(bg::wrap(nn::Tanh()).trace(x).graph());
  const bg::Node node = editor.nodes().at(0);
  editor.add_output(
      editor.import(node, theirs, {theirs.value(theirs.outputs()[0])},
                    {{theirs.value(theirs.inputs()[0]), editor.value(node.inputs()[0])}})[0]);
  EXPECT_TRUE(refuses([&] { bg::Program(editor.finish().graph); }, {"counter behind a pointer"}));
}

}  // namespace every_call_test
