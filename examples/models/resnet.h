#pragma once

// ResNet (He et al., 2015), with the names of torchvision's and timm's weights.

#include <torch/torch.h>

#include <array>
#include <cstdint>

namespace models {

namespace nn = torch::nn;

inline nn::Conv2d resnet_conv(int64_t in, int64_t out, int64_t kernel, int64_t stride = 1) {
  return nn::Conv2d(
      nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
}

struct BasicBlockImpl : nn::Module {
  static constexpr int64_t expansion = 1;

  BasicBlockImpl(int64_t in, int64_t width, int64_t stride) {
    conv1 = register_module("conv1", resnet_conv(in, width, 3, stride));
    bn1 = register_module("bn1", nn::BatchNorm2d(width));
    relu = register_module("relu", nn::ReLU(nn::ReLUOptions().inplace(true)));
    conv2 = register_module("conv2", resnet_conv(width, width, 3));
    bn2 = register_module("bn2", nn::BatchNorm2d(width));
    if (stride != 1 || in != width) {
      downsample = register_module("downsample", nn::Sequential());
      downsample->push_back(resnet_conv(in, width, 1, stride));
      downsample->push_back(nn::BatchNorm2d(width));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    auto out = conv1(x);
    out = bn1(out);
    out = relu(out);
    out = conv2(out);
    out = bn2(out);
    if (downsample) x = downsample->forward(x);
    out += x;
    return relu(out);
  }

  nn::Conv2d conv1{nullptr}, conv2{nullptr};
  nn::BatchNorm2d bn1{nullptr}, bn2{nullptr};
  nn::ReLU relu{nullptr};
  nn::Sequential downsample{nullptr};
};
TORCH_MODULE(BasicBlock);

struct BottleneckImpl : nn::Module {
  static constexpr int64_t expansion = 4;

  BottleneckImpl(int64_t in, int64_t width, int64_t stride) {
    const int64_t out = width * expansion;
    conv1 = register_module("conv1", resnet_conv(in, width, 1));
    bn1 = register_module("bn1", nn::BatchNorm2d(width));
    conv2 = register_module("conv2", resnet_conv(width, width, 3, stride));
    bn2 = register_module("bn2", nn::BatchNorm2d(width));
    conv3 = register_module("conv3", resnet_conv(width, out, 1));
    bn3 = register_module("bn3", nn::BatchNorm2d(out));
    relu = register_module("relu", nn::ReLU(nn::ReLUOptions().inplace(true)));
    if (stride != 1 || in != out) {
      downsample = register_module("downsample", nn::Sequential());
      downsample->push_back(resnet_conv(in, out, 1, stride));
      downsample->push_back(nn::BatchNorm2d(out));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    auto out = conv1(x);
    out = bn1(out);
    out = relu(out);
    out = conv2(out);
    out = bn2(out);
    out = relu(out);
    out = conv3(out);
    out = bn3(out);
    if (downsample) x = downsample->forward(x);
    out += x;
    return relu(out);
  }

  nn::Conv2d conv1{nullptr}, conv2{nullptr}, conv3{nullptr};
  nn::BatchNorm2d bn1{nullptr}, bn2{nullptr}, bn3{nullptr};
  nn::ReLU relu{nullptr};
  nn::Sequential downsample{nullptr};
};
TORCH_MODULE(Bottleneck);

struct ResNetConfig {
  bool bottleneck = false;
  std::array<int64_t, 4> depths = {2, 2, 2, 2};
  int64_t classes = 1000;
};

struct ResNetImpl : nn::Module {
  explicit ResNetImpl(const ResNetConfig& config = {}) {
    int64_t channels = 64;
    auto make_layer = [&](int64_t width, int64_t depth, int64_t stride) {
      nn::Sequential layer;
      for (int64_t i = 0; i < depth; ++i) {
        if (config.bottleneck) {
          layer->push_back(Bottleneck(channels, width, i == 0 ? stride : 1));
          channels = width * BottleneckImpl::expansion;
        } else {
          layer->push_back(BasicBlock(channels, width, i == 0 ? stride : 1));
          channels = width * BasicBlockImpl::expansion;
        }
      }
      return layer;
    };

    conv1 = register_module("conv1", resnet_conv(3, channels, 7, 2));
    bn1 = register_module("bn1", nn::BatchNorm2d(channels));
    relu = register_module("relu", nn::ReLU(nn::ReLUOptions().inplace(true)));
    maxpool =
        register_module("maxpool", nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1)));
    layer1 = register_module("layer1", make_layer(64, config.depths[0], 1));
    layer2 = register_module("layer2", make_layer(128, config.depths[1], 2));
    layer3 = register_module("layer3", make_layer(256, config.depths[2], 2));
    layer4 = register_module("layer4", make_layer(512, config.depths[3], 2));
    avgpool = register_module("avgpool", nn::AdaptiveAvgPool2d(1));
    fc = register_module("fc", nn::Linear(channels, config.classes));

    for (const auto& module : modules(/*include_self=*/false)) {
      if (auto* conv = module->as<nn::Conv2d>()) {
        nn::init::kaiming_normal_(conv->weight, 0, torch::kFanOut, torch::kReLU);
      } else if (auto* norm = module->as<nn::BatchNorm2d>()) {
        nn::init::constant_(norm->weight, 1);
        nn::init::constant_(norm->bias, 0);
      }
    }
  }

  /// [batch, 3, height, width] images to [batch, classes] logits.
  torch::Tensor forward(torch::Tensor x) {
    x = conv1(x);
    x = bn1(x);
    x = relu(x);
    x = maxpool(x);
    x = layer1->forward(x);
    x = layer2->forward(x);
    x = layer3->forward(x);
    x = layer4->forward(x);
    x = avgpool(x);
    x = torch::flatten(x, 1);
    return fc(x);
  }

  nn::Conv2d conv1{nullptr};
  nn::BatchNorm2d bn1{nullptr};
  nn::ReLU relu{nullptr};
  nn::MaxPool2d maxpool{nullptr};
  nn::Sequential layer1{nullptr}, layer2{nullptr}, layer3{nullptr}, layer4{nullptr};
  nn::AdaptiveAvgPool2d avgpool{nullptr};
  nn::Linear fc{nullptr};
};
TORCH_MODULE(ResNet);

inline ResNet resnet18(int64_t classes = 1000) {
  return ResNet(ResNetConfig{.bottleneck = false, .depths = {2, 2, 2, 2}, .classes = classes});
}

inline ResNet resnet50(int64_t classes = 1000) {
  return ResNet(ResNetConfig{.bottleneck = true, .depths = {3, 4, 6, 3}, .classes = classes});
}

}  // namespace models
