#pragma once

#include <torch/torch.h>

namespace bench {

struct TinyLayerImpl : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return (x * gain).tanh(); }
  torch::Tensor gain = register_parameter("gain", torch::ones(4));
};
TORCH_MODULE(TinyLayer);

/// A model of that many ops on four floats, with a module for every two.
inline torch::nn::Sequential tiny_ops(int ops) {
  torch::nn::Sequential model;
  for (int i = 0; i < ops / 2; ++i) model->push_back(TinyLayer());
  return model;
}

}  // namespace bench
