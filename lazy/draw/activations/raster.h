#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace blockgraph::detail {

using Rgb = std::array<uint8_t, 3>;

/// Pixels, row by row. Whatever is drawn outside them is dropped.
class Raster {
 public:
  /// White.
  Raster(int64_t width, int64_t height);
  static Raster from_png(std::string_view bytes);
  std::string to_png() const;

  int64_t width() const { return width_; }
  int64_t height() const { return height_; }

  void fill(int64_t x, int64_t y, int64_t width, int64_t height, Rgb colour);
  /// Copies `count` rows of `from`, from row `first` on, to (x, y).
  void paste(int64_t x, int64_t y, const Raster& from, int64_t first, int64_t count);

 private:
  int64_t width_, height_;
  std::vector<Rgb> pixels_;
};

}  // namespace blockgraph::detail
