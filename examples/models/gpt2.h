#pragma once

// GPT-2 (Radford et al., 2019), with the names of Hugging Face's weights. Those store the four
// projections of each layer as [in, out], so they need transposing to fit nn::Linear.

#include <torch/torch.h>

#include <cmath>
#include <cstdint>

namespace models {

namespace nn = torch::nn;

/// The defaults are GPT-2 small.
struct Gpt2Config {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int64_t width = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  double dropout = 0.1;
};

struct Gpt2AttentionImpl : nn::Module {
  explicit Gpt2AttentionImpl(const Gpt2Config& config)
      : heads(config.heads), dropout(config.dropout) {
    c_attn = register_module("c_attn", nn::Linear(config.width, 3 * config.width));
    c_proj = register_module("c_proj", nn::Linear(config.width, config.width));
    resid_dropout = register_module("resid_dropout", nn::Dropout(config.dropout));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    const int64_t batch = x.size(0), length = x.size(1), width = x.size(2);
    auto qkv = c_attn(x).split(width, 2);
    auto q = qkv[0].view({batch, length, heads, width / heads}).transpose(1, 2);
    auto k = qkv[1].view({batch, length, heads, width / heads}).transpose(1, 2);
    auto v = qkv[2].view({batch, length, heads, width / heads}).transpose(1, 2);
    const double p = is_training() ? dropout : 0.0;
    auto y = torch::scaled_dot_product_attention(q, k, v, {}, p, /*is_causal=*/true);
    y = y.transpose(1, 2).reshape({batch, length, width});
    y = c_proj(y);
    return resid_dropout(y);
  }

  int64_t heads;
  double dropout;
  nn::Linear c_attn{nullptr}, c_proj{nullptr};
  nn::Dropout resid_dropout{nullptr};
};
TORCH_MODULE(Gpt2Attention);

struct Gpt2MlpImpl : nn::Module {
  explicit Gpt2MlpImpl(const Gpt2Config& config) {
    c_fc = register_module("c_fc", nn::Linear(config.width, 4 * config.width));
    act = register_module("act", nn::GELU(nn::GELUOptions().approximate("tanh")));
    c_proj = register_module("c_proj", nn::Linear(4 * config.width, config.width));
    dropout = register_module("dropout", nn::Dropout(config.dropout));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = c_fc(x);
    x = act(x);
    x = c_proj(x);
    return dropout(x);
  }

  nn::Linear c_fc{nullptr}, c_proj{nullptr};
  nn::GELU act{nullptr};
  nn::Dropout dropout{nullptr};
};
TORCH_MODULE(Gpt2Mlp);

struct Gpt2BlockImpl : nn::Module {
  explicit Gpt2BlockImpl(const Gpt2Config& config) {
    ln_1 = register_module("ln_1", nn::LayerNorm(nn::LayerNormOptions({config.width})));
    attn = register_module("attn", Gpt2Attention(config));
    ln_2 = register_module("ln_2", nn::LayerNorm(nn::LayerNormOptions({config.width})));
    mlp = register_module("mlp", Gpt2Mlp(config));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = x + attn(ln_1(x));
    x = x + mlp(ln_2(x));
    return x;
  }

  nn::LayerNorm ln_1{nullptr}, ln_2{nullptr};
  Gpt2Attention attn{nullptr};
  Gpt2Mlp mlp{nullptr};
};
TORCH_MODULE(Gpt2Block);

struct Gpt2Impl : nn::Module {
  explicit Gpt2Impl(const Gpt2Config& config = {}) {
    wte = register_module("wte", nn::Embedding(config.vocabulary, config.width));
    wpe = register_module("wpe", nn::Embedding(config.context, config.width));
    drop = register_module("drop", nn::Dropout(config.dropout));
    h = register_module("h", nn::ModuleList());
    for (int64_t i = 0; i < config.layers; ++i) h->push_back(Gpt2Block(config));
    ln_f = register_module("ln_f", nn::LayerNorm(nn::LayerNormOptions({config.width})));

    // Each layer adds two projections to the residual stream, whose variance should not grow.
    const double residual_std = 0.02 / std::sqrt(2.0 * static_cast<double>(config.layers));
    for (const auto& item : named_modules("", /*include_self=*/false)) {
      if (auto* linear = item.value()->as<nn::Linear>()) {
        nn::init::normal_(linear->weight, 0, item.key().ends_with("c_proj") ? residual_std : 0.02);
        nn::init::zeros_(linear->bias);
      } else if (auto* embedding = item.value()->as<nn::Embedding>()) {
        nn::init::normal_(embedding->weight, 0, 0.02);
      }
    }
  }

  /// [batch, length] token ids to [batch, length, vocabulary] logits.
  torch::Tensor forward(const torch::Tensor& tokens) {
    auto positions = torch::arange(tokens.size(1), tokens.options());
    auto x = wte(tokens);
    x = x + wpe(positions);
    x = drop(x);
    for (const auto& block : *h) {
      x = block->as<Gpt2Block>()->forward(x);
    }
    x = ln_f(x);
    return torch::linear(x, wte->weight);
  }

  nn::Embedding wte{nullptr}, wpe{nullptr};
  nn::Dropout drop{nullptr};
  nn::ModuleList h{nullptr};
  nn::LayerNorm ln_f{nullptr};
};
TORCH_MODULE(Gpt2);

}  // namespace models
