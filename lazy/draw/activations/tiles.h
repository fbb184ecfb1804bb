#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "blockgraph/lazy/draw/activations/raster.h"

// Turns a tensor into the tiles of one row of a picture.
namespace blockgraph::detail {

inline constexpr Rgb kNanColour{0x56, 0xB4, 0xE9};
inline constexpr Rgb kInfinityColour{0xF0, 0xE4, 0x42};
/// Around each tile, so that a white one shows on the white sheet.
inline constexpr Rgb kFrameColour{0xCB, 0xD2, 0xD9};

enum class Shading : uint8_t {
  /// Black to white over the whole range. Three channels are shown as one in colour too.
  kOwnRange,
  /// Maps are cut at three standard deviations from the mean, so that an outlier hides nothing.
  kNormalised,
  /// White to red, from zero.
  kVariance,
};

/// The colour of a value that lies `share` of the way along its scale.
Rgb shade(Shading shading, double share);

/// The pixels that a row should keep within.
struct Room {
  int64_t width = 0, height = 0;
};

/// The first samples of a tensor, at the size at which they are drawn and on one scale.
class Tiles {
 public:
  /// `batch` is a tensor of doubles on the CPU, with the samples along its first dimension.
  Tiles(const at::Tensor& batch, int64_t samples, Shading shading, Room room);

  int64_t height() const;
  void paint(Raster& raster, int64_t x, int64_t y, int64_t sample) const;
  /// The scale, and what else a reader has to know of this sample.
  std::string caption(int64_t sample) const;
  /// "3 NaN, 1 infinite", or nothing.
  const std::string& faults(int64_t sample) const { return faults_[sample]; }

 private:
  /// A tile's size in cells, and a cell's in pixels.
  struct Layout {
    int64_t rows = 0, columns = 0, cell_width = 1, cell_height = 1;
    int64_t tiles = 0;
    /// Tiles side by side, or else the lines over which one tile wraps.
    int64_t across = 1, pieces = 1;
    int64_t height() const;
  };
  static Layout fit(int64_t tiles, int64_t rows, int64_t columns, Room room);
  std::pair<double, double> choose_scale(const at::Tensor& finite, bool vector);

  Shading shading_;
  Room room_;
  Layout layout_;
  /// A byte for each cell: [samples, channels, rows, columns].
  at::Tensor levels_;
  std::string caption_;
  std::vector<std::string> peaks_, faults_;
};

}  // namespace blockgraph::detail
