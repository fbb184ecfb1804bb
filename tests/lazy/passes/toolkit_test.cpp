#include "support/training.h"

namespace toolkit_test {

using support::refuses;
using support::same_bits;
using testing::ElementsAre;
using Tensors = std::vector<Tensor>;
using Names = std::vector<std::string>;

/// exp -> sin -> add, cos beside them, and a tanh that reads the sum.
struct Diamond {
  static Tensor compute(const Tensor& x) {
    const Tensor a = x.exp();
    const Tensor b = a.sin();
    const Tensor c = a.cos();
    return (b + c).tanh();
  }
  bg::Traced<Tensor> traced = support::wrap_lambda(compute).trace(torch::ones({2, 3}));
  bg::Graph graph = traced.graph();

  bg::Node node(const std::string& op) const { return bg::nodes_of(graph, "aten::" + op).at(0); }
  bg::Value value(const std::string& op) const { return graph.value(node(op).outputs()[0]); }
};

Names names(const bg::Graph& graph, const std::vector<bg::NodeId>& nodes) {
  Names ops;
  for (const bg::NodeId id : nodes) ops.push_back(graph.node(id).op_name().substr(6));
  return ops;
}

Names names(const std::vector<bg::Node>& nodes) {
  Names ops;
  for (const bg::Node& node : nodes) ops.push_back(node.op_name().substr(6));
  return ops;
}

TEST(Toposort, BetweenAnyInputsAndOutputs) {
  const Diamond d;
  const auto sort = [&](const Names& from, const Names& to,
                        const std::vector<bg::Ordering>& extra = {}) {
    std::vector<bg::ValueId> inputs, outputs;
    for (const std::string& op : from) inputs.push_back(d.value(op).id());
    for (const std::string& op : to) outputs.push_back(d.value(op).id());
    return names(d.graph, bg::toposort(d.graph, inputs, outputs, extra));
  };
  EXPECT_THAT(sort({}, {"add"}), ElementsAre("exp", "sin", "cos", "add"));
  EXPECT_THAT(sort({"exp"}, {"cos", "sin"}), ElementsAre("sin", "cos"));
  EXPECT_THAT(sort({"add"}, {"tanh", "exp"}), ElementsAre("exp", "tanh"));
  EXPECT_THAT(sort({"sin"}, {"sin"}), ElementsAre());
  EXPECT_THAT(sort({}, {"add"}, {{d.node("cos").id(), d.node("sin").id()}}),
              ElementsAre("exp", "cos", "sin", "add"));
  EXPECT_TRUE(
      refuses([&] { sort({}, {"add"}, {{d.node("add").id(), d.node("sin").id()}}); },
              {"cycle", "aten::sin in Lambda (toolkit_test.cpp:", "which needs aten::add"}));
  EXPECT_TRUE(refuses([&] { bg::toposort(d.graph, {}, {bg::ValueId{99}}); }, {"id 99"}));
}

TEST(Toposort, OverAnyDependenciesAtAnyDepth) {
  const auto halves = [](int n) { return n == 0 ? std::vector<int>() : std::vector{n / 2, n - 1}; };
  EXPECT_THAT(bg::toposort(std::vector{3, 5}, halves), ElementsAre(0, 1, 2, 3, 4, 5));
  const auto before = [](int n) { return n == 0 ? std::vector<int>() : std::vector{n - 1}; };
  EXPECT_EQ(bg::toposort(std::vector{200'000}, before).size(), 200'001);
  EXPECT_TRUE(
      refuses([] { bg::toposort(std::vector{7}, [](int n) { return std::vector{n % 3 + 1}; }); },
              {"cycle: 2, which needs 3, which needs 1, which needs 2."}));
}

TEST(Queries, DependenceFollowsWritesThroughViews) {
  const bg::Graph graph = support::wrap_lambda([](const Tensor& x) {
                            const Tensor a = x.exp();
                            const Tensor early = a.sum();
                            a[0].mul_(x.cos()[0]);
                            return a.sin() + early;
                          })
                              .trace(torch::ones(2))
                              .graph();
  const auto node = [&](const char* op) { return bg::nodes_of(graph, op).at(0); };
  const auto value = [&](const char* op) { return graph.value(node(op).outputs()[0]); };
  EXPECT_TRUE(bg::depends_on(graph, node("aten::sin"), node("aten::cos")));
  EXPECT_FALSE(bg::depends_on(graph, node("aten::sum"), node("aten::cos")));
  EXPECT_FALSE(bg::depends_on(graph, node("aten::exp"), node("aten::sin")));
  EXPECT_TRUE(bg::depends_on(graph, value("aten::sin"), value("aten::cos")));
  EXPECT_FALSE(bg::depends_on(graph, value("aten::sin"), value("aten::sum")));
  EXPECT_THAT(names(graph.readers(value("aten::exp"))), ElementsAre("sum", "select", "sin"));
  EXPECT_TRUE(refuses([&] { bg::depends_on(graph, node("aten::sin"), Diamond().node("sin")); },
                      {"another graph"}));
}

struct Stateful : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& unused) {
    unused.exp();
    return fc(fc(x * steps.add_(1))) * scale;
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor steps = register_buffer("steps", torch::zeros({}));
  Tensor scale = torch::ones(2);
};

TEST(Queries, NeedsSelectionsAndCounts) {
  const auto net = bg::wrap(std::make_shared<Stateful>());
  const bg::Graph graph = net.trace(torch::ones({1, 2}), torch::ones(1)).graph();
  const bg::Needs needs = bg::needs_of(graph, {graph.outputs()[0]});
  const auto named = [&](const std::vector<bg::ValueId>& ids) {
    Names found;
    for (const bg::ValueId id : ids) found.push_back(graph.value(id).name());
    return found;
  };
  EXPECT_THAT(named(needs.inputs), ElementsAre("argument 0"));
  EXPECT_THAT(named(needs.parameters), ElementsAre("fc.weight", "fc.bias"));
  EXPECT_THAT(named(needs.buffers), ElementsAre("steps"));
  EXPECT_EQ(needs.constants.size(), 1);
  EXPECT_THAT(names(graph, needs.updates), ElementsAre("add_"));
  EXPECT_THAT(names(bg::nodes_in(graph, "fc")), ElementsAre("t", "addmm", "t", "addmm"));
  EXPECT_EQ(bg::nodes_in(graph, "").size(), graph.nodes().size());
  EXPECT_EQ(bg::values_of(graph, bg::Role::kParameter).size(), 2);
  EXPECT_EQ(bg::count_by_op(graph).at("aten::addmm"), 2);
  EXPECT_EQ(bg::count_by_block(graph).at("fc"), 4);
  EXPECT_EQ(bg::extract(graph, "fc", 1).nodes().size(), 2);
  EXPECT_TRUE(refuses([&] { bg::extract(graph, "fc", 2); }, {"call 2", "fc"}));
}

TEST(Toolkit, AnExtractedBlockRunsOnTheLiveParameters) {
  const auto model = support::seeded<models::Gpt2Impl>(support::small_gpt());
  const auto net = bg::wrap(model);
  const bg::Graph graph = net.trace(support::tokens(2)).graph();
  const bg::Program layer(bg::extract(graph, "h.1"));
  auto* eager = model->h[1]->as<models::Gpt2Block>();
  eager->ln_1->weight.data().mul_(3);
  const Tensor x = torch::randn({8, 2, 32}).transpose(0, 1);
  const Tensor y = layer({x}).at(0);
  EXPECT_TRUE(same_bits(y, eager->forward(x.contiguous())));
  y.sum().backward();
  EXPECT_TRUE(eager->ln_1->weight.grad().defined());
  EXPECT_TRUE(refuses([&] { layer({x[0]}); }, {"argument 0 is float32[8, 32]"}));

  net["h"].config().activation_checkpointing(true);
  const auto regions = bg::checkpoint_graphs(graph);
  ASSERT_EQ(regions.size(), 4);
  EXPECT_EQ(regions[1].first, "h.1");
  EXPECT_TRUE(same_bits(bg::Program(regions[1].second)({x})[0], y));
}

struct Reversal : torch::autograd::Function<Reversal> {
  static Tensor forward(torch::autograd::AutogradContext*, const Tensor& x) { return x.clone(); }
  static Tensors backward(torch::autograd::AutogradContext*, const Tensors& g) { return {-g[0]}; }
};

TEST(Toolkit, WalkEntersSubgraphsOnRequest) {
  const auto net = support::wrap_lambda([](const Tensor& x) { return Reversal::apply(x).exp(); });
  const bg::Graph graph = net.trace(torch::ones(2, torch::requires_grad())).graph();
  for (const bool inside : {false, true}) {
    Names ops;
    bg::walk(
        graph, [&](const bg::Graph&, const bg::Node& node) { ops.push_back(node.op_name()); },
        inside);
    Names expected{"aten::clone", "toolkit_test::Reversal", "aten::exp"};
    if (inside) expected.insert(expected.begin() + 2, "aten::neg");
    EXPECT_EQ(ops, expected);
  }
}

TEST(Toolkit, TapsGiveInnerValuesAsTheyWereMade) {
  nn::Sequential model(nn::Linear(3, 3), nn::ReLU(nn::ReLUOptions(true)), nn::Linear(3, 2));
  const Tensor x = torch::randn({4, 3});
  const auto traced = bg::wrap(model).trace(x);
  const auto tapped = traced.with_outputs({"0", bg::outputs_of(traced.graph(), "1")[0]});
  const Tensor before_relu = model[0]->as<nn::Linear>()->forward(x);
  for (const bool grad : {true, false}) {
    const at::AutoGradMode mode(grad);
    const auto [result, inner] = tapped(x);
    EXPECT_TRUE(same_bits({result, inner.at(0), inner.at(1)},
                          {model->forward(x), before_relu, before_relu.relu()}));
    EXPECT_EQ(inner[0].requires_grad(), grad);
  }
  EXPECT_TRUE(refuses([&] { traced.with_outputs({"3"}); }, {"3"}));
  EXPECT_TRUE(refuses([&] { traced.with_outputs({Diamond().value("sin")}); }, {"another graph"}));
}

TEST(Toolkit, ATapBeforeAnInPlaceOpGetsItsGradient) {
  const nn::Conv2d conv(2, 3, 1);
  const nn::Linear head(4, 1);
  const auto net = bg::wrap(nn::Sequential(conv, nn::ReLU(nn::ReLUOptions(true)), head));
  const Tensor x = torch::randn({1, 2, 4, 4});
  const Tensor features = conv.ptr()->forward(x);
  const auto expected =
      torch::autograd::grad({head.ptr()->forward(features.relu()).sum()}, {features, conv->weight});
  const auto traced = net.trace(x);
  for (const bool checkpointed : {false, true}) {
    net.config().activation_checkpointing(checkpointed);
    for (const bg::Tap& tap : {bg::Tap("0"), bg::Tap(bg::outputs_of(traced.graph(), "0")[0])}) {
      conv.ptr()->zero_grad();
      const auto [result, inner] = traced.with_outputs({tap})(x);
      inner.at(0).retain_grad();
      result.sum().backward();
      EXPECT_TRUE(same_bits({inner[0], inner[0].grad(), conv->weight.grad()},
                            {features, expected[0], expected[1]}));
    }
  }
}

TEST(Toolkit, ATappedBlockGivesItsResultAsThatLeavesIt) {
  const auto fill = [](const Tensor& x) {
    Tensor rows = torch::zeros({2, 3});
    for (int row = 0; row < 2; ++row) rows[row].copy_(x * row + 1);
    return rows;
  };
  const Tensor x = torch::randn(3).requires_grad_();
  for (const bool in_place : {false, true}) {
    nn::Sequential model(nn::Functional(fill), nn::Functional([in_place](const Tensor& rows) {
                           const torch::NoGradGuard no_grad;
                           return in_place ? rows.neg_() : rows.neg();
                         }));
    const auto [result, inner] = bg::wrap(model).trace(x).with_outputs({"0"})(x);
    EXPECT_TRUE(same_bits({result, inner.at(0)}, {-fill(x), fill(x)}));
    EXPECT_TRUE(same_bits(torch::autograd::grad({inner[0].sum()}, {x}), {torch::ones(3)}));
  }
}

struct Interleaved : nn::Module {
  Tensor forward(Tensor x) {
    for (const auto& layer : *layers) {
      x = layer->as<nn::Linear>()->forward(x);
      x = x.relu();
    }
    return x;
  }
  nn::ModuleList layers =
      register_module("layers", nn::ModuleList(nn::Linear(2, 2), nn::Linear(2, 2)));
};

TEST(Toolkit, AListIsCalledOnceWhateverRunsBetweenItsItems) {
  const auto traced = bg::wrap(std::make_shared<Interleaved>()).trace(torch::ones({1, 2}));
  EXPECT_EQ(traced.summary().rows.at(1).calls, 1);
  EXPECT_EQ(bg::nodes_of(bg::extract(traced.graph(), "layers"), "aten::addmm").size(), 2);
}

TEST(Toolkit, CloneMapsOldToNewAndReplaces) {
  const Diamond d;
  const Tensor x = torch::randn({2, 3});
  const bg::Clone same = bg::clone(d.graph);
  EXPECT_EQ(c10::str(same.graph), c10::str(d.graph));
  EXPECT_EQ(same.nodes.size(), 5);

  const bg::Clone changed = bg::clone(
      d.graph, {{d.value("cos"), d.value("sin")}, {d.graph.value(d.graph.inputs()[0]), x}});
  EXPECT_FALSE(changed.nodes.contains(d.node("cos").id()));
  EXPECT_EQ(changed.values.at(d.value("cos").id()), changed.values.at(d.value("sin").id()));
  EXPECT_EQ(changed.graph.node(changed.nodes.at(d.node("tanh").id())).op_name(), "aten::tanh");
  EXPECT_TRUE(same_bits(bg::Program(changed.graph)({x * 0})[0], (x.exp().sin() * 2).tanh()));
  EXPECT_TRUE(refuses([&] { bg::clone(d.graph, {{d.value("cos"), x[0]}}); },
                      {"it is float32[3], not float32[2, 3]"}));
  EXPECT_TRUE(refuses([&] { bg::clone(d.graph, {{d.value("cos"), torch::ones({3, 2}).t()}}); },
                      {"strides are [1, 2]"}));
}

TEST(Editor, ImportsFromAnotherGraph) {
  const Diamond d;
  const Diamond other;
  bg::GraphEditor editor(d.graph);
  EXPECT_TRUE(refuses([&] { editor.erase(other.node("tanh")); },
                      {"aten::tanh in Lambda", "another graph"}));
  EXPECT_TRUE(refuses([&] { editor.import(d.node("add"), other.graph, {other.value("sin")}, {}); },
                      {"(argument 0) has no binding",
                       "aten::exp in Lambda (toolkit_test.cpp:", "then %2 from aten::sin"}));
  editor.replace(d.value("sin"), editor.import(d.node("sin"), other.graph, {other.value("add")},
                                               {{other.value("exp"), d.value("sin")}})[0]);
  const Tensor x = torch::randn({2, 3});
  const Tensor b = x.exp().sin();
  EXPECT_TRUE(same_bits(bg::Program(editor.finish().graph)({x})[0],
                        (b.sin() + b.cos() + x.exp().cos()).tanh()));
}

struct Journal : bg::GraphObserver {
  void on_attach(const bg::GraphEditor&) override { events.emplace_back("attach"); }
  void on_detach(const bg::GraphEditor&) override { events.emplace_back("detach"); }
  void on_import(const bg::Node& node) override { events.push_back("import " + node.op_name()); }
  void on_prune(const bg::Node& node) override {
    events.push_back("prune " + node.op_name());
    if (node.op_name() == keep) throw std::runtime_error("keep it");
  }
  void on_change(const std::optional<bg::Node>& reader, const bg::Value&,
                 const bg::Value&) override {
    events.push_back("change " + (reader ? reader->op_name() : "output"));
  }
  std::vector<bg::Ordering> orderings(const bg::GraphEditor&) override { return extra; }
  Names events;
  std::string keep;
  std::vector<bg::Ordering> extra;
};

TEST(Editor, ObserversHearVetoAndOrder) {
  const Diamond d;
  bg::GraphEditor editor(d.graph);
  const auto journal = std::make_shared<Journal>();
  editor.attach(journal);
  const auto mark = editor.mark();
  editor.replace(d.value("tanh"),
                 editor.add(d.node("tanh"), {d.value("add")},
                            [](const Tensors& in) { return Tensors{in[0].relu()}; })[0]);
  EXPECT_THAT(names(editor.nodes()), ElementsAre("exp", "sin", "cos", "add", "relu"));
  editor.revert(mark);
  EXPECT_THAT(std::exchange(journal->events, {}),
              ElementsAre("attach", "import aten::relu", "change output", "prune aten::tanh",
                          "import aten::tanh", "change output", "prune aten::relu"));
  journal->keep = "aten::cos";
  EXPECT_THROW(editor.replace(d.value("cos"), d.value("sin")), std::runtime_error);
  EXPECT_EQ(c10::str(editor.finish().graph), c10::str(d.graph));

  journal->extra = {{d.node("cos").id(), d.node("sin").id()}};
  EXPECT_THAT(support::ops_of(editor.finish().graph),
              ElementsAre(" exp", " cos", " sin", " add", " tanh"));
  journal->extra = {{d.node("tanh").id(), d.node("exp").id()}};
  EXPECT_NO_THROW(editor.lint());
  EXPECT_TRUE(refuses([&] { editor.validate(); }, {"cycle"}));
  editor.detach(journal);
  EXPECT_EQ(journal->events.back(), "detach");
}

TEST(Editor, BadEditsAreRefusedOrFoundByLint) {
  const Diamond d;
  bg::GraphEditor editor(d.graph);
  EXPECT_TRUE(refuses([&] { editor.erase(d.node("exp")); }, {"aten::sin", "still uses"}));
  EXPECT_TRUE(refuses(
      [&] {
        editor.add(d.node("sin"), {d.value("exp")},
                   [](const Tensors& in) { return Tensors{in[0].view(5)}; });
      },
      {"add: the function failed", "invalid"}));
  const auto mark = editor.mark();
  editor.replace(d.value("exp"), d.value("add"));
  EXPECT_TRUE(refuses([&] { editor.lint(); }, {"cycle"}));
  editor.revert(mark);
  editor.replace(d.value("cos"), d.value("sin"));
  EXPECT_TRUE(
      refuses([&] { editor.replace(d.value("sin"), d.value("cos")); }, {"has been removed"}));
  EXPECT_NO_THROW(bg::GraphEditor(editor.finish().graph).lint());
}

TEST(Editor, AReplacementMayNotChangeWhoSeesAWrite) {
  const auto traced = support::wrap_lambda([](const Tensor& x) {
                        const Tensor a = x.exp();
                        const Tensor b = x.cos().relu_();
                        return a + b;
                      }).trace(torch::ones(2));
  const auto made_by = [](const bg::GraphEditor& editor, size_t position) {
    return editor.value(editor.nodes()[position].outputs()[0]);
  };
  bg::GraphEditor editor(traced.graph());
  EXPECT_TRUE(refuses([&] { editor.replace(made_by(editor, 1), made_by(editor, 0)); },
                      {"aten::relu_", "other readers"}));
  EXPECT_TRUE(
      refuses([&] { editor.replace(made_by(editor, 0), made_by(editor, 1)); }, {"aten::relu_"}));
  const auto shifted = traced.transform([&](bg::GraphEditor& g) {
    const bg::Value old = made_by(g, 1);
    g.replace(
        old, g.add(g.nodes()[1], {old}, [](const Tensors& in) { return Tensors{in[0] - 0.5}; })[0]);
  });
  const Tensor x = torch::tensor({0.F, 2.F});
  EXPECT_TRUE(same_bits(shifted(x), x.exp() + (x.cos() - 0.5).relu()));
  const torch::NoGradGuard no_grad;  // Another variant of the trace, which is edited as well.
  EXPECT_TRUE(same_bits(shifted(x), x.exp() + (x.cos() - 0.5).relu()));
  EXPECT_TRUE(same_bits(support::frozen(traced)(x), x.exp() + x.cos().relu()));
  EXPECT_TRUE(refuses([&] { support::wrap_lambda(shifted).trace(x); }, {"edited graph"}));
}

}  // namespace toolkit_test
