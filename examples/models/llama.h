#pragma once

// LLaMA 2 (Touvron et al., 2023), with the names of Hugging Face's weights.

#include <torch/torch.h>

#include <cstdint>
#include <utility>

namespace models {

namespace nn = torch::nn;

/// The defaults are the 7B model.
struct LlamaConfig {
  int64_t vocabulary = 32000;
  int64_t width = 4096;
  int64_t mlp_width = 11008;
  int64_t layers = 32;
  int64_t heads = 32;
  /// Fewer than `heads` makes groups of queries share their keys and values.
  int64_t kv_heads = 32;
  double norm_eps = 1e-5;
  double rope_theta = 10000;
};

/// 6,738,415,616 parameters.
inline LlamaConfig llama_7b() { return {}; }

/// 68,976,648,192 parameters.
inline LlamaConfig llama_70b() {
  return {.width = 8192, .mlp_width = 28672, .layers = 80, .heads = 64, .kv_heads = 8};
}

/// 405,853,388,800 parameters.
inline LlamaConfig llama_405b() {
  return {.vocabulary = 128256,
          .width = 16384,
          .mlp_width = 53248,
          .layers = 126,
          .heads = 128,
          .kv_heads = 8};
}

inline nn::Linear llama_linear(int64_t in, int64_t out) {
  return nn::Linear(nn::LinearOptions(in, out).bias(false));
}

struct RMSNormImpl : nn::Module {
  explicit RMSNormImpl(const LlamaConfig& config) : eps(config.norm_eps) {
    weight = register_parameter("weight", torch::ones({config.width}));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    // Squares overflow or lose their small terms in half precision.
    auto y = x.to(torch::kFloat);
    y = y * torch::rsqrt(y.pow(2).mean(-1, /*keepdim=*/true) + eps);
    return weight * y.to(x.scalar_type());
  }

  double eps;
  torch::Tensor weight;
};
TORCH_MODULE(RMSNorm);

struct RotaryEmbeddingImpl : nn::Module {
  explicit RotaryEmbeddingImpl(const LlamaConfig& config) {
    const int64_t head_width = config.width / config.heads;
    auto exponents = torch::arange(0, head_width, 2, torch::kFloat) / head_width;
    inv_freq = register_buffer("inv_freq", torch::pow(config.rope_theta, -exponents));
  }

  /// The cosines and sines for the positions of `x`, each [length, head width].
  std::pair<torch::Tensor, torch::Tensor> forward(const torch::Tensor& x) {
    auto positions = torch::arange(x.size(1), x.options().dtype(torch::kFloat));
    auto angles = torch::outer(positions, inv_freq.to(torch::kFloat));
    angles = torch::cat({angles, angles}, -1);
    auto cos = angles.cos().to(x.scalar_type());
    auto sin = angles.sin().to(x.scalar_type());
    return {cos, sin};
  }

  torch::Tensor inv_freq;
};
TORCH_MODULE(RotaryEmbedding);

inline torch::Tensor apply_rotary(const torch::Tensor& x, const torch::Tensor& cos,
                                  const torch::Tensor& sin) {
  auto halves = x.chunk(2, -1);
  auto turned = torch::cat({-halves[1], halves[0]}, -1) * sin;
  return x * cos + turned;
}

struct LlamaAttentionImpl : nn::Module {
  explicit LlamaAttentionImpl(const LlamaConfig& config) : head_width(config.width / config.heads) {
    q_proj = register_module("q_proj", llama_linear(config.width, config.width));
    k_proj = register_module("k_proj", llama_linear(config.width, config.kv_heads * head_width));
    v_proj = register_module("v_proj", llama_linear(config.width, config.kv_heads * head_width));
    o_proj = register_module("o_proj", llama_linear(config.width, config.width));
  }

  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& cos,
                        const torch::Tensor& sin) {
    const int64_t batch = x.size(0), length = x.size(1);
    auto q = q_proj(x).view({batch, length, -1, head_width}).transpose(1, 2);
    auto k = k_proj(x).view({batch, length, -1, head_width}).transpose(1, 2);
    auto v = v_proj(x).view({batch, length, -1, head_width}).transpose(1, 2);
    q = apply_rotary(q, cos, sin);
    k = apply_rotary(k, cos, sin);
    auto y = torch::scaled_dot_product_attention(q, k, v, {}, 0.0, /*is_causal=*/true, {},
                                                 /*enable_gqa=*/true);
    y = y.transpose(1, 2).reshape({batch, length, -1});
    return o_proj(y);
  }

  int64_t head_width;
  nn::Linear q_proj{nullptr}, k_proj{nullptr}, v_proj{nullptr}, o_proj{nullptr};
};
TORCH_MODULE(LlamaAttention);

struct LlamaMlpImpl : nn::Module {
  explicit LlamaMlpImpl(const LlamaConfig& config) {
    gate_proj = register_module("gate_proj", llama_linear(config.width, config.mlp_width));
    up_proj = register_module("up_proj", llama_linear(config.width, config.mlp_width));
    down_proj = register_module("down_proj", llama_linear(config.mlp_width, config.width));
    act_fn = register_module("act_fn", nn::SiLU());
  }

  torch::Tensor forward(const torch::Tensor& x) {
    auto gate = act_fn(gate_proj(x));
    return down_proj(gate * up_proj(x));
  }

  nn::Linear gate_proj{nullptr}, up_proj{nullptr}, down_proj{nullptr};
  nn::SiLU act_fn{nullptr};
};
TORCH_MODULE(LlamaMlp);

struct LlamaLayerImpl : nn::Module {
  explicit LlamaLayerImpl(const LlamaConfig& config) {
    self_attn = register_module("self_attn", LlamaAttention(config));
    mlp = register_module("mlp", LlamaMlp(config));
    input_layernorm = register_module("input_layernorm", RMSNorm(config));
    post_attention_layernorm = register_module("post_attention_layernorm", RMSNorm(config));
  }

  torch::Tensor forward(torch::Tensor x, const torch::Tensor& cos, const torch::Tensor& sin) {
    x = x + self_attn(input_layernorm(x), cos, sin);
    x = x + mlp(post_attention_layernorm(x));
    return x;
  }

  LlamaAttention self_attn{nullptr};
  LlamaMlp mlp{nullptr};
  RMSNorm input_layernorm{nullptr}, post_attention_layernorm{nullptr};
};
TORCH_MODULE(LlamaLayer);

struct LlamaModelImpl : nn::Module {
  explicit LlamaModelImpl(const LlamaConfig& config) {
    embed_tokens = register_module("embed_tokens", nn::Embedding(config.vocabulary, config.width));
    layers = register_module("layers", nn::ModuleList());
    for (int64_t i = 0; i < config.layers; ++i) layers->push_back(LlamaLayer(config));
    norm = register_module("norm", RMSNorm(config));
    rotary_emb = register_module("rotary_emb", RotaryEmbedding(config));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    auto x = embed_tokens(tokens);
    auto [cos, sin] = rotary_emb(x);
    for (const auto& layer : *layers) {
      x = layer->as<LlamaLayer>()->forward(x, cos, sin);
    }
    return norm(x);
  }

  nn::Embedding embed_tokens{nullptr};
  nn::ModuleList layers{nullptr};
  RMSNorm norm{nullptr};
  RotaryEmbedding rotary_emb{nullptr};
};
TORCH_MODULE(LlamaModel);

struct LlamaImpl : nn::Module {
  explicit LlamaImpl(const LlamaConfig& config) {
    model = register_module("model", LlamaModel(config));
    lm_head = register_module("lm_head", llama_linear(config.width, config.vocabulary));

    for (const auto& module : modules(/*include_self=*/false)) {
      if (auto* linear = module->as<nn::Linear>()) {
        nn::init::normal_(linear->weight, 0, 0.02);
      } else if (auto* embedding = module->as<nn::Embedding>()) {
        nn::init::normal_(embedding->weight, 0, 0.02);
      }
    }
  }

  /// [batch, length] token ids to [batch, length, vocabulary] logits.
  torch::Tensor forward(const torch::Tensor& tokens) {
    auto x = model(tokens);
    return lm_head(x);
  }

  LlamaModel model{nullptr};
  nn::Linear lm_head{nullptr};
};
TORCH_MODULE(Llama);

}  // namespace models
