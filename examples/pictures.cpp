// Draws ResNet-50, GPT-2 and a U-Net in each way, with timings, and a pipeline's timeline.
// usage: pictures [FOLDER]

#include <blockgraph/blockgraph.h>

#include <filesystem>
#include <iostream>

#include "models/gpt2.h"
#include "models/resnet.h"
#include "models/unet.h"

namespace bg = blockgraph;
namespace fs = std::filesystem;

namespace {

template <class Model>
void draw_graph(const bg::Net<Model>& net, const torch::Tensor& x, const std::string& stem) {
  const auto traced = net.trace(x);
  const bg::Graph& graph = traced.graph();
  bg::draw(graph, stem + ".svg", {.parameters = true});
  bg::draw(graph, stem + ".png", {.depth = 2});
  bg::draw(graph, stem + "_memory.png", {.depth = 1, .color = bg::ColorBy::kMemory});
  bg::draw(graph, stem + "_netron.dot", {.flat = true});
  bg::draw(graph, stem + "_explorer.json");

  const bg::Profile profile = traced.profile(x);
  std::cout << profile << '\n';
  profile.save(stem + "_profile.json");
  bg::draw(graph, stem + "_time.png", {.depth = 1, .profile = profile});
  bg::draw(graph, stem + "_time.svg", {.profile = profile});
  bg::draw(graph, stem + ".html", {.profile = profile});
}

void draw_timelines(const fs::path& folder) {
  const models::Gpt2 model(
      models::Gpt2Config{.vocabulary = 256, .width = 256, .layers = 4, .heads = 4});
  const auto net = bg::wrap(model);
  const auto loss = [](models::Gpt2Impl& gpt, const torch::Tensor& x) {
    return torch::cross_entropy_loss(gpt.forward(x).flatten(0, 1), x.flatten());
  };
  const torch::Tensor tokens = torch::randint(256, {16, 128}, torch::kLong);
  net["h.0"].config().activation_checkpointing(true);

  const auto traced = net.trace_with(loss, tokens.slice(0, 0, 2));  // One micro-batch.
  traced.balance_stages(4);
  bg::draw(traced.timeline({.micro_batches = 8}), folder / "timeline_planned.svg");

  traced.balance_stages(2);
  const auto pipeline = net.pipeline(loss, {.micro_batches = 8, .timeline = true});
  for (int step = 0; step < 3; ++step) pipeline.step(tokens);
  bg::draw(pipeline.timeline(), folder / "timeline_measured.svg");
  bg::draw(pipeline.timeline(), folder / "timeline_measured.json");
}

}  // namespace

int main(int argc, char** argv) try {
  const fs::path folder = fs::absolute(argc > 1 ? argv[1] : "out/pictures");
  draw_graph(bg::wrap(models::resnet50()), torch::randn({1, 3, 224, 224}), folder / "resnet50");
  draw_graph(bg::wrap(models::UNet()), torch::randn({1, 3, 128, 128}), folder / "unet");

  const auto gpt = bg::wrap(models::Gpt2());
  gpt["h.6"].config().stage_id(1);
  for (auto&& layer : gpt["h"].children()) layer.config().activation_checkpointing(true);
  draw_graph(gpt, torch::randint(50257, {1, 128}, torch::kLong), folder / "gpt2");

  draw_timelines(folder);
  std::cout << "The pictures are in " << folder.string() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
