#include <array>

#include "blockgraph/lazy/kernels/kernels.h"
#include "blockgraph/lazy/kernels/tasks.h"

namespace blockgraph::detail::kernels {

bool suits_winograd(const Windows& windows, int64_t outputs) {
  constexpr int64_t kLeastChannels = 16;
  constexpr int64_t kLeastTiles = 12;
  const auto fits = [](const Slide& slide) {
    return slide.kernel == 3 && slide.stride == 1 && slide.dilation == 1;
  };
  return fits(windows.down) && fits(windows.across) && windows.channels >= kLeastChannels &&
         outputs >= kLeastChannels && windows.output_plane() >= 16 * kLeastTiles &&
         std::min(windows.down.output(), windows.across.output()) >= 4;
}

// The layout is [outputs / kWinogradRows][36][kWinogradRows][inputs], in the order of use.
std::vector<float> winograd_weights(const Matrix& weights) {
  const auto transform = [](double a, double b, double c) {
    return std::array{a / 4,
                      -(a + b + c) / 6,
                      -(a - b + c) / 6,
                      (a + 2 * b + 4 * c) / 24,
                      (a - 2 * b + 4 * c) / 24,
                      c};
  };
  const int64_t inputs = weights.columns / 9;
  std::vector<float> result(round_up(weights.rows, kWinogradRows) * 36 * inputs);
  for (int64_t row = 0; row < weights.rows; ++row) {
    float* to = &result[(row / kWinogradRows * 36 * kWinogradRows + row % kWinogradRows) * inputs];
    for (int64_t input = 0; input < inputs; ++input) {
      const float* g = static_cast<const float*>(weights.data) + (row * inputs + input) * 9;
      const std::array lines{transform(g[0], g[1], g[2]), transform(g[3], g[4], g[5]),
                             transform(g[6], g[7], g[8])};
      for (int64_t j = 0; j < 6; ++j) {
        const auto column = transform(lines[0][j], lines[1][j], lines[2][j]);
        for (int64_t i = 0; i < 6; ++i)
          to[(6 * i + j) * kWinogradRows * inputs + input] = static_cast<float>(column[i]);
      }
    }
  }
  return result;
}

}  // namespace blockgraph::detail::kernels
