#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

// CPU kernels for float32 inference, on contiguous memory. Except for Winograd's convolution, they
// read weights in libtorch's own layout, so any shape runs with no preparation. Highway picks the
// instructions at run time, and the work is shared among libtorch's threads.
namespace blockgraph::detail::kernels {

/// A row-major matrix of weights, with a row for each output channel.
struct Matrix {
  enum class Element : uint8_t { kFloat, kBFloat16, kInt8 };

  const void* data = nullptr;
  int64_t rows = 0, columns = 0;
  Element element = Element::kFloat;
  /// For kInt8, the factor by which each row's integers are multiplied.
  const float* scales = nullptr;
};

/// An elementwise op that a kernel applies to its results while they are in the cache.
struct Step {
  enum class Kind : uint8_t {
    /// Computes x * operand[channel].
    kScaleChannels,
    /// Computes x + operand[channel].
    kShiftChannels,
    /// Computes x * operand[channel] + operand[channels + channel].
    kNormalize,
    /// kAdd and kMultiply have an operand laid out like the result, and take its matching element.
    kAdd,
    kMultiply,
    /// Computes x * a + b.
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
  };

  Kind kind = Kind::kAffine;
  const float* operand = nullptr;
  float a = 0, b = 0;

  bool is_positional() const { return kind == Kind::kAdd || kind == Kind::kMultiply; }
};

/// The steps that a kernel applies, in order, to its result. Element i of that result belongs to
/// the channel i / plane % channels.
struct Epilogue {
  std::span<const Step> steps;
  int64_t channels = 1, plane = 1;
};

/// A window that slides over one dimension.
struct Slide {
  int64_t input = 0, kernel = 1, stride = 1, padding = 0, dilation = 1;

  int64_t output() const {
    return (input + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1;
  }
};

/// An input of [batch, channels, height, width] and the window over it.
struct Windows {
  int64_t batch = 0, channels = 0;
  Slide down, across;

  int64_t input_plane() const { return down.input * across.input; }
  int64_t output_plane() const { return down.output() * across.output(); }
};

/// The arguments of scaled dot-product attention.
struct Attention {
  /// A tensor of [batch, heads, queries or keys, width]. A mask is [batch, heads, queries, keys].
  struct Operand {
    const float* data = nullptr;
    std::array<int64_t, 4> strides{};
  };

  int64_t batch = 0, heads = 0, queries = 0, keys = 0, width = 0;
  /// How many heads share their keys and values.
  int64_t group = 1;
  float scale = 1;
  bool causal = false;
  /// The mask is added to the scores, and its data may be null. The query, the key and the value
  /// must have a last stride of 1.
  Operand query, key, value, mask;
};

/// Computes attention into `y`, as [batch, queries, heads, width]. Returns false if a result is not
/// finite, as happens for a query whose keys are all masked.
bool attend(const Attention& attention, float* y);
/// Applies the epilogue to `count` elements of `x` and writes them to `y`, which may be `x`.
void apply(const Epilogue& epilogue, const float* x, int64_t count, float* y);
/// Computes y = x * transpose(weights) for `rows` rows of `x`, and applies the epilogue.
void linear(const Matrix& weights, const float* x, int64_t rows, const Epilogue& epilogue,
            float* y);
/// Computes a 2D convolution without groups, and applies the epilogue. The weights must be floats,
/// with a row of [channels, kernel height, kernel width] for each output channel.
void convolve(const Matrix& weights, const Windows& windows, const float* x,
              const Epilogue& epilogue, float* y);
/// Takes the largest element of each window, and applies the epilogue. A NaN in a window gives NaN.
void max_pool(const Windows& windows, const float* x, const Epilogue& epilogue, float* y);

/// Whether Winograd's F(4x4, 3x3), which needs a quarter of the multiplications, applies to this
/// convolution and is likely to save time. `outputs` is the number of output channels.
bool suits_winograd(const Windows& windows, int64_t outputs);
/// The number of output channels whose transformed weights lie together, and are multiplied
/// together.
inline constexpr int64_t kWinogradRows = 24;
/// Transforms each 3x3 filter to the 6x6 that `convolve_winograd` reads, which takes four times the
/// memory.
std::vector<float> winograd_weights(const Matrix& weights);
/// Computes what `convolve` does, from the result of `winograd_weights`. Returns false if a result
/// is not finite. The caller must then use `convolve`, since this method spreads a NaN over its
/// tile and turns infinities into NaN.
bool convolve_winograd(const float* transformed, int64_t outputs, const Windows& windows,
                       const float* x, const Epilogue& epilogue, float* y);

}  // namespace blockgraph::detail::kernels
