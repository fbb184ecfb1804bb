// Constructs, stages, summarises and draws LLaMA 2 at 7B and 70B with no memory for the weights.
// usage: llama [FOLDER]

#include "models/llama.h"

#include <blockgraph/blockgraph.h>

#include <filesystem>
#include <iostream>

namespace bg = blockgraph;

namespace {

void plan(const models::LlamaConfig& config, int stages, const std::filesystem::path& picture) {
  const auto model = bg::defer([&] {
    models::Llama llama(config);
    llama->to(torch::kBFloat16);
    return llama;
  });
  const auto net = bg::wrap(model);
  net["model.layers"].config().activation_checkpointing(true);

  const auto traced = net.trace(bg::lazy_tensor({1, 4096}, torch::kLong));  // One micro-batch.
  const bg::StageReport report = traced.balance_stages(stages, {.micro_batches = 4 * stages});
  std::cout << traced.summary(2) << '\n' << report;
  bg::draw(traced.graph(), picture);
  std::cout << "Drew " << picture.string() << "\n\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const auto folder = std::filesystem::absolute(argc > 1 ? argv[1] : "out");
  plan(models::llama_7b(), 4, folder / "llama_7b.html");
  plan(models::llama_70b(), 8, folder / "llama_70b.html");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
