// Constructs, stages, summarises and draws LLaMA 2 at 7B and 70B with no memory for the weights.
// Then plans the training of the 70B and the 405B model on many GPUs.
// usage: llama [FOLDER]

#include "models/llama.h"

#include <blockgraph/blockgraph.h>

#include <filesystem>
#include <iostream>

namespace bg = blockgraph;

namespace {

bg::Net<models::LlamaImpl> deferred(const models::LlamaConfig& config) {
  return bg::wrap(bg::defer([&] {
    models::Llama llama(config);
    llama->to(torch::kBFloat16);
    return llama;
  }));
}

void cut(const models::LlamaConfig& config, int stages, const std::filesystem::path& picture) {
  const auto net = deferred(config);
  net["model.layers"].config().activation_checkpointing(true);

  const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));  // One micro-batch.
  const bg::StageReport report = traced.balance_stages(stages, {.micro_batches = 4 * stages});
  std::cout << traced.summary(2) << '\n' << report;
  bg::draw(traced.graph(), picture);
  std::cout << "Drew " << picture.string() << "\n\n";
}

/// A step has four million tokens, and tensors may take 70 GiB of each GPU.
void plan(std::string_view name, const models::LlamaConfig& config, int devices) {
  const auto traced = deferred(config).trace(bg::lazy_tensor({1, 4096}, torch::kLong));
  std::cout << name << " on " << devices << " devices\n"
            << traced.plan_training(
                   {.devices = devices, .device_bytes = int64_t{70} << 30, .micro_batches = 1024})
            << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const auto folder = std::filesystem::absolute(argc > 1 ? argv[1] : "out");
  cut(models::llama_7b(), 4, folder / "llama_7b.html");
  cut(models::llama_70b(), 8, folder / "llama_70b.html");
  plan("70B", models::llama_70b(), 64);
  plan("405B", models::llama_405b(), 1024);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
