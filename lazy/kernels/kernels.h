#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

// CPU kernels for float32 inference, on contiguous memory. They read weights in libtorch's own
// layout, so no weight is packed and any shape runs at once. Highway picks the instructions at run
// time, and the work is shared among libtorch's threads.
namespace blockgraph::detail::kernels {

/// A row-major matrix of weights, with a row for each output channel.
struct Matrix {
  enum class Element : uint8_t { kFloat, kBFloat16, kInt8 };

  const void* data = nullptr;
  int64_t rows = 0, columns = 0;
  Element element = Element::kFloat;
  /// For kInt8, the factor of each row.
  const float* scales = nullptr;
};

/// An elementwise op that a kernel applies to its results while they are in the cache.
struct Step {
  enum class Kind : uint8_t {
    /// x * operand[channel], and x + operand[channel].
    kScaleChannels,
    kShiftChannels,
    /// x * operand[channel] + operand[channels + channel].
    kNormalize,
    /// These take the operand's element at the same position.
    kAdd,
    kMultiply,
    /// x * a + b.
    kAffine,
    /// Limits x to [a, b], and keeps NaN.
    kClamp,
    /// Its slope is a.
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

/// Steps in their order, for results in which element i has the channel i / plane % channels.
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

struct Attention {
  /// It has the dimensions [batch, heads, queries or keys, width], or for the mask [..., keys].
  struct Operand {
    const float* data = nullptr;
    std::array<int64_t, 4> strides{};
  };

  int64_t batch = 0, heads = 0, queries = 0, keys = 0, width = 0;
  /// How many heads share their keys and values.
  int64_t group = 1;
  float scale = 1;
  bool causal = false;
  /// The mask is added to the scores, and may have no data. The others' last stride is 1.
  Operand query, key, value, mask;
};

/// Writes [batch, queries, heads, width]. Returns false if a result is not finite, as for a query
/// that may see no key.
bool attend(const Attention& attention, float* y);
/// `y` may be `x`.
void apply(const Epilogue& epilogue, const float* x, int64_t count, float* y);
/// y = x * transpose(weights), for `rows` rows of x.
void linear(const Matrix& weights, const float* x, int64_t rows, const Epilogue& epilogue,
            float* y);
/// The weights have to be floats.
void convolve(const Matrix& weights, const Windows& windows, const float* x,
              const Epilogue& epilogue, float* y);
void max_pool(const Windows& windows, const float* x, const Epilogue& epilogue, float* y);

/// Whether Winograd's F(4x4, 3x3) applies and saves time. It takes a quarter of the
/// multiplications.
bool suits_winograd(const Windows& windows, int64_t outputs);
/// The output channels whose transformed weights lie together.
inline constexpr int64_t kWinogradRows = 24;
/// Four times as many numbers as `weights` has.
std::vector<float> winograd_weights(const Matrix& weights);
/// Returns false if a result is not finite. The method spreads NaN over a tile and turns infinities
/// into NaN, so the caller then has to use `convolve`.
bool convolve_winograd(const float* transformed, int64_t outputs, const Windows& windows,
                       const float* x, const Epilogue& epilogue, float* y);

}  // namespace blockgraph::detail::kernels
