// Teaches an unedited distilgpt2 one sentence by LoRA (Hu et al., 2021). Hooks add the adapters
// while it trains. Those are saved, loaded into another copy of the model, baked into its weights
// and served.

#include <blockgraph/blockgraph.h>

#include <iostream>
#include <span>

#include "gpt2_keys.h"
#include "models/gpt2.h"
#include "token_ids.h"

namespace bg = blockgraph;
using torch::Tensor;

namespace {

using Net = bg::Net<models::Gpt2Impl>;
constexpr int64_t kRank = 8;
constexpr int kSteps = 30;
constexpr int64_t kPrompt = 3;

Net load_frozen(const std::filesystem::path& folder) {
  auto model = bg::defer([] { return models::Gpt2(models::Gpt2Config{.layers = 6}); });
  model->eval();
  Net net = bg::wrap(model);
  bg::load_weights(net, folder, {.map_key = map_gpt2_key, .prefix = "transformer."});
  for (const Tensor& parameter : model->parameters()) parameter.requires_grad_(false);
  return net;
}

struct Adapter {
  bg::Block layer;
  Tensor down, up;
};

/// Gives the first projection of each attention two small matrices, whose product starts at zero.
std::vector<Adapter> add_adapters(const Net& net) {
  std::vector<Adapter> adapters;
  for (const bg::Block& block : net["h"].children()) {
    const bg::Block layer = block["attn.c_attn"];
    const Tensor weight = layer["weight"].origin().tensor;
    adapters.push_back(
        {layer, layer.register_parameter("down", torch::randn({kRank, weight.size(1)}) / 16),
         layer.register_parameter("up", torch::zeros({weight.size(0), kRank}))});
  }
  return adapters;
}

/// Returns the logits after training.
Tensor train(const Net& net, const Tensor& tokens, const std::filesystem::path& file) {
  std::vector<Tensor> trained;
  for (const Adapter& adapter : add_adapters(net)) {
    adapter.layer.register_forward_hook(
        [down = adapter.down, up = adapter.up](const bg::HookCall& call, const Tensor& output) {
          return output + torch::linear(torch::linear(call.inputs()[0], down), up);
        });
    trained.insert(trained.end(), {adapter.down, adapter.up});
  }
  torch::optim::AdamW optimizer(trained, 3e-3);
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    const Tensor loss =
        torch::cross_entropy_loss(net(tokens)[0].slice(0, 0, -1), tokens[0].slice(0, 1));
    loss.backward();
    optimizer.step();
    if (step % 10 == 0 || step + 1 == kSteps)
      std::cout << "loss " << step << ' ' << loss.item<float>() << '\n';
  }
  bg::save_weights(net, file, {.filter = [](const bg::Block& tensor) {
                     return tensor.origin().tensor.requires_grad();
                   }});
  return net(tokens).detach();
}

/// A builder says what the adapters do to the weights, and baking leaves a plain model.
void bake(const Net& net, const std::filesystem::path& file) {
  for (const Adapter& adapter : add_adapters(net)) {
    adapter.layer["weight"].set_lazy_origin_builder(
        [down = adapter.down, up = adapter.up](const Tensor& weight) {
          return weight + up.mm(down);
        });
  }
  bg::load_weights(net, file, {.allow_missing = true});
  net.bake_builders();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  const Tensor tokens = argc == 4 ? token_ids(arguments[3]).unsqueeze(0) : Tensor();
  if (!tokens.defined() || tokens.size(1) <= kPrompt) {
    std::cerr << "usage: lora DISTILGPT2_FOLDER ADAPTERS.safetensors \"FOUR OR MORE TOKEN IDS\"\n";
    return 2;
  }
  torch::manual_seed(0);
  const Tensor trained = train(load_frozen(arguments[1]), tokens, arguments[2]);

  const Net net = load_frozen(arguments[1]);
  bake(net, arguments[2]);
  const auto fast = bg::optimize_for_inference(net);
  std::cout << "difference "
            << ((fast(tokens) - trained).abs().max() / trained.abs().max()).item<float>()
            << "\ntokens";
  Tensor text = tokens.slice(1, 0, kPrompt);
  while (text.size(1) < tokens.size(1))
    text = torch::cat({text, fast(text).slice(1, -1).argmax(-1)}, 1);
  for (int64_t i = 0; i < text.size(1); ++i) std::cout << ' ' << text[0][i].item<int64_t>();
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
