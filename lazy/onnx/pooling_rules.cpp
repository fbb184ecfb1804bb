// Rules for pooling.

#include <algorithm>

#include "blockgraph/lazy/onnx/images.h"

namespace blockgraph::detail::lowering {
namespace {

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

/// Returns one image of one channel whose elements are their positions.
Term pixel_positions(const Images& images) {
  return unsqueeze(positions(*images.x.builder, images.sides()), {0, 1});
}

/// Returns, for each window along the spatial axis `i`, the positions that it wants to read.
Term wanted_places(const Images& images, const Windows& windows, int64_t i) {
  Builder& builder = *images.x.builder;
  const Term starts = arange(builder, images.results[i]) * windows.strides[i] - windows.pads[i];
  return unsqueeze(starts, {1}) + arange(builder, windows.kernel[i]) * windows.dilations[i];
}

/// Takes the maxima of `x` along the spatial axis `i`, in windows whose positions are `places`, and
/// keeps the elements of `origins` that go with them. Of equal maxima libtorch takes the first, and
/// of NaNs the last.
void take_maxima(Term& x, Term& origins, int64_t i, const Term& places) {
  const int64_t within = i + 3;
  const Term gathered = gather(x, i + 2, places);
  Term best = op_as(at::kLong, "ArgMax", {gathered}, {{"axis", within}});
  if (is_real(x)) {
    const Term last_nan = op_as(at::kLong, "ArgMax", {cast(is_nan(gathered), at::kInt)},
                                {{"axis", within}, {"select_last_index", 1}});
    best = where(any_over(is_nan(gathered), {{within}, 0, true}), last_nan, best);
  }
  const auto chosen = [&](const Term& all) {
    return squeeze(op("GatherElements", {all, best}, {{"axis", within}}), {within});
  };
  x = chosen(gathered);
  origins = chosen(gather(origins, i + 2, places));
}

/// Pools axis by axis, from the last, which gives the positions that libtorch finds.
Results pool_with_positions(const Images& images, const Windows& windows) {
  Term x = images.x;
  Term origins = expand(pixel_positions(images), images.x.sizes);
  for (int64_t i = images.axes - 1; i >= 0; --i) {
    // A place in the padding reads the window's first or last place inside the image once more.
    const Term wanted = wanted_places(images, windows, i);
    const int64_t step = windows.dilations[i];
    const Term low = op("Mod", {wanted, step});
    const Term high = images.side(i) - 1 - op("Mod", {images.side(i) - 1 - wanted, step});
    take_maxima(x, origins, i, maximum(minimum(wanted, high), minimum(low, images.side(i) - 1)));
  }
  return {images.finish(x), images.finish(origins)};
}

Results pool_maximum(Call& c) {
  const Images images(c);
  const Windows windows(c, images);
  if (c.results() == 2 || !is_real(images.x)) {
    Results results = pool_with_positions(images, windows);
    results.resize(c.results());
    return results;
  }
  OnnxAttributes attributes = windows.attributes();
  attributes.emplace_back("dilations", windows.dilations);
  const auto pool = [&](const Term& x) {
    return op("MaxPool", {pad_images(x, Sizes(images.axes, 0), windows.overhang, -kInfinity)},
              attributes);
  };
  // MaxPool passes over NaN, and begins at the lowest finite number. So a second one finds the
  // windows with a NaN, as 1, and those with nothing but -inf, as -1. As a second reader, it also
  // keeps ONNX Runtime 1.24 from taking a padding with zeros for the pool's own.
  const Term x = images.x;
  if (c.builder().maker(x).first == "Relu" && !windows.overhangs() &&
      std::ranges::max(windows.dilations) == 1) {
    // Without negative numbers, an average is NaN only for a NaN, and costs much less.
    return images.finish(
        where(is_nan(op("AveragePool", {x}, windows.attributes())), std::nan(""), pool(x)));
  }
  const Term marks = pool(where(is_nan(x), 1, -cast(is_infinite(x) & less(x, 0), at::kFloat)));
  return images.finish(
      where(less(0, marks), std::nan(""), where(less(marks, 0), -kInfinity, pool(x))));
}

/// Sums windows along the spatial axis `i`. `places` and `counts` are [windows, their length].
Term sum_windows(const Images& images, int64_t i, const Term& x, const Term& places,
                 const Term& counts) {
  const Term mask = unsqueeze(counts, axes_between(2, images.axes - i + 1));
  const Formula longest = images.side(i) / max(images.results[i], 1);
  return sum_over(where(mask, gather(x, i + 2, places), 0), {{i + 3}, longest});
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
  if (!windows.overhangs() && !has_divisor && images.x.dtype == at::kFloat) {
    OnnxAttributes attributes = windows.attributes();
    attributes.emplace_back("count_include_pad", int64_t{counts_padding});
    return images.finish(op("AveragePool", {images.x}, attributes));
  }
  if (!is_real(images.x)) throw Unsupported("has no rule for integers (convert to float)");
  Term x = images.x;
  for (int64_t i = 0; i < images.axes; ++i) {
    const Term wanted = wanted_places(images, windows, i);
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
    return images.finish(
        mean_over(images.x, images.x.span(axes_between(2, images.x.rank()), true)));
  Term x = images.x;
  Term places = expand(pixel_positions(images), images.x.sizes);
  // From the last axis, so that the first of equal maxima is the one that libtorch finds.
  for (int64_t i = images.axes - 1; i >= 0; --i) {
    const AdaptiveWindows windows(c.builder(), images.side(i), images.results[i]);
    if (averages) {
      x = divide_windows(images, i, sum_windows(images, i, x, windows.places, windows.is_inside),
                         windows.is_inside);
    } else {
      take_maxima(x, places, i, windows.places);
    }
  }
  return averages ? Results(images.finish(x)) : Results{images.finish(x), images.finish(places)};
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

Rules pooling_rules() {
  return {
      {"max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices "
       "max_pool3d_with_indices",
       pool_maximum},
      {"avg_pool1d avg_pool2d avg_pool3d", pool_average},
      {"adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
       "_adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
       pool_adaptively},
      {"max_unpool2d max_unpool3d", unpool},
  };
}

}  // namespace blockgraph::detail::lowering
