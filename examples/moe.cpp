// Draws a small mixture of experts, and trains it with checkpointing beside an eager twin.
// usage: moe [OUT]

#include "models/moe.h"

#include <blockgraph/blockgraph.h>

#include <algorithm>
#include <iostream>

namespace bg = blockgraph;

namespace {

constexpr int64_t kTokens = 250;
constexpr int kSteps = 60;
constexpr models::MoeConfig kConfig{.layers = 2};

torch::Tensor loss_of(models::MoeImpl& model, const torch::Tensor& x, const torch::Tensor& y) {
  return torch::cross_entropy_loss(model.forward(x), y);
}

models::Moe make_model() {
  torch::manual_seed(0);
  return models::Moe(kConfig);
}

/// Learns which of the first features is the largest. Returns the losses, then the parameters.
template <class Loss>
std::vector<torch::Tensor> train(const models::Moe& model, Loss loss) {
  torch::manual_seed(1);
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);
  std::vector<torch::Tensor> history;
  for (int step = 0; step < kSteps; ++step) {
    const torch::Tensor x = torch::randn({kTokens, kConfig.features});
    optimizer.zero_grad();
    history.push_back(loss(x, x.slice(1, 0, kConfig.classes).argmax(1)));
    history.back().backward();
    optimizer.step();
  }
  for (const torch::Tensor& parameter : model->parameters()) history.push_back(parameter);
  return history;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::filesystem::path out = argc > 1 ? argv[1] : "out";
  const models::Moe model = make_model();
  const auto net = bg::wrap(model);
  net["layers"].config().activation_checkpointing(true);

  // The routing depends on values, so this trace takes a real input.
  const auto traced = net.trace(torch::randn({kTokens, kConfig.features}));
  std::cout << traced.summary(4);
  for (const char* file : {"moe.html", "moe.png"}) {
    bg::draw(traced.graph(), out / file, {.depth = 4});
    std::cout << (out / file).string() << '\n';
  }

  // Each batch is routed in its own way, which net follows by running forward.
  const auto ours =
      train(model, [&](const auto& x, const auto& y) { return net.call_with(loss_of, x, y); });
  models::Moe twin = make_model();
  const auto eager =
      train(twin, [&](const auto& x, const auto& y) { return loss_of(*twin, x, y); });
  const bool same = std::ranges::equal(ours, eager, &torch::Tensor::equal);
  std::cout << "Loss: " << ours.front().item<float>() << " at first, and "
            << ours[kSteps - 1].item<float>() << " after " << kSteps << " checkpointed steps.\n"
            << (same ? "Every loss and parameter is bit-equal to eager.\n" : "Eager differs.\n");
  return same ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
