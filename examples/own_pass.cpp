// A pass of your own: every GELU of an unedited GPT-2 becomes the cheaper x * sigmoid(1.702 x).

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "models/gpt2.h"

namespace bg = blockgraph;
using Tensors = std::vector<torch::Tensor>;

void use_quick_gelu(bg::GraphEditor& graph) {
  for (const bg::Node& node : graph.nodes()) {
    if (node.op_name() != "aten::gelu") continue;
    const auto quick = graph.add(node, {graph.value(node.inputs()[0])}, [](const Tensors& in) {
      return Tensors{in[0] * torch::sigmoid(in[0] * 1.702)};
    });
    graph.replace(graph.value(node.outputs()[0]), quick[0]);
  }
  std::cout << bg::rewrite_in_place(graph);
}

int main() try {
  models::Gpt2 model(models::Gpt2Config{.vocabulary = 100, .width = 48, .layers = 2, .dropout = 0});
  const torch::Tensor tokens = torch::randint(100, {1, 16}, torch::kLong);
  const auto quick = bg::wrap(model).trace(tokens).transform(use_quick_gelu);
  std::cout << bg::extract(quick.graph(), "h.0.mlp.act");
  const auto change = (quick(tokens) - model->forward(tokens)).abs().max().item<float>();
  std::cout << "The logits move by at most " << change << ".\n";
  return change > 0 && change < 0.05 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
