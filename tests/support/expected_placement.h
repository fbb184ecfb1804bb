#pragma once

// Which block each op of the example models runs in, in train mode. Written from the models'
// source and independent of the library, so that it can judge the library's op placement.

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace expected {

/// (block path, op name without overload) for each outermost dispatcher call, in program order.
/// The root's path is empty.
using Placement = std::vector<std::pair<std::string, std::string>>;

namespace detail {

inline void add(Placement& ops, const std::string& path, std::initializer_list<const char*> names) {
  for (const char* name : names) ops.emplace_back(path, std::string("aten::") + name);
}

// Unlike Python's, libtorch's nn::Linear does not call aten::linear: it spells the product out, in
// a form that depends on the input's rank.
inline void linear_2d(Placement& ops, const std::string& path) { add(ops, path, {"t", "addmm"}); }

inline void linear_3d(Placement& ops, const std::string& path) {
  add(ops, path, {"t", "matmul", "add_"});
}

inline void conv_norm(Placement& ops, const std::string& conv, const std::string& norm) {
  add(ops, conv, {"conv2d"});
  add(ops, norm, {"add_", "batch_norm"});  // The first counts the batch.
}

inline Placement resnet(int convs_per_block, std::array<int, 4> depths) {
  Placement ops;
  conv_norm(ops, "conv1", "bn1");
  add(ops, "relu", {"relu_"});
  add(ops, "maxpool", {"max_pool2d"});
  for (int layer = 1; const int depth : depths) {
    for (int i = 0; i < depth; ++i) {
      const auto block = "layer" + std::to_string(layer) + "." + std::to_string(i);
      for (int conv = 1; conv <= convs_per_block; ++conv) {
        if (conv > 1) add(ops, block + ".relu", {"relu_"});
        conv_norm(ops, block + ".conv" + std::to_string(conv),
                  block + ".bn" + std::to_string(conv));
      }
      // Only a bottleneck changes the shape in the first layer.
      if (i == 0 && (layer > 1 || convs_per_block == 3)) {
        conv_norm(ops, block + ".downsample.0", block + ".downsample.1");
      }
      add(ops, block, {"add_"});
      add(ops, block + ".relu", {"relu_"});
    }
    ++layer;
  }
  add(ops, "avgpool", {"adaptive_avg_pool2d"});
  add(ops, "", {"flatten"});
  linear_2d(ops, "fc");
  return ops;
}

inline void double_conv(Placement& ops, const std::string& block) {
  const auto child = [&](int i) { return block + ".double_conv." + std::to_string(i); };
  for (const int first : {0, 3}) {
    conv_norm(ops, child(first), child(first + 1));
    add(ops, child(first + 2), {"relu_"});
  }
}

}  // namespace detail

inline Placement resnet18() { return detail::resnet(2, {2, 2, 2, 2}); }

inline Placement resnet50() { return detail::resnet(3, {3, 4, 6, 3}); }

inline Placement gpt2(int64_t layers) {
  using detail::add;
  Placement ops;
  add(ops, "", {"arange"});
  add(ops, "wte", {"embedding"});
  add(ops, "wpe", {"embedding"});
  add(ops, "", {"add"});
  add(ops, "drop", {"dropout"});
  for (int64_t i = 0; i < layers; ++i) {
    const auto block = "h." + std::to_string(i);
    add(ops, block + ".ln_1", {"layer_norm"});
    detail::linear_3d(ops, block + ".attn.c_attn");
    add(ops, block + ".attn", {"split"});
    for (int part = 0; part < 3; ++part) add(ops, block + ".attn", {"view", "transpose"});
    add(ops, block + ".attn", {"scaled_dot_product_attention", "transpose", "reshape"});
    detail::linear_3d(ops, block + ".attn.c_proj");
    add(ops, block + ".attn.resid_dropout", {"dropout"});
    add(ops, block, {"add"});
    add(ops, block + ".ln_2", {"layer_norm"});
    detail::linear_3d(ops, block + ".mlp.c_fc");
    add(ops, block + ".mlp.act", {"gelu"});
    detail::linear_3d(ops, block + ".mlp.c_proj");
    add(ops, block + ".mlp.dropout", {"dropout"});
    add(ops, block, {"add"});
  }
  add(ops, "ln_f", {"layer_norm"});
  add(ops, "", {"linear"});
  return ops;
}

inline Placement vit(int64_t layers) {
  using detail::add;
  Placement ops;
  add(ops, "patch_embed.proj", {"conv2d"});
  add(ops, "patch_embed", {"flatten", "transpose"});
  add(ops, "", {"expand", "cat", "add"});
  for (int64_t i = 0; i < layers; ++i) {
    const auto block = "blocks." + std::to_string(i);
    add(ops, block + ".norm1", {"layer_norm"});
    detail::linear_3d(ops, block + ".attn.qkv");
    add(ops, block + ".attn", {"reshape", "permute", "unbind"});
    add(ops, block + ".attn", {"scaled_dot_product_attention", "transpose", "reshape"});
    detail::linear_3d(ops, block + ".attn.proj");
    add(ops, block, {"add"});
    add(ops, block + ".norm2", {"layer_norm"});
    detail::linear_3d(ops, block + ".mlp.fc1");
    add(ops, block + ".mlp.act", {"gelu"});
    detail::linear_3d(ops, block + ".mlp.fc2");
    add(ops, block, {"add"});
  }
  add(ops, "norm", {"layer_norm"});
  add(ops, "", {"select"});
  detail::linear_2d(ops, "head");
  return ops;
}

inline Placement unet() {
  using detail::add;
  Placement ops;
  detail::double_conv(ops, "inc");
  for (const std::string down : {"down1", "down2", "down3", "down4"}) {
    add(ops, down + ".maxpool_conv.0", {"max_pool2d"});
    detail::double_conv(ops, down + ".maxpool_conv.1");
  }
  for (const std::string up : {"up1", "up2", "up3", "up4"}) {
    add(ops, up + ".up", {"conv_transpose2d"});
    add(ops, up, {"pad", "cat"});
    detail::double_conv(ops, up + ".conv");
  }
  add(ops, "outc.conv", {"conv2d"});
  return ops;
}

}  // namespace expected
