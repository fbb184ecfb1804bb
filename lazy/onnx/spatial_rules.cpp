// Rules for convolutions, pooling and resampling.

#include <algorithm>

#include "blockgraph/lazy/onnx/rules.h"
#include "blockgraph/scope/text.h"

namespace blockgraph::detail::lowering {
namespace {

/// The first argument as [batch, channels, spatial axes...], which is all that ONNX takes.
struct Images {
  /// The number of spatial axes is the digit in the op's name, or else all but two.
  explicit Images(Call& c) : x(c.self()), results(c.result_sizes()) {
    const size_t digit = c.name().find_first_of("123");
    axes = digit != std::string::npos ? c.name()[digit] - '0' : x.rank() - 2;
    has_batch = x.rank() == axes + 2;
    results.erase(results.begin(), results.end() - axes);
    if (has_batch) return;
    x.sizes.insert(x.sizes.begin(), 1);
    x = {unsqueeze(x, {0}), x.sizes};
  }

  const Formula& side(int64_t axis) const { return x.size(axis + 2); }
  Sizes sides() const { return x.sizes_between(2, x.rank()); }
  Term finish(const Term& result) const { return has_batch ? result : squeeze(result, {0}); }

  Operand x;
  /// The spatial sizes of the result.
  Sizes results;
  int64_t axes;
  bool has_batch;
};

/// Returns an argument with a number for each spatial axis. One number stands for all.
Axes per_axis(Call& c, std::string_view name, int64_t axes, const Axes& usual) {
  const Axes given = c.integers(name);
  const Axes& numbers = given.empty() ? usual : given;
  return numbers.size() == 1 ? Axes(axes, numbers[0]) : numbers;
}

Axes twice(const Axes& numbers) {
  Axes both = numbers;
  both.insert(both.end(), numbers.begin(), numbers.end());
  return both;
}

Results convolve(Call& c) {
  const Images images(c);
  const Operand weight = c.tensor("weight");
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
  OnnxAttributes attributes{{"dilations", dilations},
                            {"group", c.integer("groups")},
                            {"kernel_shape", kernel},
                            {"pads", pads},
                            {"strides", per_axis(c, "stride", images.axes, {1})}};
  const bool is_transposed = c.node().has(Fact::kTransposedConvolution) || c.flag("transposed");
  const Axes extra = per_axis(c, "output_padding", images.axes, {0});
  if (is_transposed) attributes.emplace_back("output_padding", extra);
  return images.finish(op(is_transposed ? "ConvTranspose" : "Conv",
                          {images.x, weight, c.tensor("bias")}, attributes));
}

/// The windows of a pooling op. Runtimes differ in where `ceil_mode` ends the last window, so this
/// has how far that reaches beyond the padding.
struct Windows {
  Windows(Call& c, const Images& images)
      : kernel(per_axis(c, "kernel_size", images.axes, {})),
        strides(per_axis(c, "stride", images.axes, kernel)),
        pads(per_axis(c, "padding", images.axes, {0})),
        dilations(per_axis(c, "dilation", images.axes, {1})),
        overhang(images.axes, 0) {
    const bool rounds_up = c.flag("ceil_mode");
    for (int64_t i = 0; i < images.axes && rounds_up; ++i) {
      const Formula reach =
          (images.results[i] - 1) * strides[i] + dilations[i] * (kernel[i] - 1) + 1;
      overhang[i] = max(reach - images.side(i) - 2 * pads[i], 0);
    }
  }

  bool overhangs() const { return std::ranges::count(overhang, Formula(0)) < std::ssize(overhang); }
  OnnxAttributes attributes() const {
    return {{"kernel_shape", kernel}, {"strides", strides}, {"pads", twice(pads)}};
  }

  Axes kernel, strides, pads, dilations;
  Sizes overhang;
};

/// Pads the spatial axes of a batch of images.
Term pad_images(const Term& x, const Sizes& before, const Sizes& after, double value) {
  Sizes pads{0, 0};
  pads.insert(pads.end(), before.begin(), before.end());
  pads.insert(pads.end(), {0, 0});
  pads.insert(pads.end(), after.begin(), after.end());
  if (std::ranges::count(pads, Formula(0)) == std::ssize(pads)) return x;
  return op("Pad", {x, pads, value});
}

/// Returns one image of one channel whose elements are their positions.
Term pixel_positions(const Images& images) {
  return unsqueeze(positions(*images.x.builder, images.sides()), {0, 1});
}

Results pool_maximum(Call& c) {
  const Images images(c);
  const Windows windows(c, images);
  const Sizes none(images.axes, 0);
  OnnxAttributes attributes = windows.attributes();
  attributes.emplace_back("dilations", windows.dilations);
  const Term padded = pad_images(images.x, none, windows.overhang, -kInfinity);
  if (c.results() == 1) return images.finish(op("MaxPool", {padded}, attributes));
  // ONNX counts positions through the whole padded tensor, and libtorch within each image.
  const std::vector<Term> pooled =
      ops_as({padded.dtype, at::kLong}, "MaxPool", {padded}, attributes);
  const Term places = flatten(pad_images(pixel_positions(images), none, windows.overhang, 0));
  const Term within = op("Mod", {pooled[1], op_as(at::kLong, "Size", {places})});
  return {images.finish(pooled[0]), images.finish(gather(places, 0, within))};
}

/// Sums windows along the spatial axis `i`. `places` and `counts` are [windows, their length].
Term sum_windows(const Images& images, int64_t i, const Term& x, const Term& places,
                 const Term& counts) {
  const Term mask = unsqueeze(counts, axes_between(2, images.axes - i + 1));
  return reduce("ReduceSum", where(mask, gather(x, i + 2, places), 0), {i + 3}, false);
}

/// Divides such sums by how many of each window's places count.
Term divide_windows(const Images& images, int64_t i, const Term& sums, const Term& counts) {
  const Term sizes = reduce("ReduceSum", cast(counts, sums.dtype), {1}, false);
  return sums / unsqueeze(sizes, axes_between(1, images.axes - i));
}

Results pool_average(Call& c) {
  const Images images(c);
  const Windows windows(c, images);
  const bool counts_padding = c.flag("count_include_pad") || std::ranges::max(windows.pads) == 0;
  const bool has_divisor = c.has("divisor_override");
  if (!windows.overhangs() && !has_divisor) {
    OnnxAttributes attributes = windows.attributes();
    attributes.emplace_back("count_include_pad", int64_t{counts_padding});
    return images.finish(op("AveragePool", {images.x}, attributes));
  }
  Term x = images.x;
  for (int64_t i = 0; i < images.axes; ++i) {
    const Term starts =
        arange(c.builder(), images.results[i]) * windows.strides[i] - windows.pads[i];
    const Term wanted = unsqueeze(starts, {1}) + arange(c.builder(), windows.kernel[i]);
    const Term places = maximum(minimum(wanted, images.side(i) - 1), 0);
    const Term is_inside = equal(places, wanted);
    x = sum_windows(images, i, x, places, is_inside);
    if (!has_divisor)
      x = divide_windows(
          images, i, x,
          counts_padding ? less(wanted, images.side(i) + windows.pads[i]) : is_inside);
  }
  return images.finish(has_divisor ? x / c.size("divisor_override") : x);
}

/// The windows that adaptive pooling has along one axis, as [windows, the longest's length]. A
/// shorter one repeats its last position.
struct AdaptiveWindows {
  AdaptiveWindows(Builder& builder, const Formula& in, const Formula& out) {
    const Term number = unsqueeze(arange(builder, out), {1});
    const Term end = ((number + 1) * in + (out - 1)) / out;
    const Term wanted = number * in / out + arange(builder, (in + out - 1) / out + 1);
    is_inside = less(wanted, end);
    places = minimum(wanted, end - 1);
  }
  Term places, is_inside;
};

Results pool_adaptively(Call& c) {
  c.ignore({"output_size"});
  const Images images(c);
  const bool averages = c.name().find("avg") != std::string::npos;
  if (averages && product(images.results) == 1)
    return images.finish(op("GlobalAveragePool", {images.x}));
  Term x = images.x;
  Term places = expand(pixel_positions(images), images.x.sizes);
  // From the last axis, so that the first of equal maxima is the one that libtorch finds.
  for (int64_t i = images.axes - 1; i >= 0; --i) {
    const AdaptiveWindows windows(c.builder(), images.side(i), images.results[i]);
    if (averages) {
      x = divide_windows(images, i, sum_windows(images, i, x, windows.places, windows.is_inside),
                         windows.is_inside);
      continue;
    }
    const Term gathered = gather(x, i + 2, windows.places);
    const int64_t within = i + 3;
    x = reduce("ReduceMax", gathered, {within}, false);
    const Term best = op_as(at::kLong, "ArgMax", {gathered}, {{"axis", within}});
    places = squeeze(
        op("GatherElements", {gather(places, i + 2, windows.places), best}, {{"axis", within}}),
        {within});
  }
  return averages ? Results(images.finish(x)) : Results{images.finish(x), images.finish(places)};
}

/// Returns the scale factor of each spatial axis, or 0 where the op was given a size alone.
std::vector<double> scale_factors(Call& c, int64_t axes) {
  c.ignore({"output_size"});
  if (c.has("scale_factors")) return c.constant("scale_factors").toDoubleVector();
  constexpr std::array kNames{"scales_d", "scales_h", "scales_w"};
  std::vector<double> factors;
  for (const char* name : std::span(kNames).last(axes)) {
    const std::string_view given = axes == 1 ? "scales" : name;
    factors.push_back(c.has(given) ? c.real(given) : 0);
  }
  return factors;
}

/// Whether ONNX's Resize, given these factors as floats, gives the sizes of the result.
bool are_exact(const std::vector<double>& factors, const Images& images) {
  for (int64_t i = 0; i < images.axes; ++i) {
    const auto in = images.side(i).constant();
    if (factors[i] == 0 || static_cast<float>(factors[i]) != factors[i]) return false;
    if (in && images.results[i] != static_cast<int64_t>(static_cast<double>(*in) * factors[i]))
      return false;
  }
  return true;
}

Term resize_by(const Images& images, std::vector<double> factors,
               const OnnxAttributes& attributes) {
  factors.insert(factors.begin(), {1, 1});
  const Term scales = images.x.builder->weight(at::tensor(factors, at::kDouble).to(at::kFloat));
  return op("Resize", {images.x, Term(), scales}, attributes);
}

/// Rounding decides which pixel is the nearest. So other than for powers of two, this repeats
/// libtorch's arithmetic in floats.
Results resize_to_nearest(Call& c) {
  const Images images(c);
  const std::vector<double> factors = scale_factors(c, images.axes);
  const bool from_centers = c.name().find("exact") != std::string::npos;
  const auto is_power_of_two = [](double factor) {
    return factor >= 1 && std::exp2(std::ilogb(factor)) == factor;
  };
  if (std::ranges::all_of(factors, is_power_of_two) && are_exact(factors, images)) {
    return resize_by(images, factors,
                     {{"mode", "nearest"},
                      {"nearest_mode", "floor"},
                      {"coordinate_transformation_mode", "asymmetric"}});
  }
  Term x = images.x;
  for (int64_t i = 0; i < images.axes; ++i) {
    // Some of libtorch's kernels drop the factor where the result has once or twice the input's
    // size.
    const double excess = factors[i] - std::floor(factors[i]);
    if (factors[i] > 1 && factors[i] < 3 && excess > 0 &&
        excess * static_cast<double>(images.side(i).constant().value_or(2)) < 1)
      throw Unsupported("has no rule for a scale factor just above 1 or 2 (give a size)");
    const Term scale = factors[i] > 0
                           ? c.builder().constant(1 / factors[i], at::kFloat)
                           : c.builder().scalar(images.side(i), at::kFloat) / images.results[i];
    const Term targets = cast(arange(c.builder(), images.results[i]), at::kFloat);
    const Term sources = cast((from_centers ? targets + 0.5 : targets) * scale, at::kLong);
    x = gather(x, i + 2, minimum(sources, images.side(i) - 1));
  }
  return x;
}

Results interpolate(Call& c) {
  const Images images(c);
  const std::vector<double> factors = scale_factors(c, images.axes);
  const bool aligns_corners = c.flag("align_corners");
  const bool smooths = c.name().ends_with("_aa");
  const OnnxAttributes attributes{
      {"mode", c.name().find("cubic") != std::string::npos ? "cubic" : "linear"},
      {"coordinate_transformation_mode", aligns_corners ? "align_corners" : "half_pixel"},
      {"antialias", int64_t{smooths}},
      {"exclude_outside", int64_t{smooths}},
      {"cubic_coeff_a", smooths ? -0.5 : -0.75}};
  if (smooths && aligns_corners) throw Unsupported("has no rule for align_corners=True");
  // With a factor, libtorch places the samples by that and not by the ratio of the sizes.
  if (!aligns_corners && std::ranges::count(factors, 0.0) < images.axes) {
    if (are_exact(factors, images)) return resize_by(images, factors, attributes);
    throw Unsupported(
        "has no rule for a scale factor that a float does not hold exactly (give a size)");
  }
  return op("Resize", {images.x, Term(), Term(), c.result_sizes()}, attributes);
}

Results sample_grid(Call& c) {
  static constexpr std::array kModes{"linear", "nearest", "cubic"};
  static constexpr std::array kPaddings{"zeros", "border", "reflection"};
  return op("GridSample", {c.self(), c.tensor("grid")},
            {{"mode", kModes.at(c.integer("interpolation_mode"))},
             {"padding_mode", kPaddings.at(c.integer("padding_mode"))},
             {"align_corners", int64_t{c.flag("align_corners")}}});
}

Results cut_patches(Call& c) {
  const Operand image = c.self();
  const Axes kernel = per_axis(c, "kernel_size", 2, {});
  const Axes strides = per_axis(c, "stride", 2, {1});
  const Axes dilations = per_axis(c, "dilation", 2, {1});
  const Axes pads = per_axis(c, "padding", 2, {0});
  Term x = pad_images(image.rank() == 4 ? Term(image) : unsqueeze(image, {0}), as_sizes(pads),
                      as_sizes(pads), 0);
  for (const int64_t i : {1, 0}) {
    const Formula count =
        (image.size(i - 2) + 2 * pads[i] - dilations[i] * (kernel[i] - 1) - 1) / strides[i] + 1;
    const Term offsets = unsqueeze(arange(c.builder(), kernel[i]) * dilations[i], {1});
    x = gather(x, i + 2, offsets + arange(c.builder(), count) * strides[i]);
  }
  return reshape(permute(x, {0, 1, 2, 4, 3, 5}), c.result_sizes());
}

Results join_patches(Call& c) {
  const Operand x = c.self();
  const Axes batch = x.rank() == 2 ? Axes{0} : Axes{};
  const Term images =
      op("Col2Im",
         {unsqueeze(x, batch), c.sizes("output_size"), as_sizes(per_axis(c, "kernel_size", 2, {}))},
         {{"dilations", per_axis(c, "dilation", 2, {1})},
          {"pads", twice(per_axis(c, "padding", 2, {0}))},
          {"strides", per_axis(c, "stride", 2, {1})}});
  return squeeze(images, batch);
}

Results unpool(Call& c) {
  c.ignore({"output_size", "stride", "padding"});
  const Images images(c);
  const Sizes rows{images.x.size(0), images.x.size(1), product(images.sides())};
  const Term zeros = filled(c.builder(), 0, c.dtype(), {rows[0], rows[1], product(images.results)});
  const Term flat =
      op("ScatterElements", {zeros, reshape(c.tensor("indices"), rows), reshape(images.x, rows)},
         {{"axis", 2}});
  return reshape(flat, c.result_sizes());
}

}  // namespace

std::vector<Rule> spatial_rules() {
  return {
      {"conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
       convolve},
      {"max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices "
       "max_pool3d_with_indices",
       pool_maximum},
      {"avg_pool1d avg_pool2d avg_pool3d", pool_average},
      {"adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
       "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
       pool_adaptively},
      {"max_unpool2d max_unpool3d", unpool},
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
       "_upsample_nearest_exact2d _upsample_nearest_exact3d",
       resize_to_nearest},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
       "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
       interpolate},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", sample_grid},
      {"im2col", cut_patches},
      {"col2im", join_patches},
  };
}

}  // namespace blockgraph::detail::lowering
