#pragma once

// Models of the kinds that people serve, in plain libtorch. peer_models.py has the same ones.

#include <torch/torch.h>

namespace served {

namespace nn = torch::nn;
using torch::Tensor;

inline nn::Conv2d conv(int64_t in, int64_t out, int64_t kernel, int64_t stride = 1,
                       int64_t groups = 1, bool bias = false) {
  return nn::Conv2d(nn::Conv2dOptions(in, out, kernel)
                        .stride(stride)
                        .padding(kernel / 2)
                        .groups(groups)
                        .bias(bias));
}

/// A block of MobileNetV2, or with `squeezes` one of EfficientNet.
struct InvertedResidual : nn::Module {
  InvertedResidual(int64_t in, int64_t out, int64_t kernel, int64_t stride, int64_t expansion,
                   bool squeezes)
      : adds(in == out && stride == 1) {
    const int64_t wide = in * expansion;
    if (expansion > 1) add_layer(*spread, conv(in, wide, 1), squeezes);
    add_layer(*spread, conv(wide, wide, kernel, stride, wide), squeezes);
    if (squeezes) {
      excite = register_module(
          "excite", nn::Sequential(nn::AdaptiveAvgPool2d(1), conv(wide, in / 4, 1, 1, 1, true),
                                   nn::SiLU(), conv(in / 4, wide, 1, 1, 1, true), nn::Sigmoid()));
    }
    project = register_module("project", nn::Sequential(conv(wide, out, 1), nn::BatchNorm2d(out)));
  }

  static void add_layer(nn::SequentialImpl& layers, const nn::Conv2d& layer, bool smooth) {
    layers.push_back(layer);
    layers.push_back(nn::BatchNorm2d(layer->options.out_channels()));
    smooth ? layers.push_back(nn::SiLU()) : layers.push_back(nn::ReLU6(true));
  }

  Tensor forward(const Tensor& x) {
    Tensor y = spread->forward(x);
    if (excite) y = y * excite->forward(y);
    y = project->forward(y);
    return adds ? x + y : y;
  }

  bool adds;
  nn::Sequential spread = register_module("spread", nn::Sequential());
  nn::Sequential excite{nullptr}, project{nullptr};
};

/// Returns MobileNetV2, or EfficientNet-B0.
inline nn::Sequential mobile_net(bool efficient) {
  // Each stage has its expansion, channels, blocks, stride and kernel.
  using Stages = std::vector<std::array<int64_t, 5>>;
  const Stages stages =
      efficient ? Stages{{1, 16, 1, 1, 3},  {6, 24, 2, 2, 3},  {6, 40, 2, 2, 5}, {6, 80, 3, 2, 3},
                         {6, 112, 3, 1, 5}, {6, 192, 4, 2, 5}, {6, 320, 1, 1, 3}}
                : Stages{{1, 16, 1, 1, 3}, {6, 24, 2, 2, 3},  {6, 32, 3, 2, 3}, {6, 64, 4, 2, 3},
                         {6, 96, 3, 1, 3}, {6, 160, 3, 2, 3}, {6, 320, 1, 1, 3}};
  nn::Sequential model;
  InvertedResidual::add_layer(*model, conv(3, 32, 3, 2), efficient);
  int64_t in = 32;
  for (const auto [expansion, out, blocks, stride, kernel] : stages) {
    for (int64_t i = 0; i < blocks; ++i) {
      model->push_back(std::make_shared<InvertedResidual>(
          std::exchange(in, out), out, kernel, i == 0 ? stride : 1, expansion, efficient));
    }
  }
  InvertedResidual::add_layer(*model, conv(in, 1280, 1), efficient);
  model->extend(*nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(1280, 1000)));
  return model;
}

struct ChannelNorm : nn::Module {
  explicit ChannelNorm(int64_t width)
      : norm(register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})))) {}
  Tensor forward(const Tensor& x) { return norm(x.permute({0, 2, 3, 1})).permute({0, 3, 1, 2}); }
  nn::LayerNorm norm;
};

struct ConvNextBlock : nn::Module {
  explicit ConvNextBlock(int64_t width)
      : mix(register_module("mix", conv(width, width, 7, 1, width, true))),
        mlp(register_module("mlp", nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({width})),
                                                  nn::Linear(width, 4 * width), nn::GELU(),
                                                  nn::Linear(4 * width, width)))),
        gamma(register_parameter("gamma", torch::rand(width))) {}
  Tensor forward(const Tensor& x) {
    return x + (gamma * mlp->forward(mix(x).permute({0, 2, 3, 1}))).permute({0, 3, 1, 2});
  }
  nn::Conv2d mix;
  nn::Sequential mlp;
  Tensor gamma;
};

inline nn::Sequential convnext_tiny() {
  nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(3, 96, 4).stride(4)),
                       std::make_shared<ChannelNorm>(96));
  for (int64_t width = 96; const int blocks : {3, 3, 9, 3}) {
    for (int i = 0; i < blocks; ++i) model->push_back(std::make_shared<ConvNextBlock>(width));
    if (width == 768) break;
    model->push_back(std::make_shared<ChannelNorm>(width));
    model->push_back(nn::Conv2d(nn::Conv2dOptions(width, 2 * width, 2).stride(2)));
    width *= 2;
  }
  model->extend(*nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(),
                                nn::LayerNorm(nn::LayerNormOptions({768})), nn::Linear(768, 1000)));
  return model;
}

/// A transformer's layer of width 256, with its attention written as products and a softmax.
struct LayerByHand : nn::Module {
  Tensor forward(Tensor x) {
    const int64_t length = x.size(1);
    const auto heads = [&](nn::Linear& projection) {
      return projection(x).view({-1, length, 8, 32}).transpose(1, 2);
    };
    const Tensor q = heads(query);
    const Tensor k = heads(key);
    const Tensor v = heads(value);
    Tensor scores = torch::matmul(q, k.transpose(-2, -1)) / std::sqrt(32.0);
    scores = scores.masked_fill(future.slice(0, 0, length).slice(1, 0, length), -1e9);
    const Tensor weights = torch::softmax(scores, -1);
    const Tensor mixed = torch::matmul(weights, v).transpose(1, 2).contiguous().view(x.sizes());
    x = first(x + out(mixed));
    return second(x + mlp->forward(x));
  }

  nn::Linear query = register_module("query", nn::Linear(256, 256));
  nn::Linear key = register_module("key", nn::Linear(256, 256));
  nn::Linear value = register_module("value", nn::Linear(256, 256));
  nn::Linear out = register_module("out", nn::Linear(256, 256));
  nn::Sequential mlp = register_module(
      "mlp", nn::Sequential(nn::Linear(256, 1024), nn::ReLU(), nn::Linear(1024, 256)));
  nn::LayerNorm first = register_module("first", nn::LayerNorm(nn::LayerNormOptions({256})));
  nn::LayerNorm second = register_module("second", nn::LayerNorm(nn::LayerNormOptions({256})));
  Tensor future = register_buffer("future", torch::ones({256, 256}, torch::kBool).triu(1));
};

inline nn::Sequential transformer_by_hand() {
  nn::Sequential model(nn::Embedding(1000, 256));
  for (int i = 0; i < 4; ++i) model->push_back(std::make_shared<LayerByHand>());
  model->push_back(nn::Linear(256, 1000));
  return model;
}

template <class Recurrent, class Options>
struct Tagger : nn::Module {
  Tensor forward(const Tensor& tokens) { return tags(std::get<0>(layers(words(tokens)))); }
  nn::Embedding words = register_module("words", nn::Embedding(1000, 128));
  Recurrent layers = register_module(
      "layers", Recurrent(Options(128, 256).num_layers(2).bidirectional(true).batch_first(true)));
  nn::Linear tags = register_module("tags", nn::Linear(512, 50));
};

inline nn::Sequential convolutions_1d() {
  nn::Sequential model;
  for (int64_t in = 40; const int64_t dilation : {1, 2, 4, 8, 1, 2}) {
    model->push_back(nn::Conv1d(nn::Conv1dOptions(std::exchange(in, 128), 128, 5)
                                    .dilation(dilation)
                                    .padding(2 * dilation)));
    model->push_back(nn::BatchNorm1d(128));
    model->push_back(nn::ReLU());
  }
  model->push_back(nn::Conv1d(128, 32, 1));
  return model;
}

struct TowerBlock : nn::Module {
  Tensor forward(const Tensor& x) {
    return torch::relu(x + bn2(conv2(torch::relu(bn1(conv1(x))))));
  }
  nn::Conv2d conv1 = register_module("conv1", conv(64, 64, 3));
  nn::BatchNorm2d bn1 = register_module("bn1", nn::BatchNorm2d(64));
  nn::Conv2d conv2 = register_module("conv2", conv(64, 64, 3));
  nn::BatchNorm2d bn2 = register_module("bn2", nn::BatchNorm2d(64));
};

/// Returns a tower for a board of 6 x 7.
inline nn::Sequential board_tower() {
  nn::Sequential model(conv(3, 64, 3), nn::BatchNorm2d(64), nn::ReLU());
  for (int i = 0; i < 6; ++i) model->push_back(std::make_shared<TowerBlock>());
  model->extend(*nn::Sequential(conv(64, 2, 1), nn::BatchNorm2d(2), nn::ReLU(), nn::Flatten(),
                                nn::Linear(84, 7)));
  return model;
}

inline nn::Sequential atari() {
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(4, 32, 8).stride(4)), nn::ReLU(),
                        nn::Conv2d(nn::Conv2dOptions(32, 64, 4).stride(2)), nn::ReLU(),
                        nn::Conv2d(64, 64, 3), nn::ReLU(), nn::Flatten(), nn::Linear(3136, 512),
                        nn::ReLU(), nn::Linear(512, 18));
}

inline nn::Sequential policy() {
  return nn::Sequential(nn::Linear(24, 256), nn::Tanh(), nn::Linear(256, 256), nn::Tanh(),
                        nn::Linear(256, 6));
}

}  // namespace served
