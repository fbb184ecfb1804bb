#include "models/resnet.h"
#include "support/training.h"

namespace verify_test {

using support::refuses;
using support::same_bits;

TEST(Verify, PassesForModelsThatTrainAndLeavesThemAsTheyWere) {
  const auto check = [](const auto& model, const Tensor& x) {
    const auto traced = bg::wrap(model).trace(bg::lazy_tensor(x.sizes(), x.options()));
    const auto before = support::state_of(*model);
    traced.verify(x);
    EXPECT_TRUE(same_bits(before, support::state_of(*model)));
  };
  check(std::make_shared<models::Gpt2Impl>(support::small_gpt(0.2)), support::tokens(2));
  const models::ResNetConfig config{.bottleneck = false, .depths = {1, 1, 1, 1}, .classes = 10};
  check(std::make_shared<models::ResNetImpl>(config), torch::randn({2, 3, 32, 32}));

  std::ostringstream printed;
  const auto body = [&](const Tensor& x) {
    printed << x;
    const Tensor table = torch::empty({2, 3});
    table[0] = torch::tensor({1.F, 2.F, 3.F});
    table[1] = x.mul_(2).data();
    return table.to(torch::kDouble).sum(0);
  };
  const Tensor x = torch::ones(3);
  support::wrap_lambda(body).trace(x).verify(x);
  EXPECT_TRUE(same_bits(x, torch::ones(3)));
}

double temperature = 1;
int path = 0;

struct Tempered : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = fc(x).tanh() / temperature;
    last = path == 1 ? y.cos() : y.sin();
    return path == 2 ? y : last;
  }
  nn::Linear fc = register_module("fc", nn::Linear(2, 2));
  Tensor last;
};

TEST(Verify, NamesTheFirstNodeThatAGlobalHasMadeStale) {
  const auto model = std::make_shared<Tempered>();
  const Tensor x = torch::randn({3, 2});
  const auto traced = bg::wrap(model).trace(x);
  traced.verify(x);
  temperature = 2;
  EXPECT_TRUE(refuses([&] { traced.verify(x); },
                      {"aten::div in Tempered (verify_test.cpp:", "other values", "Trace again"}));
  temperature = 1;
  path = 1;
  EXPECT_TRUE(
      refuses([&] { traced.verify(x); }, {"aten::sin in Tempered", "does not run that op"}));
  path = 2;
  EXPECT_TRUE(refuses([&] { traced.verify(x); }, {"result 0 does not"}));
  path = 0;
  EXPECT_FALSE(model->last.defined());
  EXPECT_TRUE(refuses([&] { traced.verify(torch::ones(2)); }, {"argument 0 is float32[2]"}));
}

TEST(Verify, NamesTheFirstNodeThatAnEditHasChanged) {
  nn::Sequential model(nn::Conv2d(2, 4, 1), nn::BatchNorm2d(4), nn::ReLU(), nn::Tanh(),
                       nn::Flatten());
  model->eval();
  const Tensor x = torch::randn({1, 2, 4, 4});
  const auto traced = bg::wrap(model).trace(x);
  bg::optimize_for_inference(traced).verify(x);
  const auto without_relu = traced.transform([](bg::GraphEditor& editor) {
    for (const bg::Node& node : editor.nodes()) {
      if (node.op_name() != "aten::relu") continue;
      editor.replace(editor.value(node.outputs()[0]), editor.value(node.inputs()[0]));
    }
  });
  EXPECT_TRUE(refuses([&] { without_relu.verify(x); }, {"edited graph", "aten::tanh in 3"}));
}

}  // namespace verify_test
