#include "blockgraph/lazy/draw/activations/raster.h"

#include <png.h>

#include <algorithm>
#include <memory>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

Raster::Raster(int64_t width, int64_t height)
    : width_(width), height_(height), pixels_(width * height, Rgb{255, 255, 255}) {}

// libpng's simplified interface, which frees what it holds on failure and needs no longjmp.
Raster Raster::from_png(std::string_view bytes) {
  png_image image{.version = PNG_IMAGE_VERSION};
  if (png_image_begin_read_from_memory(&image, bytes.data(), bytes.size()) != 0) {
    image.format = PNG_FORMAT_RGB;
    Raster raster(image.width, image.height);
    if (png_image_finish_read(&image, nullptr, raster.pixels_.data(), 0, nullptr) != 0)
      return raster;
  }
  fail("draw: libpng cannot read what Graphviz wrote: {}.", std::string_view(image.message));
}

std::string Raster::to_png() const {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(width_),
                  .height = static_cast<png_uint_32>(height_),
                  .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  const auto bytes = std::make_unique_for_overwrite<char[]>(size);
  if (png_image_write_to_memory(&image, bytes.get(), &size, 0, pixels_.data(), 0, nullptr) == 0)
    fail("draw: libpng cannot encode the picture: {}.", std::string_view(image.message));
  return {bytes.get(), size};
}

void Raster::fill(int64_t x, int64_t y, int64_t width, int64_t height, Rgb colour) {
  for (int64_t row = y; row < std::min(y + height, height_); ++row)
    std::fill_n(pixels_.begin() + row * width_ + std::min(x, width_), std::min(width, width_ - x),
                colour);
}

void Raster::paste(int64_t x, int64_t y, const Raster& from, int64_t first, int64_t count) {
  for (int64_t row = 0; row < std::min({count, height_ - y, from.height_ - first}); ++row) {
    std::copy_n(from.pixels_.begin() + (first + row) * from.width_,
                std::min(from.width_, width_ - x), pixels_.begin() + (y + row) * width_ + x);
  }
}

}  // namespace blockgraph::detail
