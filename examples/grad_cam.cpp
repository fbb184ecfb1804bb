// Shows which parts of a photo make an unedited ResNet-18 choose its class, by Grad-CAM (Selvaraju
// et al., 2017). A hook takes the last feature map and its gradient.

#include <blockgraph/blockgraph.h>

#include <iostream>
#include <span>

#include "models/resnet.h"
#include "read_png.h"

namespace bg = blockgraph;
using torch::Tensor;

namespace {

/// `pixels` has bytes of [height, width, 3].
void write_png(const char* file, const Tensor& pixels) {
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<png_uint_32>(pixels.size(1)),
                  .height = static_cast<png_uint_32>(pixels.size(0)),
                  .format = PNG_FORMAT_RGB};
  if (png_image_write_to_file(&image, file, 0, pixels.contiguous().const_data_ptr(), 0, nullptr) ==
      0)
    throw std::runtime_error(c10::str("cannot write ", file, ": ", image.message));
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (argc != 4) {
    std::cerr << "usage: grad_cam RESNET18_FOLDER PHOTO.png PICTURE.png\n";
    return 2;
  }
  auto model = bg::defer([] { return models::resnet18(); });
  model->eval();
  const auto net = bg::wrap(model);
  bg::load_weights(net, arguments[1]);

  Tensor features;
  Tensor gradient;
  net["layer4"].register_forward_hook([&](const bg::HookCall&, const Tensor& output) {
    features = output.detach();
    output.register_hook([&](const Tensor& given) { gradient = given; });
    return output;
  });

  const Tensor photo = read_png(arguments[2]).permute({2, 0, 1}).contiguous() / 255.0;
  const Tensor mean = torch::tensor({0.485, 0.456, 0.406}).view({3, 1, 1});
  const Tensor deviation = torch::tensor({0.229, 0.224, 0.225}).view({3, 1, 1});
  const Tensor logits = net(((photo - mean) / deviation).unsqueeze(0));
  logits.max().backward();

  const Tensor map =
      (gradient.mean({2, 3}, /*keepdim=*/true) * features).sum(1, /*keepdim=*/true).relu();
  std::cout << "class " << logits.argmax().item<int64_t>() << "\nmap";
  const Tensor flat = map.flatten();
  for (int64_t i = 0; i < flat.numel(); ++i)
    std::cout << ' ' << std::setprecision(9) << flat[i].item<float>();
  std::cout << '\n';

  // The picture has the photo, and beside it the photo darkened where it does not count.
  const Tensor heat = torch::upsample_bilinear2d(map / map.max(), photo.sizes().slice(1), false)[0];
  const Tensor both = torch::cat({photo, photo * (0.1 + 0.9 * heat)}, 2);
  write_png(arguments[3], (both * 255).round().to(torch::kByte).permute({1, 2, 0}));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
