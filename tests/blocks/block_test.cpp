#include "support/checks.h"

namespace block_test {

using support::refuses;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> paths(const std::vector<bg::Block>& blocks) {
  std::vector<std::string> result;
  for (const bg::Block& block : blocks) result.push_back(block.path());
  return result;
}

struct Small : nn::Module {
  Small() {
    register_parameter("scale", torch::ones(4));
    register_module("body", nn::Sequential(nn::Linear(4, 3), nn::BatchNorm1d(3)));
    register_module("act", nn::ReLU());
  }
};

TEST(Block, MirrorsModulesParametersAndBuffers) {
  const auto model = std::make_shared<Small>();
  const auto net = bg::wrap(model);
  EXPECT_THAT(paths(net.children()), ElementsAre("body", "act"));
  EXPECT_EQ(paths(net.modules()), model->named_modules().keys());
  EXPECT_EQ(paths(net.parameters()), model->named_parameters().keys());
  EXPECT_EQ(paths(net.buffers()), model->named_buffers().keys());
  EXPECT_THAT(paths(net.parameters(false)), ElementsAre("scale"));
  EXPECT_THAT(net.buffers(false), testing::IsEmpty());

  const bg::Block mean = net["body"]["1.running_mean"];
  EXPECT_EQ(mean, net["body.1.running_mean"]);
  EXPECT_EQ(mean.name(), "running_mean");
  EXPECT_EQ(mean.name_prefix(), "body.1.");
  EXPECT_EQ(mean.type(), bg::BlockType::kBuffer);
  EXPECT_TRUE(mean.origin().tensor.is_same(model->named_buffers()["body.1.running_mean"]));
  EXPECT_EQ(net.origin().module, model);
}

TEST(Block, PrintsATreeWithShapesAndConfig) {
  const auto net = bg::wrap(std::make_shared<Small>());
  net["body"].config().stage_id(1).activation_checkpointing(false);
  EXPECT_EQ(net["body.0"].to_string(),
            "(body.0:Linear:MODULE)\n"
            "  (body.0.weight:Tensor:PARAMETER) float32[3, 4]\n"
            "  (body.0.bias:Tensor:PARAMETER) float32[3]\n");
  EXPECT_EQ(net.to_string(1),
            "(:Small:MODULE)\n"
            "  (scale:Tensor:PARAMETER) float32[4]\n"
            "  (body:Sequential:MODULE) stage_id=1 activation_checkpointing=false ...\n"
            "  (act:ReLU:MODULE)\n");
  EXPECT_THAT(c10::str(net), HasSubstr("(body.1.num_batches_tracked:Tensor:BUFFER) int64[]"));
}

TEST(Block, SuggestsTheNearestPath) {
  const auto net = bg::wrap(std::make_shared<Small>());
  EXPECT_TRUE(refuses([&] { net["bodi.0"]; }, {"bodi.0", "Did you mean \"body.0\""}));
  EXPECT_TRUE(refuses([&] { net["running_var"]; }, {"\"body.1.running_var\""}));
  EXPECT_TRUE(refuses([&] { net["body"]["2"]; }, {"body has no block"}));
}

TEST(Block, RefusesWhatItsTypeDoesNotHave) {
  const auto net = bg::wrap(std::make_shared<Small>());
  EXPECT_TRUE(refuses([&] { net["scale"].children(); }, {"scale is a parameter"}));
  EXPECT_TRUE(refuses([&] { net["scale"]["x"]; }, {"scale is a parameter"}));
  EXPECT_TRUE(refuses([&] { net["body"].lazy_origin(); }, {"body is a module"}));
  EXPECT_TRUE(refuses([&] { net["scale"].lazy_origin(); }, {"only inside a trace"}));
  EXPECT_TRUE(refuses([&] { net.config().stage_id(-1); }, {"-1"}));
  EXPECT_FALSE(net.config().stage_id());
}

TEST(Block, MirrorsEveryContainer) {
  const auto model = std::make_shared<nn::Module>();
  model->register_module("list", nn::ModuleList(nn::ReLU(), nn::Tanh()));
  model->register_module("dict", nn::ModuleDict())
      ->update({{"b", nn::ReLU().ptr()}, {"a", nn::Tanh().ptr()}});
  model->register_module("params", nn::ParameterList())
      ->append(torch::ones(2, torch::requires_grad()));
  model->register_module("named", nn::ParameterDict())
      ->insert("w", torch::ones(3, torch::requires_grad()));
  const auto net = bg::wrap(model);
  EXPECT_THAT(paths(net.modules()), ElementsAre("", "list", "list.0", "list.1", "dict", "dict.b",
                                                "dict.a", "params", "named"));
  EXPECT_THAT(paths(net.parameters()), ElementsAre("params.0", "named.w"));
}

TEST(Block, AModuleRegisteredTwiceCountsOnce) {
  nn::Linear linear(4, 4);
  const auto net = bg::wrap(nn::Sequential(linear, linear));
  EXPECT_THAT(paths(net.parameters()), ElementsAre("0.weight", "0.bias"));
  EXPECT_EQ(net["0"].origin().module, net["1"].origin().module);
  net["1"].config().stage_id(2);
  EXPECT_EQ(net["0"].config().stage_id(), 2);
  const auto traced = net.trace(torch::ones({1, 4}));
  EXPECT_EQ(traced.summary().parameters, 20);
  EXPECT_THAT(support::ops_of(traced.graph()), ElementsAre("0 t", "0 addmm", "1 t", "1 addmm"));
}

struct Pair : nn::Module {
  explicit Pair(const nn::ReLU& shared) : relu(register_module("relu", shared)) {}
  Tensor forward(const Tensor& x) { return b(relu(a(x))); }
  nn::Linear a = register_module("a", nn::Linear(4, 4));
  nn::Linear b = register_module("b", nn::Linear(4, 4));
  nn::ReLU relu;
};

TEST(Block, ASharedReluLeavesTheTreeIntact) {
  const nn::ReLU relu;
  const auto net = bg::wrap(nn::Sequential(Pair(relu), Pair(relu), Pair(relu)));
  EXPECT_THAT(paths(net["2"].children()), ElementsAre("2.a", "2.b", "2.relu"));
  EXPECT_EQ(net.modules().size(), 11);
  const auto traced = net.trace(torch::ones({1, 4}));
  EXPECT_EQ(traced.summary().parameters, 120);
  EXPECT_THAT(support::ops_of(traced.graph()),
              testing::IsSupersetOf({"0.relu relu", "1.relu relu", "2.relu relu"}));
}

TEST(Block, UndefinedTensorsGetNoBlock) {
  const auto net = bg::wrap(nn::Sequential(
      nn::Linear(nn::LinearOptions(4, 4).bias(false)),
      nn::BatchNorm1d(nn::BatchNorm1dOptions(4).affine(false).track_running_stats(false))));
  EXPECT_THAT(paths(net.parameters()), ElementsAre("0.weight"));
  EXPECT_THAT(net.buffers(), testing::IsEmpty());
  EXPECT_EQ(net.trace(torch::ones({2, 4})).summary().parameters, 16);
}

TEST(Block, RefusesBrokenTrees) {
  EXPECT_TRUE(refuses([] { bg::wrap(nn::Linear(nullptr)); }, {"null"}));
  const auto outer = std::make_shared<nn::Module>();
  const auto inner = outer->register_module("inner", std::make_shared<nn::Module>());
  inner->register_module("back", outer);
  EXPECT_TRUE(refuses([&] { bg::wrap(outer); }, {"inner.back", "cycle"}));
  inner->replace_module("back", std::shared_ptr<nn::Module>());
  EXPECT_TRUE(refuses([&] { bg::wrap(outer); }, {"inner.back is a null module"}));
  inner->unregister_module("back");
  outer->register_buffer("inner", torch::ones(1));
  EXPECT_TRUE(refuses([&] { bg::wrap(outer); }, {"inner names two things"}));
}

std::shared_ptr<nn::Module> nest(int depth, int width) {
  auto model = std::make_shared<nn::Module>();
  for (int level = 0; level < depth; ++level) {
    const auto inner = std::exchange(model, std::make_shared<nn::Module>());
    for (int i = 0; i < width; ++i) model->register_module(std::to_string(i), inner);
  }
  return model;
}

TEST(Block, StatesItsLimits) {
  EXPECT_EQ(bg::wrap(nest(1000, 1)).modules().size(), 1001);
  EXPECT_TRUE(refuses([] { bg::wrap(nest(1001, 1)); }, {"more than 1000 deep"}));
  EXPECT_TRUE(refuses([] { bg::wrap(nest(60, 2)); }, {"more than 1,000,000 blocks"}));
}

TEST(Block, NoticesThatTheModelChangedAfterWrapping) {
  nn::Sequential model(nn::Linear(2, 2));
  const auto net = bg::wrap(model);
  const Tensor x = torch::ones({1, 2});
  const auto traced = net.trace(x);
  model->push_back(nn::ReLU());
  EXPECT_TRUE(refuses([&] { bg::Program(traced.graph()); }, {"Sequential has registered"}));
  EXPECT_TRUE(refuses([&] { net.trace(x); }, {"Wrap the model again"}));
  EXPECT_TRUE(support::same_bits(net(x), model->forward(x)));
}

}  // namespace block_test
