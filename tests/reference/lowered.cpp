// Saves what ResNet-18 or MiniLM answers in each precision, for lowered.py. The first 16 inputs are
// the samples for precision_to_fit. usage: lowered resnet18|minilm WEIGHTS INPUT.safetensors
// OUTPUT.safetensors

#include <blockgraph/blockgraph.h>

#include <iostream>
#include <span>

#include "models/bert.h"
#include "models/resnet.h"

namespace bg = blockgraph;
using torch::Tensor;

namespace {

template <class Model>
void save_answers(Model model, const Tensor& input, std::span<char*> paths) {
  model->eval();
  const auto net = bg::wrap(model);
  bg::load_weights(net, paths[0],
                   {.map_key = [](const std::string& key) -> std::optional<bg::KeyMapping> {
                     if (key.starts_with("pooler.") || key.ends_with("position_ids"))
                       return std::nullopt;
                     return bg::KeyMapping{key};
                   }});
  const auto given = std::make_shared<torch::nn::Module>();
  given->register_buffer("input", input);
  bg::load_weights(bg::wrap(given), paths[1]);

  const auto fast = bg::optimize_for_inference(net);
  const auto answers = std::make_shared<torch::nn::Module>();
  const auto answer = [&](const char* name) {
    std::vector<Tensor> parts;
    for (const Tensor& batch : input.split(16)) parts.push_back(fast(batch));
    answers->register_buffer(name, torch::cat(parts));
  };
  answer("float32");
  net.config().precision(torch::kBFloat16);
  answer("bfloat16");
  net.config().precision(torch::kInt8);
  answer("int8");
  std::cout << fast.precision_to_fit(torch::kInt8, 0.02, input.narrow(0, 0, 16));
  answer("fitted");
  bg::save_weights(bg::wrap(answers), paths[2]);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (argc != 5) throw std::invalid_argument("usage: lowered resnet18|minilm WEIGHTS INPUT OUTPUT");
  if (arguments[1] == std::string_view("minilm")) {
    save_answers(models::Bert(), torch::empty({256, 32}, torch::kLong), arguments.subspan(2));
  } else {
    save_answers(models::resnet18(), torch::empty({256, 3, 224, 224}), arguments.subspan(2));
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
