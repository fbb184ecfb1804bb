#pragma once

// Vision Transformer (Dosovitskiy et al., 2020), with the names of timm's weights.

#include <torch/torch.h>

#include <cstdint>

namespace models {

namespace nn = torch::nn;

/// The defaults are ViT-B/16.
struct VitConfig {
  int64_t image = 224;
  int64_t patch = 16;
  int64_t width = 768;
  int64_t layers = 12;
  int64_t heads = 12;
  int64_t classes = 1000;
};

inline nn::LayerNorm vit_norm(const VitConfig& config) {
  return nn::LayerNorm(nn::LayerNormOptions({config.width}).eps(1e-6));
}

struct PatchEmbedImpl : nn::Module {
  explicit PatchEmbedImpl(const VitConfig& config) {
    proj = register_module(
        "proj", nn::Conv2d(nn::Conv2dOptions(3, config.width, config.patch).stride(config.patch)));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = proj(x);
    return x.flatten(2).transpose(1, 2);
  }

  nn::Conv2d proj{nullptr};
};
TORCH_MODULE(PatchEmbed);

struct VitAttentionImpl : nn::Module {
  explicit VitAttentionImpl(const VitConfig& config) : heads(config.heads) {
    qkv = register_module("qkv", nn::Linear(config.width, 3 * config.width));
    proj = register_module("proj", nn::Linear(config.width, config.width));
  }

  torch::Tensor forward(torch::Tensor x) {
    const int64_t batch = x.size(0), length = x.size(1), width = x.size(2);
    x = qkv(x);
    x = x.reshape({batch, length, 3, heads, width / heads}).permute({2, 0, 3, 1, 4});
    auto parts = x.unbind(0);
    x = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2]);
    x = x.transpose(1, 2).reshape({batch, length, width});
    return proj(x);
  }

  int64_t heads;
  nn::Linear qkv{nullptr}, proj{nullptr};
};
TORCH_MODULE(VitAttention);

struct VitMlpImpl : nn::Module {
  explicit VitMlpImpl(const VitConfig& config) {
    fc1 = register_module("fc1", nn::Linear(config.width, 4 * config.width));
    act = register_module("act", nn::GELU());
    fc2 = register_module("fc2", nn::Linear(4 * config.width, config.width));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = fc1(x);
    x = act(x);
    return fc2(x);
  }

  nn::Linear fc1{nullptr}, fc2{nullptr};
  nn::GELU act{nullptr};
};
TORCH_MODULE(VitMlp);

struct VitBlockImpl : nn::Module {
  explicit VitBlockImpl(const VitConfig& config) {
    norm1 = register_module("norm1", vit_norm(config));
    attn = register_module("attn", VitAttention(config));
    norm2 = register_module("norm2", vit_norm(config));
    mlp = register_module("mlp", VitMlp(config));
  }

  torch::Tensor forward(torch::Tensor x) {
    x = x + attn(norm1(x));
    x = x + mlp(norm2(x));
    return x;
  }

  nn::LayerNorm norm1{nullptr}, norm2{nullptr};
  VitAttention attn{nullptr};
  VitMlp mlp{nullptr};
};
TORCH_MODULE(VitBlock);

struct VitImpl : nn::Module {
  explicit VitImpl(const VitConfig& config = {}) {
    const int64_t side = config.image / config.patch;
    cls_token = register_parameter("cls_token", torch::zeros({1, 1, config.width}));
    pos_embed =
        register_parameter("pos_embed", torch::randn({1, side * side + 1, config.width}) * 0.02);
    patch_embed = register_module("patch_embed", PatchEmbed(config));
    blocks = register_module("blocks", nn::Sequential());
    for (int64_t i = 0; i < config.layers; ++i) blocks->push_back(VitBlock(config));
    norm = register_module("norm", vit_norm(config));
    head = register_module("head", nn::Linear(config.width, config.classes));

    for (const auto& module : modules(/*include_self=*/false)) {
      if (auto* linear = module->as<nn::Linear>()) {
        nn::init::normal_(linear->weight, 0, 0.02);
        nn::init::zeros_(linear->bias);
      }
    }
  }

  /// [batch, 3, image, image] images to [batch, classes] logits.
  torch::Tensor forward(torch::Tensor x) {
    x = patch_embed(x);
    x = torch::cat({cls_token.expand({x.size(0), -1, -1}), x}, 1);
    x = x + pos_embed;
    x = blocks->forward(x);
    x = norm(x);
    x = x.select(1, 0);
    return head(x);
  }

  torch::Tensor cls_token, pos_embed;
  PatchEmbed patch_embed{nullptr};
  nn::Sequential blocks{nullptr};
  nn::LayerNorm norm{nullptr};
  nn::Linear head{nullptr};
};
TORCH_MODULE(Vit);

}  // namespace models
