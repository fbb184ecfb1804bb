// One measurement a run, for training_peers.py, which has the same layers in Python; or with no
// arguments, predicted against measured memory. usage: training_benchmarks
// [plain|checkpoint|first|program|stage|threads|processes seconds|megabytes]

#include <blockgraph/blockgraph.h>

#include <iostream>

#include "../support/memory.h"
#include "layers.h"
#include "measure.h"
#include "models/gpt2.h"
#include "models/resnet.h"
#include "models/vit.h"

namespace {

namespace bg = blockgraph;
namespace nn = torch::nn;
using bench::Action;
using bench::kMeanSquare;
using bench::transformer_layers;

/// Through net(...), or with "program" through its graph. All but "plain" checkpoint each layer.
Action checkpointing_step(const std::string& mode) {
  const nn::Sequential model = transformer_layers(24);
  const auto net = bg::wrap(model);
  for (const bg::Block& layer : net.children()) {
    if (mode != "plain") layer.config().activation_checkpointing(true);
  }
  const torch::Tensor x = torch::randn({8, 256, 256});
  // The gradients then exist and libtorch is warm, as they are for the other steps.
  if (mode == "first") kMeanSquare(*model.ptr(), x).backward();
  std::optional<bg::Program> program;
  if (mode == "program") program.emplace(net.trace_with(kMeanSquare, x).graph());
  return [=] {
    model.ptr()->zero_grad(/*set_to_none=*/false);
    (program ? (*program)({x})[0] : net.call_with(kMeanSquare, x)).backward();
  };
}

Action pipeline_step(const std::string& mode) {
  const nn::Sequential model = transformer_layers(8);
  const auto net = bg::wrap(model);
  if (mode != "stage") net["4"].config().stage_id(1);
  const auto pipeline = net.pipeline(
      kMeanSquare,
      {.micro_batches = 16, .backend = mode == "processes" ? bg::connect_ranks() : nullptr});
  return [=, x = torch::randn({32, 128, 256})] {
    model.ptr()->zero_grad();
    pipeline.step(x);
  };
}

template <class Model, class Loss>
void compare_memory(const std::string& name, const std::function<Model()>& make, Loss loss,
                    const torch::Tensor& x, const std::vector<std::string>& lists) {
  auto& memory = support::TensorMemory::get();
  const int64_t empty = memory.live();
  const Model model = make();
  const auto net = bg::wrap(model);
  const auto traced = net.trace_with(loss, x);
  const int64_t resting = memory.live() - empty + x.nbytes();
  for (const bool checkpointed : {false, true}) {
    for (const std::string& list : lists) {
      for (const bg::Block& block : net[list].children())
        block.config().activation_checkpointing(checkpointed);
    }
    const double predicted = traced.summary().peak_training_bytes;
    const int64_t measured = resting + memory.peak_of([&] { traced(x).backward(); });
    model.ptr()->zero_grad();
    bench::report(name + (checkpointed ? ", checkpointed" : ""), predicted / measured,
                  c10::str("predicted over the measured ", measured >> 20, " MiB"));
  }
  net.config().fast_kernels(true);
  const int64_t fast = resting + memory.peak_of([&] { traced(x).backward(); });
  bench::report(name + ", checkpointed, fast kernels", static_cast<double>(fast >> 20), "MiB");
}

void compare_memory() {
  compare_memory<nn::Sequential>("24 layers, 8x256", [] { return transformer_layers(24); },
                                 kMeanSquare, torch::randn({8, 256, 256}), {""});
  const auto next_token = [](models::Gpt2Impl& model, const torch::Tensor& x) {
    return torch::cross_entropy_loss(model.forward(x).flatten(0, 1), x.flatten());
  };
  compare_memory<models::Gpt2>("GPT-2 with dropout, 4x256", [] { return models::Gpt2(); },
                               next_token, torch::randint(50257, {4, 256}, torch::kLong), {"h"});
  const torch::Tensor images = torch::randn({8, 3, 224, 224});
  compare_memory<models::ResNet>("ResNet-50, batch 8", [] { return models::resnet50(); },
                                 kMeanSquare, images, {"layer1", "layer2", "layer3", "layer4"});
  compare_memory<models::Vit>("ViT-B/16, batch 8", [] { return models::Vit(); }, kMeanSquare,
                              images, {"blocks"});
}

}  // namespace

int main(int argc, char** argv) try {
  torch::set_num_threads(1);
  if (argc != 3) {
    compare_memory();
    return 0;
  }
  const std::string mode = argv[1];
  const bool pipelined = mode == "stage" || mode == "threads" || mode == "processes";
  const Action step = pipelined ? pipeline_step(mode) : checkpointing_step(mode);
  if (std::string_view(argv[2]) == "seconds") {
    std::cout << (mode == "first" ? bench::milliseconds(step) : bench::medians({step}, 3)[0]) / 1000
              << '\n';
  } else {
    if (mode != "first") step();
    std::cout << bench::peak_megabytes(step) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
