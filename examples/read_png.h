#pragma once

#include <png.h>
#include <torch/torch.h>

#include <filesystem>

/// The file's pixels as bytes: [height, width, 3].
inline torch::Tensor read_png(const std::filesystem::path& file) {
  png_image image{.version = PNG_IMAGE_VERSION};
  if (png_image_begin_read_from_file(&image, file.c_str()) != 0) {
    image.format = PNG_FORMAT_RGB;
    torch::Tensor pixels = torch::zeros({image.height, image.width, 3}, torch::kByte);
    if (png_image_finish_read(&image, nullptr, pixels.data_ptr(), 0, nullptr) != 0) return pixels;
  }
  throw std::runtime_error("cannot read " + file.string() + ": " + image.message);
}
