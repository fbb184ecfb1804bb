#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <span>

// CPU kernels for float32 tensors. They read weights where libtorch has them, so no shape needs
// preparation and no copy of a weight outlives a kernel. Memory is contiguous unless strides are
// given. Highway picks the instructions at run time, and libtorch's threads share the work.
namespace blockgraph::detail::kernels {

/// A tensor that is broadcast over a kernel's result. The result is divided into runs, along each
/// of which the operand is either contiguous or one repeated number.
struct Operand {
  struct Axis {
    int64_t size = 1, stride = 0;
  };

  const float* data = nullptr;
  /// The number of elements in a run.
  int64_t run = 1;
  bool repeats = false;
  /// The dimensions that count the runs, innermost first. The operand is broadcast along any more.
  std::array<Axis, 3> axes{};

  /// Returns an operand with one number for each channel of a result of [any, channels, plane].
  static Operand per_channel(const float* data, int64_t channels, int64_t plane) {
    if (channels == 1) return {data, std::numeric_limits<int64_t>::max(), true};
    return plane == 1 ? Operand{data, channels} : Operand{data, plane, true, {Axis{channels, 1}}};
  }
  bool is_per_channel(int64_t channels, int64_t plane) const {
    const Operand like = per_channel(data, channels, plane);
    return run == like.run && repeats == like.repeats && axes[0].size == like.axes[0].size &&
           axes[0].stride == like.axes[0].stride && axes[1].size == 1;
  }
  /// Returns which of its elements belongs to element `at` of the result.
  int64_t offset_of(int64_t at) const {
    int64_t offset = repeats ? 0 : at % run;
    at /= run;
    for (const Axis& axis : axes) {
      if (axis.size == 1) break;
      offset += at % axis.size * axis.stride;
      at /= axis.size;
    }
    return offset;
  }
};

/// An elementwise op that a kernel applies to its results while they are in the cache.
struct Step {
  enum class Kind : uint8_t {
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    /// Computes x * operand + shift, where the shifts lie `shifts` elements after the operand.
    kNormalize,
    /// Gives `a` where the operand is not zero.
    kFill,
    /// Computes x * a + b. This kind and the following ones have no operand.
    kAffine,
    /// Limits x to [a, b], and keeps NaN.
    kClamp,
    /// Multiplies a negative x by a.
    kLeakyRelu,
    kGelu,
    kGeluTanh,
    kSilu,
    kSigmoid,
    kTanh,
    kHardswish,
    kHardsigmoid,
  };

  Kind kind = Kind::kAffine;
  Operand operand;
  float a = 0, b = 0;
  int64_t shifts = 0;

  bool has_operand() const { return kind < Kind::kAffine; }
};
/// The steps that a kernel applies to its result, in order.
using Steps = std::span<const Step>;

/// Applies the steps to `count` elements of `x` and writes them to `y`, which may be `x`.
void apply(Steps steps, const float* x, int64_t count, float* y);
/// Writes the scales of a batch norm to `y`, and then its shifts. `norm` is its weight, its bias,
/// its mean and its variance, of which the first two may be null.
void fold_norm(const std::array<const float*, 4>& norm, int64_t channels, float epsilon, float* y);
/// Copies a tensor of these `sizes` from one layout to another.
void copy(std::span<const int64_t> sizes, const float* x, std::span<const int64_t> x_strides,
          float* y, std::span<const int64_t> y_strides);

/// A row-major matrix of weights, with a row for each output channel.
struct Matrix {
  /// The first three are multiplied as floats. The last two are words of 32 bits, which hold two
  /// bfloat16 or four int8 from neighbouring input channels. For those, the activations are rounded
  /// to the same type, and `columns` counts words.
  enum class Element : uint8_t { kFloat, kBFloat16, kInt8, kPairs, kQuads };

  const void* data = nullptr;
  int64_t rows = 0, columns = 0;
  Element element = Element::kFloat;
  /// For integers, the factor by which those of each row are multiplied, and for kQuads their sum.
  const float* scales = nullptr;
  const int32_t* sums = nullptr;

  /// Returns how many input channels one element covers.
  static constexpr int64_t channels_in(Element element) {
    return element == Element::kQuads ? 4 : element == Element::kPairs ? 2 : 1;
  }
  bool has_words() const { return channels_in(element) > 1; }
};
/// Whether this processor has instructions that multiply such words. If not, no kernel takes them.
bool can_multiply(Matrix::Element words);

/// Computes y = x * transpose(weights) for `rows` rows of `x`.
void linear(const Matrix& weights, const float* x, int64_t rows, Steps steps, float* y);

/// Matrices in a tensor of [samples, heads, rows, columns].
struct Matrices {
  const float* data = nullptr;
  std::array<int64_t, 4> strides{};
  /// How many heads share one matrix.
  int64_t group = 1;

  const float* at(int64_t sample, int64_t head) const {
    return data + sample * strides[0] + head / group * strides[1];
  }
};

/// A product of [rows, depth] and [depth, columns] for each head of each sample. Of the last two
/// strides of each side, one must be 1. For attention, that is the last of `left`.
struct Products {
  int64_t samples = 1, heads = 1, rows = 0, depth = 0, columns = 0;
  Matrices left, right;
};
void multiply(const Products& products, Steps steps, float* y);

/// The softmax of some products, times the values.
struct Attention {
  Products scores;
  /// The steps between the products and the softmax.
  Steps steps;
  /// Whether a query sees only the keys up to its own position. No step may then have an operand.
  bool causal = false;
  /// These are [keys, width] for each head, and their last stride must be 1.
  Matrices values;
  int64_t width = 0;
  /// The result's strides for a sample, a head and a query.
  std::array<int64_t, 3> strides{};
  /// If it is set, it gets the logarithm of each softmax's denominator, as [samples, queries,
  /// heads].
  float* log_sums = nullptr;
};
/// Returns false if a result is not finite, as for a query whose keys are all masked. The scores of
/// a few queries are in memory at a time.
bool attend(const Attention& attention, float* y);

/// A window that slides over one dimension.
struct Slide {
  int64_t input = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
  /// How much longer the padding is at the end than at the start. Either may be negative.
  int64_t extra = 0;

  int64_t output() const {
    return (input + 2 * padding + extra - dilation * (kernel - 1) - 1) / stride + 1;
  }
  bool is_point() const { return kernel == 1 && stride == 1 && padding == 0 && extra == 0; }
};

/// An input of [batch, channels, depth, height, width] and the window over it.
struct Windows {
  int64_t batch = 0, channels = 0;
  Slide across, down, deep;

  int64_t input_plane() const { return deep.input * down.input * across.input; }
  int64_t output_plane() const { return deep.output() * down.output() * across.output(); }
  bool is_pointwise() const { return across.is_point() && down.is_point() && deep.is_point(); }
  int64_t taps() const { return deep.kernel * down.kernel * across.kernel; }
};

/// Computes a convolution. The weights have a row of [channels of a group, taps] for each output
/// channel. They are floats or, without groups, words, whose last may have zeros for some channels.
void convolve(const Matrix& weights, const Windows& windows, const float* x, Steps steps, float* y);
/// Computes a transposed convolution, which is also the gradient of a convolution's input.
/// `windows` lie over its result `y`, which has their channels, and `x` has an element for each
/// window. The weights are floats, with a row of [channels of a group, taps] for each channel of
/// `x`.
void convolve_transposed(const Matrix& weights, const Windows& windows, const float* x, Steps steps,
                         float* y);

enum class Pooling : uint8_t { kMax, kAverage };
/// Pools windows without depth. An average counts the padding, and a NaN is a window's maximum.
void pool(Pooling pooling, const Windows& windows, const float* x, Steps steps, float* y);

/// The input of a kernel that treats each row by itself.
struct Rows {
  const float* data = nullptr;
  int64_t count = 0, width = 0;
};
/// Subtracts each row's mean if it `centers`, and divides by the root of its mean square plus
/// `epsilon`. Unless `moments` is null, it gets all rows' means, and then their inverse roots.
void normalize(const Rows& x, bool centers, float epsilon, Steps steps, float* y,
               float* moments = nullptr);
void softmax(const Rows& x, Steps steps, float* y);
void average(const Rows& x, Steps steps, float* y);

/// One direction of one layer of an LSTM or a GRU, with its gates in libtorch's order.
struct Recurrence {
  int64_t length = 0, batch = 0;
  bool reversed = false;
  /// The hidden state's weights, and its bias or null.
  Matrix weights;
  const float* bias = nullptr;
  /// The input's share of the gates, for each position.
  const float* gates = nullptr;
  /// These count the positions from one time step to the next, and from one sample to the next.
  int64_t time_stride = 0, sample_stride = 0;
  /// The states of [batch, width], which are updated in place. A GRU has no `cell`.
  float *hidden = nullptr, *cell = nullptr;
  /// If they are set, they get the hidden state's share of the gates and the cell, as [length,
  /// batch, any].
  float *kept_gates = nullptr, *kept_cells = nullptr;
};
/// Writes the hidden state of each position to `y`, whose rows are `stride` apart.
void recur(const Recurrence& recurrence, float* y, int64_t stride);

}  // namespace blockgraph::detail::kernels
