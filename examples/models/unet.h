#pragma once

// U-Net (Ronneberger et al., 2015), with the names of the milesial/Pytorch-UNet weights.

#include <torch/torch.h>

#include <cstdint>

namespace models {

namespace nn = torch::nn;

struct UNetConfig {
  int64_t channels = 3;
  int64_t classes = 2;
  /// Channels at full resolution; each of the four levels below doubles them.
  int64_t width = 64;
};

struct DoubleConvImpl : nn::Module {
  DoubleConvImpl(int64_t in, int64_t out) {
    double_conv = register_module("double_conv", nn::Sequential());
    for (const int64_t from : {in, out}) {
      double_conv->push_back(nn::Conv2d(nn::Conv2dOptions(from, out, 3).padding(1).bias(false)));
      double_conv->push_back(nn::BatchNorm2d(out));
      double_conv->push_back(nn::ReLU(nn::ReLUOptions().inplace(true)));
    }
  }

  torch::Tensor forward(torch::Tensor x) { return double_conv->forward(x); }

  nn::Sequential double_conv{nullptr};
};
TORCH_MODULE(DoubleConv);

struct DownImpl : nn::Module {
  DownImpl(int64_t in, int64_t out) {
    maxpool_conv =
        register_module("maxpool_conv", nn::Sequential(nn::MaxPool2d(2), DoubleConv(in, out)));
  }

  torch::Tensor forward(torch::Tensor x) { return maxpool_conv->forward(x); }

  nn::Sequential maxpool_conv{nullptr};
};
TORCH_MODULE(Down);

struct UpImpl : nn::Module {
  UpImpl(int64_t in, int64_t out) {
    up = register_module("up",
                         nn::ConvTranspose2d(nn::ConvTranspose2dOptions(in, in / 2, 2).stride(2)));
    conv = register_module("conv", DoubleConv(in, out));
  }

  torch::Tensor forward(torch::Tensor x, const torch::Tensor& skip) {
    x = up(x);
    // Pooling rounds an odd side down, so the way up can come out a pixel short.
    const int64_t dy = skip.size(2) - x.size(2), dx = skip.size(3) - x.size(3);
    x = torch::pad(x, {dx / 2, dx - dx / 2, dy / 2, dy - dy / 2});
    x = torch::cat({skip, x}, 1);
    return conv(x);
  }

  nn::ConvTranspose2d up{nullptr};
  DoubleConv conv{nullptr};
};
TORCH_MODULE(Up);

struct OutConvImpl : nn::Module {
  OutConvImpl(int64_t in, int64_t out) { conv = register_module("conv", nn::Conv2d(in, out, 1)); }

  torch::Tensor forward(const torch::Tensor& x) { return conv(x); }

  nn::Conv2d conv{nullptr};
};
TORCH_MODULE(OutConv);

struct UNetImpl : nn::Module {
  explicit UNetImpl(const UNetConfig& config = {}) {
    const int64_t width = config.width;
    inc = register_module("inc", DoubleConv(config.channels, width));
    down1 = register_module("down1", Down(width, 2 * width));
    down2 = register_module("down2", Down(2 * width, 4 * width));
    down3 = register_module("down3", Down(4 * width, 8 * width));
    down4 = register_module("down4", Down(8 * width, 16 * width));
    up1 = register_module("up1", Up(16 * width, 8 * width));
    up2 = register_module("up2", Up(8 * width, 4 * width));
    up3 = register_module("up3", Up(4 * width, 2 * width));
    up4 = register_module("up4", Up(2 * width, width));
    outc = register_module("outc", OutConv(width, config.classes));
  }

  /// [batch, channels, h, w] images, at least 16 a side, to [batch, classes, h, w] logits.
  torch::Tensor forward(const torch::Tensor& image) {
    auto x1 = inc->forward(image);
    auto x2 = down1->forward(x1);
    auto x3 = down2->forward(x2);
    auto x4 = down3->forward(x3);
    auto x = down4->forward(x4);
    x = up1->forward(x, x4);
    x = up2->forward(x, x3);
    x = up3->forward(x, x2);
    x = up4->forward(x, x1);
    return outc->forward(x);
  }

  DoubleConv inc{nullptr};
  Down down1{nullptr}, down2{nullptr}, down3{nullptr}, down4{nullptr};
  Up up1{nullptr}, up2{nullptr}, up3{nullptr}, up4{nullptr};
  OutConv outc{nullptr};
};
TORCH_MODULE(UNet);

}  // namespace models
