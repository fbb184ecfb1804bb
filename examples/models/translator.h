#pragma once

// An encoder-decoder transformer (Vaswani et al., 2017), whose decoder keeps a growing cache of
// keys and values.

#include <torch/torch.h>

#include <cmath>
#include <cstdint>
#include <vector>

namespace models {

namespace nn = torch::nn;

struct TranslatorConfig {
  int64_t vocabulary = 1000;
  int64_t width = 64;
  int64_t heads = 4;
  int64_t layers = 2;
  /// The most tokens of a source, and of a target.
  int64_t context = 512;
};

struct TranslatorAttentionImpl : nn::Module {
  explicit TranslatorAttentionImpl(const TranslatorConfig& config) : heads(config.heads) {
    norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({config.width})));
    query = register_module("query", nn::Linear(config.width, config.width));
    key_value = register_module("key_value", nn::Linear(config.width, 2 * config.width));
    out = register_module("out", nn::Linear(config.width, config.width));
  }

  /// Attends to `memory`, or to `x` itself if that is undefined. `cache`, if given, has the keys
  /// and the values so far side by side, as [batch, heads, tokens, 2 * a head's width], and grows.
  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& memory,
                        const torch::Tensor& mask, torch::Tensor* cache = nullptr) {
    const auto split = [&](const torch::Tensor& y) {
      return y.unflatten(2, {heads, -1}).transpose(1, 2);
    };
    const auto normed = norm(x);
    auto both = split(key_value(memory.defined() ? memory : normed));
    if (cache != nullptr) both = *cache = torch::cat({*cache, both}, 2);
    const auto parts = both.chunk(2, 3);
    const auto mixed =
        torch::scaled_dot_product_attention(split(query(normed)), parts[0], parts[1], mask);
    return x + out(mixed.transpose(1, 2).flatten(2));
  }

  int64_t heads;
  nn::LayerNorm norm{nullptr};
  nn::Linear query{nullptr}, key_value{nullptr}, out{nullptr};
};
TORCH_MODULE(TranslatorAttention);

struct TranslatorLayerImpl : nn::Module {
  TranslatorLayerImpl(const TranslatorConfig& config, bool decodes) {
    own = register_module("own", TranslatorAttention(config));
    if (decodes) cross = register_module("cross", TranslatorAttention(config));
    mlp = register_module("mlp",
                          nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({config.width})),
                                         nn::Linear(config.width, 4 * config.width), nn::GELU(),
                                         nn::Linear(4 * config.width, config.width)));
  }

  TranslatorAttention own{nullptr}, cross{nullptr};
  nn::Sequential mlp{nullptr};
};
TORCH_MODULE(TranslatorLayer);

struct TranslatorImpl : nn::Module {
  /// Sources of different lengths are filled up with this token.
  static constexpr int64_t kPadding = 0;

  explicit TranslatorImpl(const TranslatorConfig& settings = {}) : config(settings) {
    embedding = register_module("embedding", nn::Embedding(config.vocabulary, config.width));
    encoder = register_module("encoder", nn::ModuleList());
    decoder = register_module("decoder", nn::ModuleList());
    for (int64_t i = 0; i < config.layers; ++i) {
      encoder->push_back(TranslatorLayer(config, /*decodes=*/false));
      decoder->push_back(TranslatorLayer(config, /*decodes=*/true));
    }
    head = register_module("head", nn::Linear(config.width, config.vocabulary));
  }

  /// Gives the [batch, target length, vocabulary] logits of whole targets.
  torch::Tensor forward(const torch::Tensor& source, const torch::Tensor& target) {
    std::vector<torch::Tensor> cache = empty_cache(source.size(0));
    return decode(source, encode(source), target, cache);
  }

  /// Turns [batch, length] tokens into the [batch, length, width] memory that `decode` reads.
  torch::Tensor encode(const torch::Tensor& source) {
    auto x = embed(source, 0);
    for (const auto& module : *encoder) {
      auto& layer = *module->as<TranslatorLayer>();
      x = layer.own(x, torch::Tensor(), visible(source));
      x = x + layer.mlp->forward(x);
    }
    return x;
  }

  /// Gives the logits of the tokens that follow those in `cache`, and adds them to it.
  torch::Tensor decode(const torch::Tensor& source, const torch::Tensor& memory,
                       const torch::Tensor& tokens, std::vector<torch::Tensor>& cache) {
    const int64_t past = cache.at(0).size(2), total = past + tokens.size(1);
    const auto earlier = torch::arange(total) <= torch::arange(past, total).unsqueeze(1);
    auto x = embed(tokens, past);
    for (size_t i = 0; i < decoder->size(); ++i) {
      auto& layer = *decoder[i]->as<TranslatorLayer>();
      x = layer.own(x, torch::Tensor(), earlier, &cache.at(i));
      x = layer.cross(x, memory, visible(source));
      x = x + layer.mlp->forward(x);
    }
    return head(x);
  }

  std::vector<torch::Tensor> empty_cache(int64_t batch) const {
    std::vector<torch::Tensor> cache(config.layers);
    for (auto& slot : cache)
      slot = torch::zeros({batch, config.heads, 0, 2 * config.width / config.heads});
    return cache;
  }

  static torch::Tensor visible(const torch::Tensor& source) {
    return (source != kPadding).unsqueeze(1).unsqueeze(1);
  }

  /// Adds sines and cosines of the positions, from a table that the first call makes.
  torch::Tensor embed(const torch::Tensor& tokens, int64_t first) {
    if (!positions.defined()) {
      const auto rates = torch::exp(torch::arange(0, config.width, 2) *
                                    (-std::log(1e4) / static_cast<double>(config.width)));
      const auto angles = torch::arange(config.context).unsqueeze(1) * rates;
      positions = torch::cat({angles.sin(), angles.cos()}, 1);
    }
    return embedding(tokens) + positions.narrow(0, first, tokens.size(1));
  }

  TranslatorConfig config;
  nn::Embedding embedding{nullptr};
  nn::ModuleList encoder{nullptr}, decoder{nullptr};
  nn::Linear head{nullptr};
  torch::Tensor positions;
};
TORCH_MODULE(Translator);

}  // namespace models
