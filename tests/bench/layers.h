#pragma once

#include "models/gpt2.h"

namespace bench {

inline torch::nn::Sequential transformer_layers(int count, int64_t width = 256) {
  torch::manual_seed(0);
  torch::nn::Sequential model;
  for (int i = 0; i < count; ++i)
    model->push_back(
        models::Gpt2Block(models::Gpt2Config{.width = width, .heads = 4, .dropout = 0}));
  return model;
}

inline constexpr auto kMeanSquare = [](auto& model, const torch::Tensor& x) {
  return model.forward(x).square().mean();
};

}  // namespace bench
