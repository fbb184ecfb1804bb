// The main job on ResNet-50 and GPT-2: wrap, print, configure, trace, summarise, draw, and run the
// graph. usage: demo [FOLDER]

#include <blockgraph/blockgraph.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "models/gpt2.h"
#include "models/resnet.h"

namespace bg = blockgraph;
namespace fs = std::filesystem;

namespace {

/// The output and the gradients of one training step.
std::vector<torch::Tensor> step(torch::nn::Module& model,
                                const std::function<torch::Tensor()>& forward) {
  torch::manual_seed(1);
  model.zero_grad();
  std::vector<torch::Tensor> results{forward()};
  results[0].square().mean().backward();
  for (const torch::Tensor& parameter : model.parameters()) results.push_back(parameter.grad());
  return results;
}

template <class Model>
bool show(const bg::Net<Model>& net, Model& model, const torch::Tensor& input,
          const fs::path& stem) {
  std::cout << "\n=== " << stem.filename().string() << " ===\n\n" << net.to_string(2) << '\n';

  const auto start = std::chrono::steady_clock::now();
  const auto traced = net.trace(bg::lazy_tensor(input.sizes(), input.options()));
  const auto time = std::chrono::duration_cast<std::chrono::milliseconds>(
      std::chrono::steady_clock::now() - start);
  std::cout << traced.summary(2) << "Traced in " << time.count() << " ms, with no data.\n";

  const std::string name = stem.string();
  bg::draw(traced.graph(), name + ".png", {.depth = 2});
  bg::draw(traced.graph(), name + ".svg");
  bg::draw(traced.graph(), name + ".html");
  std::ofstream(name + ".txt") << net << '\n' << traced.summary() << '\n' << traced.graph();

  const auto eager = step(model, [&] { return model.forward(input); });
  const bg::Program program(traced.graph());
  const auto of_graph = step(model, [&] { return program({input})[0]; });
  const bool same = std::ranges::equal(eager, of_graph, torch::equal);
  std::cout << "The graph against eager, the output and " << eager.size() - 1
            << " gradients: " << (same ? "bit-equal" : "DIFFERENT") << ".\n";
  return same;
}

bool show_resnet(const fs::path& folder) {
  models::ResNet model = models::resnet50();
  auto net = bg::wrap(model);
  net["conv1"].config().stage_id(0);
  net["layer3"].config().stage_id(1);
  for (auto&& block : net["layer1"].children()) block.config().activation_checkpointing(true);
  return show(net, *model, torch::randn({1, 3, 224, 224}), folder / "resnet50");
}

bool show_gpt(const fs::path& folder) {
  models::Gpt2 model;
  auto net = bg::wrap(model);
  net["h.0"].config().stage_id(0);
  net["h.6"].config().stage_id(1);
  for (auto&& layer : net["h"].children()) layer.config().activation_checkpointing(true);
  return show(net, *model, torch::randint(50257, {1, 64}, torch::kLong), folder / "gpt2");
}

}  // namespace

int main(int argc, char** argv) try {
  const fs::path folder = fs::absolute(argc > 1 ? argv[1] : "out");
  const bool resnet = show_resnet(folder);
  const bool gpt = show_gpt(folder);
  std::cout << "\nIn " << folder.string() << ":\n"
            << "  resnet50.html, gpt2.html  pages to explore\n"
               "  resnet50.png, gpt2.png    the blocks, coloured by stage\n"
               "  resnet50.svg, gpt2.svg    the layers within them\n"
               "  resnet50.txt, gpt2.txt    the whole tree, summary and graph\n";
  return resnet && gpt ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
