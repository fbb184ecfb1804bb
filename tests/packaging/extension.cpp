// A Python extension's use of blockgraph, for beside_python.py.
#include <blockgraph/blockgraph.h>
#include <torch/library.h>

#include "models/gpt2.h"
#include "models/resnet.h"

namespace {

namespace bg = blockgraph;

/// The output and the gradients of a step through `forward`.
template <class Model, class Config, class Forward>
std::vector<at::Tensor> step_of(const Config& config, Forward forward) {
  torch::manual_seed(0);
  const Model model(config);
  std::vector<at::Tensor> results{forward(model)};
  results[0].square().sum().backward();
  for (const at::Tensor& parameter : model->parameters()) results.push_back(parameter.grad());
  return results;
}

/// A step of a ResNet and one of a GPT with dropout: eager, or traced and checkpointed.
std::vector<at::Tensor> steps(const at::Tensor& images, const at::Tensor& tokens, bool traced) {
  const auto on = [traced](const at::Tensor& x) {
    return [&x, traced](auto model) {
      if (!traced) return model->forward(x);
      const auto net = bg::wrap(model);
      for (const bg::Block& child : net.children()) child.config().activation_checkpointing(true);
      return net.trace(bg::lazy_tensor(x.sizes(), x.options()))(x);
    };
  };
  std::vector<at::Tensor> results = step_of<models::ResNet>(
      models::ResNetConfig{.bottleneck = false, .depths = {1, 1, 1, 1}, .classes = 10}, on(images));
  const std::vector<at::Tensor> more = step_of<models::Gpt2>(
      models::Gpt2Config{.vocabulary = 64, .context = 16, .width = 32, .layers = 2, .heads = 2},
      on(tokens));
  results.insert(results.end(), more.begin(), more.end());
  return results;
}

}  // namespace

#pragma GCC diagnostic ignored "-Wpedantic"  // The macro uses __COUNTER__.
TORCH_LIBRARY(extension, library) { library.def("steps", &steps); }
