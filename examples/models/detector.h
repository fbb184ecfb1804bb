#pragma once

// A small anchor-free detector, after FCOS (Tian et al., 2019). Each cell of a feature map scores
// the classes and gives its distances to the sides of a box. How many boxes come out depends on the
// values.

#include <torch/torch.h>

#include <algorithm>
#include <cstdint>

namespace models {

namespace nn = torch::nn;

struct DetectorConfig {
  int64_t classes = 5;
  int64_t width = 16;
  double threshold = 0.5;
  /// The most boxes that a batch gives.
  int64_t limit = 300;
};

struct DetectorImpl : nn::Module {
  static constexpr int64_t kStride = 8;

  explicit DetectorImpl(const DetectorConfig& settings = {}) : config(settings) {
    backbone = register_module("backbone", nn::Sequential());
    for (const int64_t channels : {int64_t{3}, config.width, config.width}) {
      backbone->push_back(
          nn::Conv2d(nn::Conv2dOptions(channels, config.width, 3).stride(2).padding(1)));
      backbone->push_back(nn::BatchNorm2d(config.width));
      backbone->push_back(nn::SiLU());
    }
    classifier = register_module("classifier", nn::Conv2d(config.width, config.classes, 1));
    regressor = register_module("regressor", nn::Conv2d(config.width, 4, 1));
  }

  /// Takes images as [batch, 3, height, width]. For each box, the best first, it gives the number
  /// of its image, its corners, its score and its class.
  std::tuple<torch::Tensor, torch::Tensor, torch::Tensor, torch::Tensor> forward(
      const torch::Tensor& images) {
    const auto features = backbone->forward(images);
    const auto [scores, labels] = classifier(features).sigmoid().max(1);
    const auto distances = regressor(features).exp().permute({0, 2, 3, 1}) * kStride;
    const auto& middle = centers(features.size(2), features.size(3));
    const auto boxes =
        torch::cat({middle - distances.slice(3, 0, 2), middle + distances.slice(3, 2)}, 3);

    const auto keep = scores > config.threshold;
    const auto kept = scores.index({keep});
    const auto [best, order] = kept.topk(std::min(config.limit, kept.size(0)));
    return {keep.nonzero().index({order, 0}), boxes.index({keep}).index({order}), best,
            labels.masked_select(keep).index({order})};
  }

  /// Returns the pixel in the middle of each cell, as [rows, columns, 2]. It is kept for the next
  /// image of that size.
  const torch::Tensor& centers(int64_t rows, int64_t columns) {
    if (!grid.defined() || grid.size(0) != rows || grid.size(1) != columns)
      grid =
          (torch::stack(torch::meshgrid({torch::arange(columns), torch::arange(rows)}, "xy"), 2) +
           0.5) *
          kStride;
    return grid;
  }

  DetectorConfig config;
  nn::Sequential backbone{nullptr};
  nn::Conv2d classifier{nullptr}, regressor{nullptr};
  torch::Tensor grid;
};
TORCH_MODULE(Detector);

}  // namespace models
