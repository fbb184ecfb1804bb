// Draws a backward graph and, given the public ResNet-18 weights, that model's activations.
// usage: inspect OUT [WEIGHTS PHOTO.png...]

#include <blockgraph/blockgraph.h>

#include <iostream>
#include <span>

#include "models/resnet.h"
#include "read_png.h"

namespace bg = blockgraph;
namespace fs = std::filesystem;
namespace nn = torch::nn;

namespace {

void show_backward(const fs::path& out) {
  nn::Sequential model({{"conv", nn::Conv2d(3, 8, 3)},
                        {"act", nn::ReLU()},
                        {"flat", nn::Flatten()},
                        {"fc", nn::Linear(288, 10)}});
  const torch::Tensor images = torch::randn({4, 3, 8, 8});
  const torch::Tensor loss = model->forward(images).square().mean();
  bg::draw_backward(loss, out / "backward.png",
                    {.model = bg::wrap(model),
                     .names = {{"images", images}, {"loss", loss}},
                     .saved = true,
                     .attributes = true});
  std::cout << (out / "backward.png").string() << '\n';
}

/// The middle square at 224×224, with ImageNet's mean and deviation taken out.
torch::Tensor load_photo(const fs::path& file) {
  torch::Tensor photo = read_png(file).permute({2, 0, 1}) / 255.0;
  const int64_t side = std::min(photo.size(1), photo.size(2));
  for (const int dim : {1, 2}) photo = photo.narrow(dim, (photo.size(dim) - side) / 2, side);
  return (torch::adaptive_avg_pool2d(photo, {224, 224}) -
          torch::tensor({0.485, 0.456, 0.406}).view({3, 1, 1})) /
         torch::tensor({0.229, 0.224, 0.225}).view({3, 1, 1});
}

void show_activations(const fs::path& out, const fs::path& weights, std::span<char*> files) {
  std::vector<torch::Tensor> photos;
  for (const char* file : files) photos.push_back(load_photo(file));
  const torch::Tensor batch = torch::stack(photos);
  auto model = bg::defer([] { return models::resnet18(); });
  model->eval();
  const auto net = bg::wrap(model);
  bg::load_weights(net, weights);

  const auto traced = net.trace(batch);
  const bg::Value features = bg::outputs_of(traced.graph(), "layer4")[0];
  const auto add_mean = [&](const bg::Value& value, const torch::Tensor& maps) {
    using Rows = bg::ActivationOptions::Rows;
    return value == features ? Rows{{"mean of layer4", maps.mean(1)}} : Rows{};
  };
  const bg::ActivationOptions options{.blocks = {"maxpool", "layer2", "layer4", "avgpool", "fc"},
                                      .depth = 0,
                                      .more_rows = add_mean,
                                      .width = 1030};
  for (const fs::path& path : traced.draw_activations(out / "activations.png", options, batch))
    std::cout << path.string() << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (argc < 2 || argc == 3) {
    std::cerr << "usage: inspect OUT [WEIGHTS PHOTO.png...]\n";
    return 2;
  }
  show_backward(arguments[1]);
  if (argc > 3) show_activations(arguments[1], arguments[2], arguments.subspan(3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
