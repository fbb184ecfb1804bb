// Rules for resizing and sampling images.

#include <algorithm>
#include <numbers>

#include "blockgraph/lazy/onnx/images.h"

namespace blockgraph::detail::lowering {
namespace {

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

/// Whether the result has exactly `factor` times the size of the input along the spatial axis `i`.
bool is_exact(double factor, const Images& images, int64_t i) {
  const double scaled = factor * static_cast<double>(images.side(i).constant().value_or(1));
  const Formula whole = static_cast<int64_t>(factor) * images.side(i);
  return scaled == std::floor(scaled) &&
         (images.side(i).constant() ? images.results[i] == static_cast<int64_t>(scaled)
                                    : images.results[i] == whole);
}

/// Rounding decides which pixel is the nearest. So other than for powers of two, this repeats
/// libtorch's arithmetic in floats.
Results resize_to_nearest(Call& c) {
  const Images images(c);
  const std::vector<double> factors = scale_factors(c, images.axes);
  const bool from_centers = c.name().find("exact") != std::string::npos;
  bool doubles = images.x.dtype == at::kFloat;
  std::vector<float> scales{1, 1};
  for (int64_t i = 0; i < images.axes; ++i) {
    doubles = doubles && factors[i] >= 1 && std::exp2(std::ilogb(factors[i])) == factors[i] &&
              is_exact(factors[i], images, i);
    scales.push_back(static_cast<float>(factors[i]));
  }
  if (doubles) {
    return op("Resize", {images.x, Term(), c.builder().weight(at::tensor(scales, at::kFloat))},
              {{"nearest_mode", "floor"}, {"coordinate_transformation_mode", "asymmetric"}});
  }
  Term x = images.x;
  for (int64_t i = 0; i < images.axes; ++i) {
    // Some of libtorch's kernels drop the factor where the result has once or twice the input's
    // size.
    const double excess = factors[i] - std::floor(factors[i]);
    if (!from_centers && factors[i] > 1 && factors[i] < 3 && excess > 0 &&
        excess * std::max(c.builder().range_of(images.side(i)).first, 2.0) < 1)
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

/// Resamples one spatial axis with libtorch's arithmetic, which ONNX's Resize does not follow for a
/// factor that leaves a fraction of a pixel.
class Resampler {
 public:
  Resampler(const Images& images, int64_t i, double factor, bool aligns_corners)
      : axis_(i + 2), rank_(images.x.rank()), in_(images.side(i)), aligns_corners_(aligns_corners) {
    Builder& builder = *images.x.builder;
    const Formula& out = images.results[i];
    const at::ScalarType dtype = images.x.dtype;
    targets_ = cast(arange(builder, out), dtype);
    keeps_size_ = equal(builder.scalar(in_), out);
    scale_ = aligns_corners ? builder.scalar((in_ - 1) * min(out - 1, 1), dtype) / max(out - 1, 1)
             : factor > 0   ? builder.constant(1 / factor, dtype)
                            : builder.scalar(in_, dtype) / out;
  }

  Term linear(const Term& x) const {
    const Term source = maximum(sources(where(keeps_size_, 1, scale_)), 0);
    const auto [first, fraction] = split(source);
    return tap(x, first, 1 - fraction) + tap(x, where(keeps_size_, first, first + 1), fraction);
  }

  Term cubic(const Term& x) const {
    constexpr double kSharpness = -0.75;
    const auto [first, fraction] = split(sources(scale_));
    Term sum = tap(x, first - 1, cubic_weight(fraction + 1, kSharpness));
    for (const int64_t offset : {0, 1, 2})
      sum = sum + tap(x, first + offset, cubic_weight(absolute(fraction - offset), kSharpness));
    return sum;
  }

  /// Widens the filter, which reaches `radius` pixels to each side, by as much as the image
  /// shrinks.
  Term smooth(const Term& x, int64_t radius) const {
    const Term scale = where(keeps_size_, 1, scale_);
    const Term stretch = maximum(scale, 1);
    const Term support = stretch * radius;
    const Term centers = unsqueeze(scale * (targets_ + 0.5), {1});
    const Term first = maximum(cast(centers - support + 0.5, at::kLong), 0);
    const Term end = minimum(cast(centers + support + 0.5, at::kLong), in_);
    const Term wanted = first + arange(cast(op("Ceil", {support}), at::kLong) * 2 + 1);
    const Term distances = absolute((cast(wanted, x.dtype) - centers + 0.5) / stretch);
    const Term weights =
        where(less(wanted, end) & less(distances, radius), filter(distances, radius), 0);
    const Term shares = weights / reduce("ReduceSum", weights, {1}, true);
    const Axes after = axes_between(2, rank_ - axis_ + 1);
    const Term terms = gather(x, axis_, minimum(wanted, in_ - 1)) * unsqueeze(shares, after);
    return reduce("ReduceSum", where(unsqueeze(equal(shares, 0), after), 0, terms), {axis_ + 1},
                  false);
  }

 private:
  static Term cubic_weight(const Term& t, double a) {
    return where(less(t, 1), ((a + 2) * t - (a + 3)) * t * t + 1, (((t - 5) * t + 8) * t - 4) * a);
  }

  /// The filters of radius 1, 2 and 3 are linear, cubic and Lanczos's.
  static Term filter(const Term& t, int64_t radius) {
    if (radius < 3) return radius == 1 ? 1 - t : cubic_weight(t, -0.5);
    const Term angle = t * std::numbers::pi;
    return where(equal(t, 0), 1, op("Sin", {angle}) * op("Sin", {angle / 3}) * 3 / (angle * angle));
  }

  Term sources(const Term& scale) const {
    return aligns_corners_ ? scale * targets_ : scale * (targets_ + 0.5) - 0.5;
  }

  /// Returns the pixel at or before each source, and how far the source lies beyond it.
  std::pair<Term, Term> split(const Term& source) const {
    const Term first = minimum(cast(op("Floor", {source}), at::kLong), in_ - 1);
    return {first, op("Clip", {source - cast(first, source.dtype), 0, 1})};
  }

  Term tap(const Term& x, const Term& places, const Term& weights) const {
    return gather(x, axis_, maximum(minimum(places, in_ - 1), 0)) *
           unsqueeze(weights, axes_after(axis_, rank_));
  }

  int64_t axis_, rank_;
  Formula in_;
  bool aligns_corners_;
  Term targets_, keeps_size_, scale_;
};

Results interpolate(Call& c) {
  const Images images(c);
  if (!is_real(images.x)) throw Unsupported("has no rule for integers (convert to float)");
  const std::vector<double> factors = scale_factors(c, images.axes);
  const bool aligns_corners = c.flag("align_corners");
  const bool smooths = c.name().ends_with("_aa");
  const bool is_cubic = c.name().find("cubic") != std::string::npos;
  // Along an axis that stays as it is, as the channels of a line do, Resize would spread a NaN.
  bool fits_resize = images.axes > 1;
  for (int64_t i = 0; i < images.axes; ++i) {
    fits_resize &= images.results[i] != images.side(i) &&
                   (aligns_corners || factors[i] == 0 || is_exact(factors[i], images, i));
  }
  if (fits_resize && !smooths && images.x.dtype == at::kFloat) {
    return op(
        "Resize", {images.x, Term(), Term(), c.result_sizes()},
        {{"mode", is_cubic ? "cubic" : "linear"},
         {"coordinate_transformation_mode", aligns_corners ? "align_corners" : "half_pixel"}});
  }
  const int64_t radius = is_cubic ? 2 : c.name().find("lanczos") != std::string::npos ? 3 : 1;
  Term x = images.x;
  for (int64_t i = images.axes - 1; i >= 0; --i) {
    const Resampler along(images, i, factors[i], aligns_corners);
    x = smooths ? along.smooth(x, radius) : is_cubic ? along.cubic(x) : along.linear(x);
  }
  return x;
}

Results sample_grid(Call& c) {
  constexpr int64_t kAnyRank = 20;
  static constexpr std::array kModes{"linear", "nearest", "cubic"};
  static constexpr std::array kOlderModes{"bilinear", "nearest", "bicubic"};
  static constexpr std::array kPaddings{"zeros", "border", "reflection"};
  const bool is_older = c.builder().opset() < kAnyRank;
  if (is_older && c.self().rank() != 4)
    throw Unsupported("needs opset 20 for volumes (set OnnxOptions::opset)");
  return op("GridSample", {c.self(), c.tensor("grid")},
            {{"mode", (is_older ? kOlderModes : kModes).at(c.integer("interpolation_mode"))},
             {"padding_mode", kPaddings.at(c.integer("padding_mode"))},
             {"align_corners", int64_t{c.flag("align_corners")}}});
}

/// Applies each matrix to the coordinates of the pixels, which go from -1 to 1.
Results make_affine_grid(Call& c) {
  c.ignore({"size"});
  Builder& builder = c.builder();
  const Operand matrices = c.self();
  const Sizes sizes = c.result_sizes();
  if (!is_real(matrices)) throw Unsupported("has no rule for integers (convert to float)");
  const Sizes sides(sizes.begin() + 1, sizes.end() - 1);
  const bool aligns_corners = c.flag("align_corners");
  std::vector<Term> columns;
  for (int64_t i = std::ssize(sides) - 1; i >= 0; --i) {
    const Term doubled = cast(arange(builder, sides[i]) * 2 - (sides[i] - 1), matrices.dtype);
    const Term along = doubled / (aligns_corners ? max(sides[i] - 1, 1) : sides[i]);
    columns.push_back(reshape(expand(unsqueeze(along, axes_after(i, std::ssize(sides))), sides),
                              {1, product(sides), 1}));
  }
  columns.push_back(filled(builder, 1, matrices.dtype, {1, product(sides), 1}));
  return reshape(
      op("MatMul", {expand(concat(columns, 2), {sizes[0], 1, 1}), permute(matrices, {0, 2, 1})}),
      sizes);
}

}  // namespace

Rules resize_rules() {
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
       "_upsample_nearest_exact2d _upsample_nearest_exact3d",
       resize_to_nearest},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
       "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa",
       interpolate},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", sample_grid},
      {"affine_grid_generator", make_affine_grid},
  };
}

}  // namespace blockgraph::detail::lowering
