// Draws a small mixture of experts, and trains it with checkpointing beside an eager twin.
// usage: moe [OUT]
//
// Under torchrun it trains on sharded replicas, each of which routes its own tokens. It saves to
// OUT/moe_run every ten steps, and resumes from there:
//
//   torchrun --no-python --nproc-per-node 2 --max-restarts 3 moe out

#include "models/moe.h"

#include <ATen/CPUGeneratorImpl.h>
#include <blockgraph/blockgraph.h>

#include <algorithm>
#include <iostream>

namespace bg = blockgraph;

namespace {

constexpr int64_t kTokens = 250;
constexpr int kSteps = 60;
constexpr int kStepsOnReplicas = 150;
constexpr models::MoeConfig kConfig{.layers = 2};

torch::Tensor loss_of(models::MoeImpl& model, const torch::Tensor& x, const torch::Tensor& y) {
  return torch::cross_entropy_loss(model.forward(x), y);
}

models::Moe make_model() {
  torch::manual_seed(0);
  return models::Moe(kConfig);
}

/// Returns tokens, and as their labels which of the first features is the largest.
std::pair<torch::Tensor, torch::Tensor> draw_batch(std::optional<at::Generator> generator = {}) {
  const torch::Tensor x = torch::randn({kTokens, kConfig.features}, std::move(generator));
  return {x, x.slice(1, 0, kConfig.classes).argmax(1)};
}

/// Returns the losses, and then the parameters.
template <class Loss>
std::vector<torch::Tensor> train(const models::Moe& model, Loss loss) {
  torch::manual_seed(1);
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);
  std::vector<torch::Tensor> history;
  for (int step = 0; step < kSteps; ++step) {
    const auto [x, y] = draw_batch();
    optimizer.zero_grad();
    history.push_back(loss(x, y));
    history.back().backward();
    optimizer.step();
  }
  for (const torch::Tensor& parameter : model->parameters()) history.push_back(parameter);
  return history;
}

/// Returns whether the trained model, once gathered, has the loss that the replicas report for it.
bool train_on_replicas(const std::filesystem::path& folder) {
  const auto backend = bg::connect_ranks();
  const int rank = backend->getRank();
  const int replicas = backend->getSize();
  models::Moe model = make_model();
  const auto net = bg::wrap(model);
  net.config().sharded(true);
  net["layers"].config().activation_checkpointing(true);
  const auto pipeline = net.pipeline(loss_of, {.backend = backend, .replicas = replicas});
  const auto share = [&](const torch::Tensor& whole) { return whole.tensor_split(replicas)[rank]; };
  const auto [test_x, test_y] = draw_batch(at::detail::createCPUGenerator(0));
  pipeline.prepare(share(test_x), share(test_y));
  torch::optim::AdamW optimizer(pipeline.parameters(), 3e-3);
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/50, /*gamma=*/0.5);
  const bg::TrainingState state{.optimizers = {optimizer}, .schedulers = {scheduler}};

  int64_t step = bg::has_checkpoint(folder) ? pipeline.load(folder, state).at("step").toInt() : 0;
  if (rank == 0 && step > 0) std::cout << "Resuming after step " << step << ".\n" << std::flush;
  while (++step <= kStepsOnReplicas) {
    const auto [x, y] = draw_batch(at::detail::createCPUGenerator(step));
    optimizer.zero_grad();
    pipeline.step(share(x), share(y));
    optimizer.step();
    scheduler.step();
    if (step % 10 == 0) pipeline.save(folder, state, {{"step", step}});
  }

  model->eval();
  const auto reported = pipeline.forward(share(test_x), share(test_y)).item<double>();
  const bg::Gathered whole = pipeline.gather();
  const auto eager = loss_of(*model, test_x, test_y).item<double>();
  if (rank == 0) {
    std::cout << "Test loss: " << reported << " on " << replicas << " sharded replicas, and "
              << eager << " in eager once gathered.\n";
  }
  return std::abs(reported - eager) < 1e-5;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::filesystem::path out = argc > 1 ? argv[1] : "out";
  if (std::getenv("RANK") != nullptr) return train_on_replicas(out / "moe_run") ? 0 : 1;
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
