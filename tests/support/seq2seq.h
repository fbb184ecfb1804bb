#pragma once

// An encoder-decoder in the manner of Whisper and BART, with several ways to keep its caches.

#include <torch/torch.h>

#include <tuple>
#include <vector>

namespace seq2seq {

namespace nn = torch::nn;
using torch::Tensor;
using Tensors = std::vector<Tensor>;

inline constexpr int64_t kWidth = 16, kHeads = 2;

inline Tensor split_heads(const Tensor& x) { return x.unflatten(2, {kHeads, -1}).transpose(1, 2); }

/// The keys, or the values, of three tokens for each layer.
inline Tensors caches(size_t layers = 6) {
  Tensors all(layers);
  for (Tensor& cache : all) cache = torch::zeros({1, kHeads, 3, kWidth / kHeads});
  return all;
}

struct Attention : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& keys, const Tensor& values) {
    const Tensor mixed = torch::scaled_dot_product_attention(split_heads(q_proj(x)), keys, values);
    return out_proj(mixed.transpose(1, 2).flatten(2));
  }
  nn::Linear q_proj = register_module("q_proj", nn::Linear(kWidth, kWidth));
  nn::Linear k_proj = register_module("k_proj", nn::Linear(kWidth, kWidth));
  nn::Linear v_proj = register_module("v_proj", nn::Linear(kWidth, kWidth));
  nn::Linear out_proj = register_module("out_proj", nn::Linear(kWidth, kWidth));
};

struct Layer : nn::Module {
  explicit Layer(bool decodes) {
    if (decodes) cross = register_module("cross", std::make_shared<Attention>());
  }
  Tensor encode(Tensor x) {
    const Tensor normed = norm(x);
    const Tensor keys = split_heads(attn->k_proj(normed));
    const Tensor values = split_heads(attn->v_proj(normed));
    x = x + attn->forward(normed, keys, values);
    return x + mlp->forward(x);
  }
  /// With `position` below zero the caches grow, and otherwise they are written at that position.
  Tensor forward(Tensor x, Tensor& keys, Tensor& values, const Tensor& cross_keys,
                 const Tensor& cross_values, int64_t position = -1) {
    const Tensor normed = norm(x);
    const auto store = [&](Tensor& cache, const Tensor& news) {
      if (position < 0) {
        cache = torch::cat({cache, news}, 2);
      } else {
        cache.narrow(2, position, 1).copy_(news);
      }
    };
    store(keys, split_heads(attn->k_proj(normed)));
    store(values, split_heads(attn->v_proj(normed)));
    x = x + attn->forward(normed, keys, values);
    x = x + cross->forward(x, cross_keys, cross_values);
    return x + mlp->forward(x);
  }
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  std::shared_ptr<Attention> attn = register_module("attn", std::make_shared<Attention>());
  std::shared_ptr<Attention> cross;
  nn::Sequential mlp = register_module(
      "mlp", nn::Sequential(nn::Linear(kWidth, 32), nn::GELU(), nn::Linear(32, kWidth)));
};

struct Stack : nn::Module {
  Stack(int depth, bool decodes) {
    for (int i = 0; i < depth; ++i) list->push_back(layers.emplace_back(new Layer(decodes)));
  }
  nn::Embedding embed = register_module("embed", nn::Embedding(50, kWidth));
  nn::ModuleList list = register_module("layers", nn::ModuleList());
  std::vector<std::shared_ptr<Layer>> layers;
};

struct Encoder : Stack {
  explicit Encoder(int depth) : Stack(depth, /*decodes=*/false) {}
  Tensor forward(const Tensor& tokens) {
    Tensor x = embed(tokens);
    for (const auto& layer : layers) x = layer->encode(x);
    return x;
  }
};

struct Decoder : Stack {
  explicit Decoder(int depth) : Stack(depth, /*decodes=*/true) {}

  /// Calls two parts of each layer, and no layer itself.
  std::pair<Tensors, Tensors> project(const Tensor& memory) {
    Tensors keys;
    Tensors values;
    for (const auto& layer : layers) {
      keys.push_back(split_heads(layer->cross->k_proj(memory)));
      values.push_back(split_heads(layer->cross->v_proj(memory)));
    }
    return {keys, values};
  }
  /// Each layer has tensors of its own for its caches.
  Tensor forward(const Tensor& tokens, const Tensor& memory, Tensors& keys, Tensors& values) {
    const auto [cross_keys, cross_values] = project(memory);
    Tensor x = embed(tokens);
    for (size_t i = 0; i < layers.size(); ++i)
      x = layers[i]->forward(x, keys[i], values[i], cross_keys[i], cross_values[i]);
    return x;
  }
  /// One tensor holds the caches of all layers, and is written in place.
  Tensor in_place(const Tensor& tokens, const Tensor& memory, const Tensor& cache) {
    const auto [cross_keys, cross_values] = project(memory);
    Tensor x = embed(tokens);
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      Tensor keys = cache[i][0];
      Tensor values = cache[i][1];
      x = layers[i]->forward(x, keys, values, cross_keys[i], cross_values[i], /*position=*/3);
    }
    return x;
  }
};

struct Model : nn::Module {
  explicit Model(int depth = 6)
      : encoder(register_module("encoder", std::make_shared<Encoder>(depth))),
        decoder(register_module("decoder", std::make_shared<Decoder>(depth))) {}

  std::tuple<Tensor, Tensors, Tensors> forward(const Tensor& source, const Tensor& tokens,
                                               Tensors keys, Tensors values) {
    const Tensor x = decoder->forward(tokens, encoder->forward(source), keys, values);
    return {head(x), keys, values};
  }
  std::shared_ptr<Encoder> encoder;
  std::shared_ptr<Decoder> decoder;
  nn::Linear head = register_module("head", nn::Linear(kWidth, 50));
};

}  // namespace seq2seq
