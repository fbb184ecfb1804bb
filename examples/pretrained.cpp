// Loads the public GPT-2 or ResNet-18 weights into a deferred model, and runs it. `tune` trains
// GPT-2 for a few steps instead, and saves it in a folder that transformers opens.

#include <blockgraph/blockgraph.h>

#include <filesystem>
#include <iostream>
#include <span>

#include "gpt2_keys.h"
#include "models/gpt2.h"
#include "models/resnet.h"

namespace bg = blockgraph;

namespace {

constexpr std::string_view kUsage =
    "usage: pretrained gpt2|resnet18 FOLDER [INPUT.safetensors OUTPUT.safetensors]\n"
    "       pretrained tune GPT2_FOLDER NEW_FOLDER\n";

void show_bar(const bg::Progress& progress) {
  constexpr int64_t kWidth = 40;
  static int64_t shown = -1;
  const int64_t filled = kWidth * progress.bytes_done / progress.bytes_total;
  if (std::exchange(shown, filled) == filled) return;
  std::cerr << "\r[" << std::string(filled, '#') << std::string(kWidth - filled, ' ') << "] "
            << (progress.bytes_done >> 20) << " of " << (progress.bytes_total >> 20) << " MiB"
            << (filled == kWidth ? "\n" : "");
}

/// A module with one buffer, which makes a tensor something to load and save.
bg::Net<torch::nn::Module> holding(const std::string& name, const torch::Tensor& tensor) {
  const auto module = std::make_shared<torch::nn::Module>();
  module->register_buffer(name, tensor);
  return bg::wrap(module);
}

/// `paths` has the weights' folder, and perhaps a file with the input and one for the logits.
template <class Model>
void run(Model model, const bg::LoadOptions& options, const torch::Tensor& input,
         std::span<char*> paths) {
  model->eval();
  const auto net = bg::wrap(model);
  bg::load_weights(net, paths[0], options);
  if (paths.size() == 3) bg::load_weights(holding("input", input), paths[1]);

  const torch::NoGradGuard no_grad;
  const torch::Tensor logits = net(input);
  std::cout << "The first sample's likeliest class or next token: "
            << logits[0].view({-1, logits.size(-1)})[-1].argmax().item<int64_t>() << '\n';
  if (paths.size() == 3) bg::save_weights(holding("logits", logits), paths[2]);
}

/// Teaches GPT-2 some tokens. Beside the weights it saves those and its logits for them.
void tune(const std::filesystem::path& source, const std::filesystem::path& target) {
  auto model = bg::defer([] { return models::Gpt2(); });
  const auto net = bg::wrap(model);
  const bg::LoadOptions options{.map_key = map_gpt2_key, .progress = show_bar};
  bg::load_weights(net, source, options);

  torch::manual_seed(0);
  const torch::Tensor tokens = torch::randint(50257, {2, 32}, torch::kLong);
  torch::optim::SGD optimizer(model->parameters(), 1e-3);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = torch::nn::functional::cross_entropy(
        net(tokens).slice(1, 0, -1).flatten(0, 1), tokens.slice(1, 1).flatten());
    loss.backward();
    optimizer.step();
    std::cout << "The loss at step " << step << ": " << loss.item<float>() << '\n';
  }

  bg::save_weights(net, target / "model.safetensors",
                   {.map_key = bg::inverse_map_key(net, source, options)});
  std::filesystem::copy(source / "config.json", target,
                        std::filesystem::copy_options::skip_existing);
  model->eval();
  const torch::NoGradGuard no_grad;
  bg::save_weights(holding("input", tokens), target / "sample/input.safetensors");
  bg::save_weights(holding("logits", net(tokens)), target / "sample/logits.safetensors");
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  const std::string name = argc == 3 || argc == 5 ? arguments[1] : "";
  if (argc == 4 && arguments[1] == std::string_view("tune")) {
    tune(arguments[2], arguments[3]);
  } else if (name == "gpt2") {
    run(bg::defer([] { return models::Gpt2(); }), {.map_key = map_gpt2_key, .progress = show_bar},
        torch::randint(50257, {2, 64}, torch::kLong), arguments.subspan(2));
  } else if (name == "resnet18") {
    run(bg::defer([] { return models::resnet18(); }), {.progress = show_bar},
        torch::randn({2, 3, 224, 224}), arguments.subspan(2));
  } else {
    std::cerr << kUsage;
    return 2;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
