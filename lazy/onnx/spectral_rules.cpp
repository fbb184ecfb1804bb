// Rules for Fourier transforms, and for the ops that make complex numbers or take them apart.

#include <bit>
#include <numbers>

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {
namespace {

/// Up to this length a transform is a product with a matrix, which every engine has and does well.
constexpr int64_t kLongestAsProduct = 2048;

Term conjugate(const Term& x) {
  if (!is_complex(x)) return x;
  const auto [real, imaginary] = x.builder->parts(x);
  return x.builder->complex(real, -imaginary);
}

Term scaled_by(const Term& x, const Term& factor) {
  if (!is_complex(x)) return x * factor;
  const auto [real, imaginary] = x.builder->parts(x);
  return x.builder->complex(real * factor, imaginary * factor);
}

/// Returns the cosines and the sines of 2 pi j k / length, as [rows, columns]. The file stores only
/// one turn of each.
std::pair<Term, Term> turns(Builder& builder, int64_t length, const Formula& rows,
                            const Formula& columns, at::ScalarType dtype) {
  const at::Tensor angles =
      at::arange(length, at::kDouble) * (2 * std::numbers::pi / static_cast<double>(length));
  const Term places =
      op("Mod", {unsqueeze(arange(builder, rows), {1}) * arange(builder, columns), length});
  const auto table = [&](const at::Tensor& values) {
    // A sine that is 0 stays so, since the sign of an imaginary part decides an angle.
    return gather(builder.weight(values.masked_fill(values.abs() < 1e-12, 0).to(dtype)), 0, places);
  };
  return {table(angles.cos()), table(angles.sin())};
}

bool is_short(const Formula& length) {
  return length.constant() && *length.constant() <= kLongestAsProduct;
}

/// Runs ONNX's DFT along the last of `rank` axes, whose length must be a power of two. For other
/// lengths ONNX Runtime's is off by up to 1e-2.
Term fast_transform(const Term& x, int64_t rank, int64_t inverse = 0) {
  constexpr int64_t kAxisIsInput = 20;
  // From opset 20 on, OpenVINO transforms axis 1 whichever it is told.
  const Term pairs = to_pairs(move_axis(x, rank, rank - 1, 1), rank);
  const Term result = x.builder->opset() >= kAxisIsInput
                          ? op("DFT", {pairs, Term(), x.builder->scalar(1)}, {{"inverse", inverse}})
                          : op("DFT", {pairs}, {{"inverse", inverse}, {"axis", 1}});
  return move_axis(from_pairs(result, rank), rank, 1, rank - 1);
}

/// Returns exp(i pi j^2 / length) for each j of `places`.
Term chirp(const Term& places, const Formula& length, at::ScalarType part) {
  // The square is taken in two parts, so that it fits the 32 bits that some engines have.
  constexpr int64_t kBase = 256;
  Builder& builder = *places.builder;
  const auto reduced = [&](const Term& number) {
    return divide_with_remainder(number, builder.scalar(2 * length), /*floors=*/true).remainder;
  };
  const Term high = places / kBase;
  const Term square = reduced(reduced(places * high) * kBase + places * (places - high * kBase));
  const Term angle = cast(square, part) / length * std::numbers::pi;
  return builder.complex(op("Cos", {angle}), op("Sin", {angle}));
}

/// Bluestein's algorithm turns a transform of any length into a convolution, which it does with
/// transforms whose length is a power of two.
Term transform_any_length(const Operand& x, const Formula& count) {
  constexpr int64_t kPowers = 31;
  Builder& builder = *x.builder;
  const Formula& length = x.size(-1);
  const int64_t last = x.rank() - 1;
  const at::ScalarType part = c10::toRealValueType(x.dtype);
  const Term powers = builder.weight(at::ones({}, at::kLong).__lshift__(at::arange(kPowers)));
  const Term room =
      gather(powers, 0, sum_over(cast(less(powers, 2 * length - 1), at::kLong), {{0}, kPowers}));
  const Term places = arange(room);
  const Term kernel = chirp(minimum(places, room - places), length, part);
  const Term pads =
      concat({builder.list(Sizes(2 * x.rank() - 1, 0)), unsqueeze(room - length, {0})}, 0);
  const Term signal = op("Pad", {x * conjugate(slice(kernel, 0, 0, length)), pads});
  const Term product = fast_transform(signal, x.rank()) * fast_transform(unsqueeze(kernel, {0}), 2);
  return slice(fast_transform(product, x.rank(), /*inverse=*/1), last, 0, count) *
         conjugate(slice(kernel, 0, 0, count));
}

/// Returns the first `count` coefficients of the forward transform of the last axis, without
/// scaling. `x` may be real, and has at least two axes.
Term transform_rows(const Operand& x, const Formula& count) {
  Builder& builder = *x.builder;
  const Formula& length = x.size(-1);
  const at::ScalarType part = c10::toRealValueType(x.dtype);
  if (is_short(length)) {
    const auto [cosines, sines] = turns(builder, *length.constant(), length, count, part);
    if (is_complex(x)) return op("MatMul", {x, builder.complex(cosines, -sines)});
    return builder.complex(op("MatMul", {x, cosines}), op("MatMul", {x, -sines}));
  }
  const Operand numbers = x.to(c10::toComplexType(part));
  if (!std::has_single_bit(static_cast<uint64_t>(length.constant().value_or(0))))
    return transform_any_length(numbers, count);
  return slice(fast_transform(numbers, x.rank()), x.rank() - 1, 0, count);
}

/// Returns the real signal of `length` whose spectrum begins with the last axis of `x`, without
/// scaling.
Term restore_rows(const Operand& x, const Formula& length) {
  Builder& builder = *x.builder;
  const int64_t last = x.rank() - 1;
  const Formula count = length / 2 + 1;
  const at::ScalarType part = c10::toRealValueType(x.dtype);
  // Each coefficient stands for its mirror image too, but for those that are their own.
  const Term places = arange(builder, count);
  const Term is_own = equal(places, 0) | equal(places * 2, length);
  const Term half =
      scaled_by(slice(x, last, 0, count), where(is_own, builder.constant(1, part), 2));
  const auto [real, imaginary] = builder.parts(half);
  if (is_short(length)) {
    const auto [cosines, sines] = turns(builder, *length.constant(), count, length, part);
    return op("MatMul", {real, cosines}) - op("MatMul", {imaginary, sines});
  }
  Sizes sizes = x.sizes;
  sizes.back() = length - count;
  const Term whole = concat({conjugate(half), filled(builder, 0, x.dtype, sizes)}, last);
  sizes.back() = length;
  return cast(transform_rows({whole, sizes}, length), part);
}

/// Runs `compute` with `axis` as the last of at least two, and gives that axis the size `size`.
Operand on_rows(Operand x, int64_t axis, const Formula& size,
                c10::function_ref<Term(const Operand&)> compute) {
  Sizes moved = x.sizes;
  std::rotate(moved.begin() + axis, moved.begin() + axis + 1, moved.end());
  moved.insert(moved.begin(), 1);
  const Term rows = compute({unsqueeze(move_axis(x, x.rank(), axis, x.rank() - 1), {0}), moved});
  x.sizes[axis] = size;
  return {move_axis(squeeze(rows, {0}), x.rank(), x.rank() - 1, axis), x.sizes};
}

/// Divides by the size of the signal if `mode` is 2, and by its root if that is 1.
Term normalized(const Term& x, int64_t mode, const Formula& size) {
  if (mode == 0) return x;
  const Term count = x.builder->scalar(size, c10::toRealValueType(x.dtype));
  return scaled_by(x, 1 / (mode == 1 ? op("Sqrt", {count}) : count));
}

Results transform(Call& c) {
  c.ignore({"onesided", "last_dim_size"});
  const Sizes sizes = c.result_sizes();
  const Axes axes = c.integers("dim");
  const bool gives_real = c.name() == "_fft_c2r";
  const bool is_inverse = gives_real || (c.has("forward") && !c.flag("forward"));
  Operand x = c.self();
  Formula count = 1;
  for (size_t i = 0; i < axes.size(); ++i) {
    // The axis that is halved is the last that is listed. It comes first from reals, and last to
    // them.
    const int64_t axis = x.axis(axes[gives_real ? i : axes.size() - 1 - i]);
    const bool is_restored = gives_real && i + 1 == axes.size();
    count = count * (is_restored ? sizes[axis] : x.size(axis));
    x = on_rows(x, axis, sizes[axis], [&](const Operand& rows) {
      if (is_restored) return restore_rows(rows, sizes[axis]);
      if (!is_inverse) return transform_rows(rows, sizes[axis]);
      return conjugate(transform_rows({conjugate(rows), rows.sizes}, sizes[axis]));
    });
  }
  return normalized(x, c.integer("normalization"), count);
}

/// The frames of a short-time transform.
struct Frames {
  Frames(Call& c, const Formula& count, at::ScalarType dtype) : width(c.size("n_fft")) {
    Builder& builder = c.builder();
    hop = c.has("hop_length") ? c.size("hop_length") : width / 4;
    const Formula length = c.has("win_length") ? c.size("win_length") : width;
    if (c.has("window") && is_complex(c.tensor("window")))
      throw Unsupported("has no rule for a complex window");
    const Formula before = (width - length) / 2;
    window = c.has("window") ? c.term("window", dtype) : filled(builder, 1, dtype, {length});
    if (length != width) window = op("Pad", {window, Sizes{before, width - length - before}});
    places = unsqueeze(arange(builder, count) * hop, {1}) + arange(builder, width);
  }

  Formula width, hop;
  /// The window has the frames' width. `places` has the position of each element of each frame.
  Term window, places;
};

Results transform_frames(Call& c) {
  c.ignore({"onesided", "return_complex"});
  const Operand x = c.self();
  const int64_t last = x.rank() - 1;
  const Sizes sizes = c.result_sizes();
  const Frames frames(c, sizes[last + 1], c10::toRealValueType(x.dtype));
  Term signal = x;
  if (c.flag("center")) {
    Sizes amounts(2 * x.rank(), 0);
    amounts[last] = amounts.back() = frames.width / 2;
    signal = padded(x, amounts, c.text("pad_mode"), {});
  }
  c.ignore({"pad_mode"});
  Sizes framed = x.sizes_between(0, last);
  framed.insert(framed.end(), {sizes[last + 1], frames.width});
  Term spectrum = transform_rows(
      {scaled_by(gather(signal, last, frames.places), frames.window), framed}, sizes[last]);
  spectrum = normalized(move_axis(spectrum, last + 2, last + 1, last), c.flag("normalized") ? 1 : 0,
                        frames.width);
  return at::isComplexType(c.dtype()) ? spectrum : to_pairs(spectrum, last + 2);
}

Results restore_frames(Call& c) {
  c.ignore({"onesided", "length"});
  Builder& builder = c.builder();
  const Operand x = c.self();
  const Formula batch = x.rank() == 3 ? x.size(0) : 1;
  const Frames frames(c, x.size(-1), c.dtype());
  const Operand spectra{permute(reshape(x, {batch, x.size(-2), x.size(-1)}), {0, 2, 1}),
                        {batch, x.size(-1), x.size(-2)}};
  const Term pieces =
      normalized(restore_rows(spectra, frames.width), c.flag("normalized") ? 1 : 2, frames.width);
  const Formula start = c.flag("center") ? frames.width / 2 : 0;
  const Formula end = start + c.result_sizes().back();
  const Formula room = max(frames.width + frames.hop * (x.size(-1) - 1), end);
  const Formula elements = x.size(-1) * frames.width;
  const auto overlap = [&](const Term& parts, const Formula& rows) {
    const Term sums =
        op("ScatterElements",
           {filled(builder, 0, c.dtype(), {rows, room}),
            expand(flatten(frames.places), {rows, elements}), reshape(parts, {rows, elements})},
           {{"axis", 1}, {"reduction", "add"}});
    return slice(sums, 1, start, end);
  };
  const Term weights =
      overlap(expand(frames.window * frames.window, {x.size(-1), frames.width}), 1);
  return reshape(overlap(pieces * frames.window, batch) / where(equal(weights, 0), 1, weights),
                 c.result_sizes());
}

Term complex_result(Call& c, const Term& real, const Term& imaginary) {
  return c.builder().complex(expand(real, c.result_sizes()), expand(imaginary, c.result_sizes()));
}

}  // namespace

Rules spectral_rules() {
  return keeping_dtype(also_complex({
      {"_fft_r2c _fft_c2r _fft_c2c", transform},
      {"stft", transform_frames},
      {"istft", restore_frames},
      {"complex", [](Call& c) { return complex_result(c, c.tensor("real"), c.tensor("imag")); }},
      {"polar",
       [](Call& c) {
         const Term angle = c.tensor("angle");
         return complex_result(c, c.tensor("abs") * op("Cos", {angle}),
                               c.tensor("abs") * op("Sin", {angle}));
       }},
      {"view_as_complex", [](Call& c) { return from_pairs(c.self(), c.self().rank() - 1); }},
      {"view_as_real", [](Call& c) { return to_pairs(c.self(), c.self().rank()); }},
      {"real", [](Call& c) { return cast(c.self(), c.dtype()); }},
      {"imag", [](Call& c) { return c.builder().parts(c.self()).second; }},
      {"conj _conj conj_physical _conj_physical", [](Call& c) { return conjugate(c.self()); }},
      {"_neg_view", [](Call& c) { return -c.self(); }},
  }));
}

}  // namespace blockgraph::detail::lowering
