#pragma once

// A sparsely gated mixture of experts (Shazeer et al., 2017). Each token goes to its two best
// experts, so how many rows an expert gets, and whether it runs at all, depends on the values.

#include <torch/torch.h>

#include <cstdint>

namespace models {

namespace nn = torch::nn;

struct MoeConfig {
  int64_t features = 16;
  int64_t width = 64;
  int64_t layers = 4;
  int64_t experts = 4;
  int64_t classes = 8;
  double dropout = 0.1;
};

struct ExpertImpl : nn::Module {
  explicit ExpertImpl(const MoeConfig& config) {
    up = register_module("up", nn::Linear(config.width, 4 * config.width));
    drop = register_module("drop", nn::Dropout(config.dropout));
    down = register_module("down", nn::Linear(4 * config.width, config.width));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    auto hidden = torch::gelu(up(x));
    return down(drop(hidden));
  }

  nn::Linear up{nullptr}, down{nullptr};
  nn::Dropout drop{nullptr};
};
TORCH_MODULE(Expert);

struct MoeLayerImpl : nn::Module {
  explicit MoeLayerImpl(const MoeConfig& config) {
    norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({config.width})));
    router = register_module("router", nn::Linear(config.width, config.experts));
    experts = register_module("experts", nn::ModuleList());
    for (int64_t i = 0; i < config.experts; ++i) experts->push_back(Expert(config));
  }

  /// [tokens, width] to the same.
  torch::Tensor forward(const torch::Tensor& x) {
    auto normed = norm(x);
    auto [scores, chosen] = router(normed).topk(2, -1);
    auto gates = scores.softmax(-1);
    auto result = x.clone();
    for (size_t e = 0; e < experts->size(); ++e) {
      auto picks = (chosen == static_cast<int64_t>(e)).nonzero();
      if (picks.size(0) == 0) continue;
      auto rows = picks.select(1, 0);
      auto weights = gates.index({rows, picks.select(1, 1)}).unsqueeze(1);
      auto output = experts[e]->as<Expert>()->forward(normed.index_select(0, rows));
      result.index_add_(0, rows, output * weights);
    }
    return result;
  }

  nn::LayerNorm norm{nullptr};
  nn::Linear router{nullptr};
  nn::ModuleList experts{nullptr};
};
TORCH_MODULE(MoeLayer);

struct MoeImpl : nn::Module {
  explicit MoeImpl(const MoeConfig& config = {}) {
    embed = register_module("embed", nn::Linear(config.features, config.width));
    layers = register_module("layers", nn::ModuleList());
    for (int64_t i = 0; i < config.layers; ++i) layers->push_back(MoeLayer(config));
    head = register_module("head", nn::Linear(config.width, config.classes));
  }

  /// [tokens, features] to [tokens, classes] logits.
  torch::Tensor forward(const torch::Tensor& features) {
    auto x = embed(features);
    for (const auto& layer : *layers) {
      x = layer->as<MoeLayer>()->forward(x);
    }
    return head(x);
  }

  nn::Linear embed{nullptr}, head{nullptr};
  nn::ModuleList layers{nullptr};
};
TORCH_MODULE(Moe);

}  // namespace models
