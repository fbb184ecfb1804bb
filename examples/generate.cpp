// Continues a prompt greedily with the public SmolLM2-135M-Instruct, and prints the new token ids.
// With a count of 0, it prints the prompt's perplexity.
// usage: generate FOLDER float32|bfloat16|int8 COUNT "TOKEN IDS"

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "models/decoding.h"
#include "token_ids.h"

namespace bg = blockgraph;

int main(int argc, char** argv) try {
  const std::map<std::string, torch::Dtype> dtypes{
      {"float32", torch::kFloat}, {"bfloat16", torch::kBFloat16}, {"int8", torch::kInt8}};
  if (argc != 5 || !dtypes.contains(argv[2]))
    throw std::invalid_argument("usage: generate FOLDER float32|bfloat16|int8 COUNT \"TOKEN IDS\"");
  const int64_t count = std::stoll(argv[3]);
  torch::Tensor tokens = token_ids(argv[4]).unsqueeze(0);

  const auto net = bg::wrap(bg::defer(models::smollm2_135m));
  const auto fast = bg::optimize_for_inference(net, {.weights = dtypes.at(argv[2])});
  // The checkpoint lacks the rotary frequencies, which the constructor computes.
  fast.load_weights(argv[1], {.allow_missing = true});
  bg::materialize(net["model.rotary_emb"]);

  if (count == 0) {
    const auto loss =
        torch::cross_entropy_loss(fast(tokens)[0].slice(0, 0, -1), tokens[0].slice(0, 1));
    std::cout << loss.exp().item<double>();
  }
  constexpr int64_t kEndOfTurn = 2;
  models::KeyCache cache(models::KeyCache::Kind::kIndexed, tokens.size(1) + count);
  for (int64_t i = 0; i < count && (i == 0 || tokens.item<int64_t>() != kEndOfTurn); ++i) {
    tokens = fast.call_with(models::decode, tokens, cache).argmax(1, /*keepdim=*/true);
    std::cout << tokens.item<int64_t>() << ' ' << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
