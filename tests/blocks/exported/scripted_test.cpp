#include <torch/csrc/jit/serialization/import.h>

#include "blocks/exported/files.h"
#include "support/inference.h"

namespace {

using namespace support;
using namespace support::exported;

torch::jit::Module load_script(const std::string& name) {
  return torch::jit::load(file(name + ".pt"));
}

TEST(Scripted, GivesPythonsResultsGradientsAndBuffers) {
  for (const char* name : {"scripted", "traced"}) {
    const auto plain = bg::wrap(load_script(name)), net = bg::wrap(load_script(name));
    Expected(name).check(*plain.origin().module, [&](const Tensors& x) { return plain(x[0]); });
    net.children()[0].config().activation_checkpointing(true);
    Expected(name).check(*net.origin().module, [&](const Tensors& x) { return net(x); });
    const auto graphed = bg::wrap(load_script(name));
    Expected(name).check(*graphed.origin().module,
                         [&](const Tensors& x) { return edited(graphed.trace(x))(x); });
  }
}

TEST(Scripted, HasItsOwnTreeAndPlacesEachOpExactly) {
  const torch::jit::Module script = load_script("scripted");
  const auto net = bg::wrap(script);
  EXPECT_EQ(net.class_name(), "Gated");
  EXPECT_EQ(net["body.layers.1.norm"].class_name(), "BatchNorm2d");
  EXPECT_TRUE(net["body.stem.weight"].origin().tensor.is_same(*script.parameters().begin()));
  const auto sites = sites_of(net.trace(torch::ones({2, 3, 6, 6})).graph());
  const std::string residual = line_with("return self.relu(self.relu(");
  EXPECT_THAT(sites, testing::Contains("body.layers.1 add " + residual));
  EXPECT_THAT(sites, testing::Contains("body.layers.1.norm batch_norm " + residual));
  EXPECT_THAT(sites, testing::Contains(testing::StartsWith("body.layers.1.relu#1 relu_ make.py")));
  EXPECT_THAT(sites, testing::Contains(testing::StartsWith("act tanh ")));
  EXPECT_THAT(sites, testing::Contains(" add " + line_with("logits = logits + 1")).Times(2));
}

TEST(Scripted, TakesNamedArgumentsAndFollowsTheMode) {
  const torch::jit::Module script = load_script("scripted");
  const auto net = bg::wrap(script);
  net.origin().module->eval();
  EXPECT_FALSE(script.is_training());
  const Tensor x = torch::ones({2, 3, 6, 6});
  EXPECT_TRUE(same_bits(net(x, bg::named("double", true))[0], 2 * net(x)[0]));
  EXPECT_TRUE(refuses([&] { net(x, "yes"); }, {"double", "bool"}));
  const torch::NoGradGuard no_grad;
  EXPECT_TRUE(near(bg::optimize_for_inference(net)(x)[0], net(x)[0]));
  EXPECT_TRUE(refuses([&] { net(torch::ones({2, 4, 6, 6})); },
                      {"body.stem (" + line_with("self.layers(self.stem(") + ")"}));
}

TEST(Scripted, TheModeOfATracedModuleIsFixed) {
  torch::jit::Module script("Dropping");
  script.register_attribute("training", c10::BoolType::get(), true);
  script.define("def forward(self, x):\n  return torch.dropout(x, 0.5, False)\n");
  const auto model = std::make_shared<bg::ScriptedModule>(script);
  EXPECT_FALSE(model->is_training());
  EXPECT_TRUE(refuses([&] { model->train(); }, {"traced or frozen in eval mode", "aten::dropout"}));
}

TEST(Scripted, EvalIsRefusedIfATracedNormWouldGoOnUpdating) {
  torch::jit::Module script("Mixed");
  script.register_attribute("training", c10::BoolType::get(), true);
  script.register_buffer("mean", torch::zeros(2));
  script.define(
      "def forward(self, x):\n  y = torch.batch_norm(x, None, None, self.mean, self.mean + 1, "
      "True, 0.1, 1e-5, False)\n"
      "  return torch.dropout(y, 0.5, self.training)\n");
  bg::ScriptedModule model(script);
  EXPECT_TRUE(
      refuses([&] { model.eval(); }, {"traced or frozen in train mode", "aten::batch_norm"}));
  EXPECT_TRUE(script.is_training());
}

TEST(Scripted, AReplacedModuleIsRefused) {
  const auto model = std::make_shared<bg::ScriptedModule>(load_script("scripted"));
  model->replace_module("act", nn::Tanh());
  EXPECT_TRUE(
      refuses([&] { model->forward(torch::ones({2, 3, 6, 6})); }, {"act has been replaced"}));
}

TEST(Scripted, AGraphSeesTheIndicesOfAnIndex) {
  torch::jit::Module script("Picking");
  script.define("def forward(self, x):\n  return x[:, x.argmax(1)]\n");
  const auto net = bg::wrap(script);
  const Tensor x = torch::eye(3), other = x.flip(0) * 2;
  EXPECT_TRUE(same_bits(frozen(net.trace(x))(other), net(other)[0]));
}

TEST(Scripted, ATraceLeavesItsAttributesAlone) {
  torch::jit::Module script("Counting");
  script.register_buffer("total", torch::zeros(2));
  script.register_attribute("seen", c10::ListType::ofTensors(), c10::List<Tensor>());
  script.define(R"(
def forward(self, x):
  self.total = self.total + x
  return self.total

def note(self, items: Dict[str, Tensor], scale: float):
  self.seen.append(items["x"] * scale)
  return -items["x"], len(self.seen)
)");
  const auto net = bg::wrap(script);
  const Tensor x = torch::ones(2);
  const auto note = [](bg::ScriptedModule& model, const Tensor& item) {
    return model.run_method("note", std::map<std::string, Tensor>{{"x", item}}, 2);
  };
  EXPECT_TRUE(refuses([&] { net.trace(x); }, {"changes the attribute total", "net(...)"}));
  EXPECT_TRUE(refuses([&] { net.trace_with(note, x); }, {"changes the attribute seen"}));
  EXPECT_TRUE(same_bits(net(x)[0], x));
  EXPECT_TRUE(same_bits(net["total"].origin().tensor, x));
  EXPECT_TRUE(same_bits(net.call_with(note, x), {-x, torch::tensor(1)}));
}

}  // namespace
