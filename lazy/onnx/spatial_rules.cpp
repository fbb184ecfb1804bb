// Rules for convolutions, and for cutting images into patches.

#include <algorithm>

#include "blockgraph/lazy/onnx/images.h"

namespace blockgraph::detail::lowering {
namespace {

Results convolve(Call& c) {
  c.ignore({"benchmark", "deterministic", "allow_tf32"});
  const Images images(c);
  const Operand weight = c.tensor("weight");
  if (c.builder().may_be_zero(product(weight.sizes)))
    throw Unsupported("has no rule for an empty weight");
  const Axes dilations = per_axis(c, "dilation", images.axes, {1});
  Axes kernel;
  for (const Formula& size : weight.sizes_between(2, weight.rank())) {
    if (!size.constant())
      throw Unsupported("has no rule where the kernel's size follows a named dimension");
    kernel.push_back(*size.constant());
  }
  Axes pads(2 * images.axes);
  if (!c.constant("padding").isString()) {
    pads = twice(per_axis(c, "padding", images.axes, {0}));
  } else if (c.text("padding") == "same") {
    for (int64_t i = 0; i < images.axes; ++i) {
      const int64_t total = dilations[i] * (kernel[i] - 1);
      pads[i] = total / 2;
      pads[i + images.axes] = total - total / 2;
    }
  }
  const Axes strides = per_axis(c, "stride", images.axes, {1});
  const bool is_transposed = c.node().has(Fact::kTransposedConvolution) || c.flag("transposed");
  Axes extra = per_axis(c, "output_padding", images.axes, {0});
  // ONNX Runtime goes wrong where that reaches the stride. So it first undoes the padding at the
  // end, and what is then still too much lies beyond all that the kernel reaches.
  Sizes beyond(images.axes, 0);
  for (int64_t i = 0; i < images.axes && is_transposed; ++i) {
    if (extra[i] < strides[i]) continue;
    const int64_t undone = std::min(extra[i], pads[i + images.axes]);
    pads[i + images.axes] -= undone;
    beyond[i] = std::exchange(extra[i], 0) - undone;
  }
  OnnxAttributes attributes{{"dilations", dilations},
                            {"group", c.integer("groups")},
                            {"kernel_shape", kernel},
                            {"pads", pads},
                            {"strides", strides}};
  if (is_transposed) attributes.emplace_back("output_padding", extra);
  const std::string_view type = is_transposed ? "ConvTranspose" : "Conv";
  const Operand bias = c.tensor("bias");
  if (std::ranges::count(beyond, Formula(0)) == images.axes)
    return images.finish(op(type, {images.x, weight, bias}, attributes));
  const Term result =
      pad_images(op(type, {images.x, weight}, attributes), Sizes(images.axes, 0), beyond, 0);
  return images.finish(bias ? result + unsqueeze(bias, axes_after(1, images.x.rank())) : result);
}

/// The patches of im2col and col2im, in an image of these sides.
struct Patches {
  Patches(Call& c, const Sizes& sides) : pads(as_sizes(per_axis(c, "padding", 2, {0}))) {
    const Axes kernel = per_axis(c, "kernel_size", 2, {});
    const Axes strides = per_axis(c, "stride", 2, {1});
    const Axes dilations = per_axis(c, "dilation", 2, {1});
    for (const int64_t i : {0, 1}) {
      padded.push_back(sides[i] + 2 * pads[i]);
      const Formula count = (padded[i] - dilations[i] * (kernel[i] - 1) - 1) / strides[i] + 1;
      const Term offsets = unsqueeze(arange(c.builder(), kernel[i]) * dilations[i], {1});
      places.push_back(offsets + arange(c.builder(), count) * strides[i]);
      elements = elements * kernel[i] * count;
    }
  }

  Sizes pads, padded;
  /// For each axis, the positions in the padded image, as [the kernel's size, the number of
  /// patches].
  std::vector<Term> places;
  /// How many elements all patches of one channel have.
  Formula elements = 1;
};

Results cut_patches(Call& c) {
  const Operand image = c.self();
  const Patches patches(c, {image.size(-2), image.size(-1)});
  Term x = pad_images(image.rank() == 4 ? Term(image) : unsqueeze(image, {0}), patches.pads,
                      patches.pads, 0);
  for (const int64_t i : {1, 0}) x = gather(x, i + 2, patches.places[i]);
  return reshape(permute(x, {0, 1, 2, 4, 3, 5}), c.result_sizes());
}

/// Few engines have ONNX's Col2Im.
Results join_patches(Call& c) {
  const Sizes sides = c.sizes("output_size");
  const Sizes sizes = c.result_sizes();
  const Patches patches(c, sides);
  const Formula planes = product(std::span(sizes).first(sizes.size() - 2));
  const Term places =
      unsqueeze(patches.places[0], {1, 3}) * patches.padded[1] + unsqueeze(patches.places[1], {1});
  const Term parts = cast(c.self(), c.dtype() == at::kBool ? at::kInt : widened(c.dtype()));
  Term x = op("ScatterElements",
              {filled(c.builder(), 0, parts.dtype, {planes, product(patches.padded)}),
               expand(flatten(places), {planes, patches.elements}),
               reshape(parts, {planes, patches.elements})},
              {{"axis", 1}, {"reduction", "add"}});
  x = reshape(x, {planes, patches.padded[0], patches.padded[1]});
  for (const int64_t i : {0, 1}) x = slice(x, i + 1, patches.pads[i], patches.pads[i] + sides[i]);
  return reshape(x, sizes);
}

}  // namespace

Rules spatial_rules() {
  return keeping_dtype({
      {"conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution "
       "_convolution",
       convolve},
      {"im2col", cut_patches},
      {"col2im", join_patches},
  });
}

}  // namespace blockgraph::detail::lowering
