#pragma once

// BERT's encoder (Devlin et al., 2019), with the names of Hugging Face's weights.

#include <torch/torch.h>

#include <cstdint>

namespace models {

namespace nn = torch::nn;

/// The defaults are all-MiniLM-L6-v2.
struct BertConfig {
  int64_t vocabulary = 30522;
  int64_t positions = 512;
  int64_t width = 384;
  int64_t mlp_width = 1536;
  int64_t layers = 6;
  int64_t heads = 12;
};

inline nn::LayerNorm bert_norm(const BertConfig& config) {
  return nn::LayerNorm(nn::LayerNormOptions({config.width}).eps(1e-12));
}

struct BertEmbeddingsImpl : nn::Module {
  explicit BertEmbeddingsImpl(const BertConfig& config) {
    words = register_module("word_embeddings", nn::Embedding(config.vocabulary, config.width));
    positions =
        register_module("position_embeddings", nn::Embedding(config.positions, config.width));
    types = register_module("token_type_embeddings", nn::Embedding(2, config.width));
    norm = register_module("LayerNorm", bert_norm(config));
  }

  torch::Tensor forward(const torch::Tensor& tokens) {
    auto x = words(tokens) + types(torch::zeros({1}, tokens.options()));
    return norm(x + positions(torch::arange(tokens.size(1), tokens.options())));
  }

  nn::Embedding words{nullptr}, positions{nullptr}, types{nullptr};
  nn::LayerNorm norm{nullptr};
};
TORCH_MODULE(BertEmbeddings);

struct BertSelfAttentionImpl : nn::Module {
  explicit BertSelfAttentionImpl(const BertConfig& config) : heads(config.heads) {
    query = register_module("query", nn::Linear(config.width, config.width));
    key = register_module("key", nn::Linear(config.width, config.width));
    value = register_module("value", nn::Linear(config.width, config.width));
  }

  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& mask) {
    const auto split = [&](const torch::Tensor& y) {
      return y.view({x.size(0), x.size(1), heads, -1}).transpose(1, 2);
    };
    auto q = split(query(x));
    auto k = split(key(x));
    auto v = split(value(x));
    return torch::scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(x.sizes());
  }

  int64_t heads;
  nn::Linear query{nullptr}, key{nullptr}, value{nullptr};
};
TORCH_MODULE(BertSelfAttention);

/// Projects the result of a branch, adds the branch's input and normalizes.
struct BertOutputImpl : nn::Module {
  BertOutputImpl(int64_t inputs, const BertConfig& config) {
    dense = register_module("dense", nn::Linear(inputs, config.width));
    norm = register_module("LayerNorm", bert_norm(config));
  }

  torch::Tensor forward(const torch::Tensor& branch, const torch::Tensor& x) {
    return norm(dense(branch) + x);
  }

  nn::Linear dense{nullptr};
  nn::LayerNorm norm{nullptr};
};
TORCH_MODULE(BertOutput);

struct BertLayerImpl : nn::Module {
  explicit BertLayerImpl(const BertConfig& config) {
    const auto attention = register_module("attention", std::make_shared<nn::Module>());
    self = attention->register_module("self", BertSelfAttention(config));
    attention_output = attention->register_module("output", BertOutput(config.width, config));
    dense = register_module("intermediate", std::make_shared<nn::Module>())
                ->register_module("dense", nn::Linear(config.width, config.mlp_width));
    output = register_module("output", BertOutput(config.mlp_width, config));
  }

  torch::Tensor forward(torch::Tensor x, const torch::Tensor& mask) {
    x = attention_output(self(x, mask), x);
    const auto hidden = torch::gelu(dense(x));
    return output(hidden, x);
  }

  BertSelfAttention self{nullptr};
  BertOutput attention_output{nullptr}, output{nullptr};
  nn::Linear dense{nullptr};
};
TORCH_MODULE(BertLayer);

struct BertImpl : nn::Module {
  explicit BertImpl(const BertConfig& config = {}) {
    embeddings = register_module("embeddings", BertEmbeddings(config));
    layers = register_module("encoder", std::make_shared<nn::Module>())
                 ->register_module("layer", nn::ModuleList());
    for (int64_t i = 0; i < config.layers; ++i) layers->push_back(BertLayer(config));
  }

  /// [batch, length] token ids, padded with 0, to [batch, width] sentence embeddings of length 1.
  torch::Tensor forward(const torch::Tensor& tokens) {
    const auto present = tokens != 0;
    const auto mask = present.view({tokens.size(0), 1, 1, -1});
    auto x = embeddings(tokens);
    for (const auto& layer : *layers) x = layer->as<BertLayer>()->forward(x, mask);
    return nn::functional::normalize((x * present.unsqueeze(2)).sum(1));
  }

  BertEmbeddings embeddings{nullptr};
  nn::ModuleList layers{nullptr};
};
TORCH_MODULE(Bert);

}  // namespace models
