// Saves what a hook on each block of GPT-2 or ResNet-18 gets, for hooks.py to compare with
// Python's. usage: hooked gpt2|resnet18 WEIGHTS INPUT.safetensors OUTPUT.safetensors

#include <blockgraph/blockgraph.h>

#include <iostream>
#include <span>

#include "gpt2_keys.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace bg = blockgraph;
using torch::Tensor;

namespace {

template <class Model>
void save_hooked(Model model, const bg::LoadOptions& options, const Tensor& input,
                 std::span<char*> paths) {
  model->eval();
  const auto net = bg::wrap(model);
  bg::load_weights(net, paths[0], options);
  const auto given = std::make_shared<torch::nn::Module>();
  given->register_buffer("input", input);
  bg::load_weights(bg::wrap(given), paths[1]);

  const auto seen = std::make_shared<torch::nn::Module>();
  const auto keep = [&](const char* side) {
    return [&seen, side](const bg::HookCall& call, const Tensor& tensor) {
      std::string key =
          c10::str(side, ' ', call.number(), ' ', call.index(), ' ', call.block().path());
      std::ranges::replace(key, '.', '/');
      seen->register_buffer(key, tensor.clone());
      return tensor;
    };
  };
  for (const bg::Block& block : net.modules()) {
    if (block.class_name() == "ModuleList") continue;
    block.register_forward_pre_hook(keep("input"));
    block.register_forward_hook(keep("output"));
  }
  const torch::NoGradGuard no_grad;
  net(input);
  bg::save_weights(bg::wrap(seen), paths[2]);
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 5, "usage: hooked gpt2|resnet18 WEIGHTS INPUT OUTPUT");
  const auto paths = std::span(argv, argc).subspan(2);
  if (argv[1] == std::string_view("gpt2")) {
    save_hooked(bg::defer([] { return models::Gpt2(models::Gpt2Config{.layers = 6}); }),
                {.map_key = map_gpt2_key, .prefix = "transformer."},
                torch::zeros({2, 16}, torch::kLong), paths);
  } else {
    save_hooked(bg::defer([] { return models::resnet18(); }), {}, torch::zeros({1, 3, 224, 224}),
                paths);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
