// Models written to be awkward to place. Built at -O0 and at -O3, with debug info.

#include "support/checks.h"

namespace placement_test {

using Ops = std::vector<std::string>;
using support::ops_of;

template <class Model>
bg::Graph graph_of(const Model& model) {
  return bg::wrap(model).trace(bg::lazy_tensor({2, 4})).graph();
}

template <class Model>
bg::Graph graph_of() {
  return graph_of(std::make_shared<Model>());
}

Ops guesses(const bg::Graph& graph) {
  Ops guessed;
  const Ops ops = ops_of(graph);
  for (size_t i = 0; i < ops.size(); ++i) {
    if (graph.nodes()[i].placement() == bg::Placement::kGuessed) guessed.push_back(ops[i]);
  }
  return guessed;
}

void expect_sure(const bg::Graph& graph, const Ops& expected) {
  EXPECT_EQ(ops_of(graph), expected);
  EXPECT_EQ(guesses(graph), Ops());
}

struct Gain : nn::Module {
  Tensor forward(const Tensor& x) { return x * gain; }
  Tensor gain = register_parameter("gain", torch::ones(4));
};

struct OutOfOrder : nn::Module {
  Tensor forward(Tensor x) {
    x = second(x);
    x = first(x);
    x = nn::ReLU()(x);
    return second(x);
  }
  nn::ReLU first = register_module("first", nn::ReLU());
  nn::ReLU second = register_module("second", nn::ReLU());
};

TEST(Placement, TellsTwinsAndTemporariesApart) {
  const bg::Graph graph = graph_of<OutOfOrder>();
  expect_sure(graph, {"second relu", "first relu", " relu", "second relu"});
  EXPECT_EQ(graph.nodes()[0].call_number(), 0);
  EXPECT_EQ(graph.nodes()[3].call_number(), 1);
  EXPECT_TRUE(graph.nodes()[0].location().file.ends_with("placement_test.cpp"));
  EXPECT_EQ(graph.nodes()[1].location().line, graph.nodes()[0].location().line + 1);
}

struct Renamed : nn::Module {
  Tensor forward(Tensor x) {
    x = a(x);
    return b(x);
  }
  nn::ReLU a = register_module("one", nn::ReLU());
  nn::ReLU b = register_module("two", nn::ReLU());
};

TEST(Placement, MarksAGuessWithItsCandidates) {
  const bg::Graph graph = graph_of<Renamed>();
  EXPECT_EQ(guesses(graph), (Ops{"one relu", "two relu"}));
  EXPECT_EQ(graph.nodes()[0].candidates(), (Ops{"one", "two"}));
}

struct Parts : nn::Module {
  nn::ReLU act = register_module("act", nn::ReLU());
  std::shared_ptr<Gain> scale = register_module("scale", std::make_shared<Gain>());
};

struct Grandparent : nn::Module {
  Tensor forward(Tensor x) {
    x = parts->act(x);
    x = parts->scale->forward(x);
    return act(x);
  }
  nn::ReLU act = register_module("act", nn::ReLU());
  std::shared_ptr<Parts> parts = register_module("parts", std::make_shared<Parts>());
};

TEST(Placement, FindsAGrandchildThatIsCalledDirectly) {
  expect_sure(graph_of<Grandparent>(), {"parts.act relu", "parts.scale mul", "act relu"});
}

struct Whole : Parts {
  Tensor forward(const Tensor& x) { return act(x).exp(); }
};

struct ReachesThrough : nn::Module {
  Tensor forward(Tensor x) {
    x = whole->scale->forward(x).sin();
    x = parts->scale->forward(x).sin();
    x = whole->scale->forward(x).sin();
    x = whole->forward(x);
    return parts->act(x);
  }
  std::shared_ptr<Whole> whole = register_module("whole", std::make_shared<Whole>());
  std::shared_ptr<Parts> parts = register_module("parts", std::make_shared<Parts>());
};

TEST(Placement, ReachingThroughABlockIsNoFurtherCallOfIt) {
  const auto traced = bg::wrap(std::make_shared<ReachesThrough>()).trace(bg::lazy_tensor({2, 4}));
  const bg::Graph& graph = traced.graph();
  std::map<std::string, int64_t> calls;
  for (const bg::SummaryRow& row : traced.summary().rows) calls[row.path] = row.calls;
  EXPECT_EQ(calls["whole"], 1);
  EXPECT_EQ(calls["whole.scale"], 2);
  EXPECT_EQ(calls["parts"], 1);
  EXPECT_EQ(graph.nodes()[0].scope().previous()->call_number(), -1);
  EXPECT_EQ(ops_of(bg::extract(graph, "whole")), (Ops{"whole.act relu", "whole exp"}));
  EXPECT_EQ(ops_of(bg::extract(graph, "parts")), (Ops{"parts.scale mul", "parts.act relu"}));
  EXPECT_TRUE(support::refuses([&] { bg::extract(graph, "whole", 1); }, {"call 1"}));
  EXPECT_EQ(bg::nodes_in(graph, "whole").size(), 4);
}

TEST(Placement, ABlockThatIsReachedThroughCanBeCheckpointed) {
  const auto eager = support::seeded<ReachesThrough>();
  const auto model = support::seeded<ReachesThrough>();
  const auto net = bg::wrap(model);
  for (const char* path : {"whole", "parts"}) net[path].config().activation_checkpointing(true);
  const Tensor x = torch::randn({2, 4});
  EXPECT_TRUE(support::same_bits(support::train(*eager, [&] { return eager->forward(x); }),
                                 support::train(*model, [&] { return net(x); })));
  EXPECT_EQ(bg::checkpoint_graphs(net.trace(x).graph()).size(), 5);
}

struct Conditional : nn::Module {
  explicit Conditional(bool flag) : squash(flag) {}
  Tensor forward(Tensor x) {
    if (squash) x = x.tanh();
    x = scale->forward(x);
    return x.neg();
  }
  bool squash;
  std::shared_ptr<Gain> scale = register_module("scale", std::make_shared<Gain>());
};

struct OneLiner : nn::Module {
  explicit OneLiner(bool flag) : squash(flag) {}
  Tensor forward(const Tensor& x) const { return scale->forward(squash ? x.tanh() : x); }
  bool squash;
  std::shared_ptr<Gain> scale = register_module("scale", std::make_shared<Gain>());
};

template <class Layer>
struct Loop : nn::Module {
  Loop() {
    for (const bool flag : {false, true, false}) layers->push_back(std::make_shared<Layer>(flag));
  }
  Tensor forward(Tensor x) {
    for (const auto& layer : *layers) x = layer->template as<Layer>()->forward(x);
    return x;
  }
  nn::ModuleList layers = register_module("layers", nn::ModuleList());
};

TEST(Placement, CutsALoopWhoseFirstOpIsConditional) {
  expect_sure(graph_of<Loop<Conditional>>(),
              {"layers.0.scale mul", "layers.0 neg", "layers.1 tanh", "layers.1.scale mul",
               "layers.1 neg", "layers.2.scale mul", "layers.2 neg"});
  const bg::Graph graph = graph_of<Loop<OneLiner>>();
  EXPECT_EQ(graph.nodes()[1].placement(), bg::Placement::kGuessed);
  EXPECT_EQ(graph.nodes()[1].candidates(), (Ops{"layers.0", "layers.1"}));
  EXPECT_EQ(guesses(graph).size(), 1);
}

struct Rebound : nn::Module {
  Rebound() { b->weight = a->weight; }
  Tensor forward(Tensor x) {
    x = a(x);
    return b(x);
  }
  nn::Linear a = register_module("a", nn::Linear(nn::LinearOptions(4, 4).bias(false)));
  nn::Linear b = register_module("b", nn::Linear(nn::LinearOptions(4, 4).bias(false)));
};

TEST(Placement, FollowsAWeightThatWasAssignedOver) {
  const auto traced = bg::wrap(std::make_shared<Rebound>()).trace(bg::lazy_tensor({2, 4}));
  expect_sure(traced.graph(), {"a t", "a matmul", "b t", "b matmul"});
  EXPECT_EQ(traced.summary().unused_parameters, Ops{});
}

TEST(Placement, KnowsTheOrderOfATransformerLayersDropouts) {
  const nn::TransformerEncoder encoder(nn::TransformerEncoderOptions(
      nn::TransformerEncoderLayerOptions(4, 2).dim_feedforward(8), 2));
  const bg::Graph graph = bg::wrap(encoder).trace(bg::lazy_tensor({3, 2, 4})).graph();
  Ops dropouts;
  for (const bg::Node& node : graph.nodes()) {
    if (node.op_name() == "aten::dropout") dropouts.push_back(node.block_path());
  }
  EXPECT_EQ(dropouts, (Ops{"layers.0.self_attn", "layers.0.dropout1", "layers.0.dropout",
                           "layers.0.dropout2", "layers.1.self_attn", "layers.1.dropout1",
                           "layers.1.dropout", "layers.1.dropout2"}));
  EXPECT_EQ(guesses(graph), Ops());
}

struct Stack : nn::SequentialImpl {
  using SequentialImpl::SequentialImpl;
  Tensor forward(const Tensor& x) { return SequentialImpl::forward(x); }
};

TEST(Placement, FollowsPositionsInNestedSequentials) {
  const nn::Sequential model(nn::ReLU(), nn::ReLU(), nn::Identity(), nn::ReLU(),
                             std::make_shared<Stack>(nn::Tanh(), Gain(), nn::Tanh()),
                             std::make_shared<Stack>(nn::Tanh(), Gain(), nn::Tanh()),
                             nn::Functional(torch::sigmoid), nn::Functional(torch::exp));
  expect_sure(graph_of(model), {"0 relu", "1 relu", "3 relu", "4.0 tanh", "4.1 mul", "4.2 tanh",
                                "5.0 tanh", "5.1 mul", "5.2 tanh", "6 sigmoid", "7 exp"});
}

struct Codec : nn::Module {
  Tensor encode(const Tensor& x) const { return scale->forward(x).cos(); }
  Tensor forward(const Tensor& x) const { return encode(x).sin(); }
  std::shared_ptr<Gain> scale = register_module("scale", std::make_shared<Gain>());
};

struct Mixed : nn::Module {
  Mixed() { register_module("any", any.ptr()); }
  Tensor forward(Tensor x) {
    x = codec->encode(x);
    x = codec->forward(x);
    x = unregistered(x);
    x = fc(x);
    return any.forward(x);
  }
  std::shared_ptr<Codec> codec = register_module("codec", std::make_shared<Codec>());
  nn::Linear fc = register_module("fc", nn::Linear(4, 4));
  nn::Linear unregistered{4, 4};
  nn::AnyModule any{nn::Tanh()};
};

TEST(Placement, HandlesOtherMethodsAnyModuleAndUnregisteredModules) {
  expect_sure(graph_of<Mixed>(), {"codec.scale mul", "codec cos", "codec.scale mul", "codec cos",
                                  "codec sin", " t", " addmm", "fc t", "fc addmm", "any tanh"});
  EXPECT_TRUE(support::trains_like_eager<Mixed>(torch::randn({2, 4})));
}

struct Recursive : nn::Module {
  explicit Recursive(int depth) {
    if (depth > 0) inner = register_module("inner", std::make_shared<Recursive>(depth - 1));
  }
  Tensor forward(Tensor x) const {
    x = x * gain;
    if (inner) x = inner->forward(x);
    return x.neg();
  }
  Tensor gain = register_parameter("gain", torch::ones(4));
  std::shared_ptr<Recursive> inner;
};

TEST(Placement, DescendsThroughAClassThatHoldsItself) {
  expect_sure(graph_of(std::make_shared<Recursive>(2)),
              {" mul", "inner mul", "inner.inner mul", "inner.inner neg", "inner neg", " neg"});
}

// Debug info gives the methods of these only by their bare names.
namespace {

struct Swish : nn::Module {
  Tensor forward(const Tensor& x) { return x * x.sigmoid(); }
};

struct Head : nn::Module {
  Tensor forward(Tensor x, const Tensor& borrowed) const {
    x = x + bias;
    return x.matmul(borrowed);
  }
  Tensor bias = register_parameter("bias", torch::zeros(4));
};

struct Residual : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = x.matmul(weight);
    return x + swish->forward(y);
  }
  Tensor weight = register_parameter("weight", torch::eye(4));
  std::shared_ptr<Swish> swish = register_module("swish", std::make_shared<Swish>());
};

struct Hidden : nn::Module {
  Tensor forward(Tensor x) {
    for (const auto& block : {a, b}) x = block->forward(x);
    x = x.neg();
    return head->forward(x, a->weight);
  }
  std::shared_ptr<Residual> a = register_module("a", std::make_shared<Residual>());
  std::shared_ptr<Residual> b = register_module("b", std::make_shared<Residual>());
  std::shared_ptr<Head> head = register_module("head", std::make_shared<Head>());
};

}  // namespace

TEST(Placement, PlacesClassesWithInternalLinkage) {
  expect_sure(graph_of<Hidden>(),
              {"a matmul", "a.swish sigmoid", "a.swish mul", "a add", "b matmul", "b.swish sigmoid",
               "b.swish mul", "b add", " neg", "head add", "head matmul"});
  const auto net = bg::wrap(std::make_shared<Hidden>());
  const auto part = net.trace_with([](Hidden& m, const Tensor& x) { return m.b->forward(x).exp(); },
                                   torch::ones({2, 4}));
  expect_sure(part.graph(), {"b matmul", "b.swish sigmoid", "b.swish mul", "b add", " exp"});
}

// Debug info gives these functions only by their bare names too.
// NOLINTNEXTLINE(misc-use-anonymous-namespace): both ways to get internal linkage are tested.
static Tensor twice(const Tensor& x) { return x * 2; }

namespace {

Tensor halve(const Tensor& x) { return x / 2; }

template <class Child>
[[gnu::noinline]] Tensor run_and_shift(Child& child, const Tensor& x) {
  const Tensor y = child.forward(x);
  return y + 1;
}

struct LocalShift : nn::Module {
  Tensor forward(const Tensor& x) const { return x + bias; }
  Tensor bias = register_parameter("bias", torch::zeros(4));
};

struct LocalCodec : nn::Module {
  Tensor encode(const Tensor& x) const {
    const Tensor y = x * gain;
    return y.cos();
  }
  Tensor gain = register_parameter("gain", torch::ones(4));
};

struct CallsLocalMethod : nn::Module {
  Tensor forward(const Tensor& x) const { return codec->encode(x); }
  std::shared_ptr<LocalCodec> codec = register_module("codec", std::make_shared<LocalCodec>());
};

}  // namespace

template <class Child>
struct WithFunctions : nn::Module {
  Tensor forward(Tensor x) {
    x = child->forward(x);
    x = twice(x);
    x = placement_test::halve(x);
    x = run_and_shift(*other, x);
    return twice(x);
  }
  std::shared_ptr<Child> child = register_module("child", std::make_shared<Child>());
  std::shared_ptr<Child> other = register_module("other", std::make_shared<Child>());
};

TEST(Placement, AFunctionWithInternalLinkageBelongsToItsCaller) {
  const auto traced =
      bg::wrap(std::make_shared<WithFunctions<Gain>>()).trace(bg::lazy_tensor({2, 4}));
  expect_sure(traced.graph(), {"child mul", " mul", " div", "other mul", " add", " mul"});
  EXPECT_EQ(traced.summary().ops_without_line, 0);
  expect_sure(graph_of<WithFunctions<LocalShift>>(),
              {"child add", " mul", " div", "other add", " add", " mul"});
}

TEST(Placement, ABareMethodOfAChildIsAGuessThatDebugInfoWouldNotSettle) {
  const auto traced = bg::wrap(std::make_shared<CallsLocalMethod>()).trace(bg::lazy_tensor({2, 4}));
  EXPECT_THAT(guesses(traced.graph()), testing::Contains("codec cos"));
  EXPECT_THAT(c10::str(traced.summary()), testing::Not(testing::HasSubstr("-g1")));
}

struct Guarded : nn::Module {
  Tensor forward(const Tensor& x) {
    const bg::ScopeGuard guard(*this);
    const Tensor y = x.sin();
    const bg::ScopeGuard region("tail", bg::BlockConfig().stage_id(3));
    return y.cos();
  }
};

struct Backwards : nn::Module {
  Tensor forward(Tensor x) {
    for (int i = 1; i >= 0; --i) x = list[i]->as<Guarded>()->forward(x);
    return x;
  }
  nn::ModuleList list = register_module("list", nn::ModuleList(Guarded(), Guarded()));
};

TEST(Placement, AGuardNamesItsBlockExactly) {
  const bg::Graph graph = graph_of<Backwards>();
  expect_sure(graph, {"list.1 sin", "list.1.tail cos", "list.0 sin", "list.0.tail cos"});
  EXPECT_EQ(graph.nodes()[0].placement(), bg::Placement::kExact);
  EXPECT_EQ(graph.nodes()[0].scope().stage_id(), std::nullopt);
  EXPECT_EQ(graph.nodes()[1].scope().stage_id(), 3);
}

struct Picky : nn::Module {
  explicit Picky(bool flag) : fails(flag) {}
  Tensor forward(Tensor x) {
    TORCH_CHECK(!fails, "this layer is picky");
    x = x.neg();
    return scale->forward(x);
  }
  bool fails;
  std::shared_ptr<Gain> scale = register_module("scale", std::make_shared<Gain>());
};

TEST(Placement, AnErrorAtTheStartOfALayerIsThatLayers) {
  EXPECT_TRUE(support::refuses([] { graph_of<Loop<Picky>>(); },
                               {"layers.1 (placement_test.cpp:", "this layer is picky"}));
}

}  // namespace placement_test
