// 3x3 convolutions by F(4x4, 3x3), with the transforms of Lavin and Gray (2016). A tile of 6x6
// inputs gives 4x4 outputs through 36 matrix products, and the lanes of a vector hold different
// tiles.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Applies the input transform in one dimension, in place, to six values that lie `step` apart.
HWY_INLINE void transform_inputs(Vector* d, int64_t step) {
  const Vector d0 = d[0], d1 = d[step], d2 = d[2 * step];
  const Vector d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
  const Vector even = hn::NegMulAdd(all(4), d2, d4);
  const Vector odd = hn::NegMulAdd(all(4), d1, d3);
  d[0] = hn::MulAdd(all(4), d0, hn::NegMulAdd(all(5), d2, d4));
  d[step] = even + odd;
  d[2 * step] = even - odd;
  d[3 * step] = hn::MulAdd(all(2), d3 - d1, d4 - d2);
  d[4 * step] = hn::NegMulAdd(all(2), d3 - d1, d4 - d2);
  d[5 * step] = hn::MulAdd(all(4), d1, hn::NegMulAdd(all(5), d3, d5));
}

/// Applies the output transform in one dimension, in place. It turns six values that lie `step`
/// apart into four.
HWY_INLINE void transform_outputs(Vector* m, int64_t step) {
  const Vector sum12 = m[step] + m[2 * step], difference12 = m[step] - m[2 * step];
  const Vector sum34 = m[3 * step] + m[4 * step], difference34 = m[3 * step] - m[4 * step];
  m[0] = m[0] + sum12 + sum34;
  m[step] = hn::MulAdd(all(2), difference34, difference12);
  m[2 * step] = hn::MulAdd(all(4), sum34, sum12);
  m[3 * step] = hn::MulAdd(all(8), difference34, difference12) + m[5 * step];
}

/// Some whole rows of tiles of one image, with the scratch memory in which they are convolved.
class TileBand {
 public:
  TileBand(const Windows& windows, int64_t first_row, int64_t rows)
      : windows_(windows),
        first_row_(first_row),
        rows_(rows),
        across_(ceil_div(windows.across.output(), 4)),
        tiles_(rows * across_),
        width_(round_up(tiles_, kPanel)),
        // A cache line of padding keeps the 36 matrices out of each other's sets.
        inputs_stride_(Panels::size(windows.channels, tiles_) + kLine),
        products_stride_(kWinogradRows * width_ + kLine),
        inputs_(scratch(36 * (inputs_stride_ + products_stride_) + 36 * width_)),
        products_(inputs_ + 36 * inputs_stride_),
        pixels_(products_ + 36 * products_stride_) {}

  /// Transforms the band's tiles of `image` into 36 matrices of [channels, tiles].
  void pack(const float* image) const {
    const auto& [batch, channels, down, across] = windows_;
    const int64_t stride = 4 * across_ + 2;
    std::vector<int32_t> corners(width_);
    for (int64_t t = 0; t < tiles_; ++t)
      corners[t] = static_cast<int32_t>(t / across_ * 4 * stride + t % across_ * 4);
    std::fill_n(pixels_, (4 * rows_ + 2) * stride, 0.0F);
    const int64_t top = 4 * first_row_ - down.padding;
    const int64_t bottom = std::min(down.input, top + 4 * rows_ + 2);
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t y = std::max<int64_t>(top, 0); y < bottom; ++y) {
        std::copy_n(image + (channel * down.input + y) * across.input, across.input,
                    pixels_ + (y - top) * stride + across.padding);
      }
      for (int64_t t = 0; t < tiles_; t += kLanes) {
        const auto corner = hn::LoadU(kIndices, &corners[t]);
        Vector d[36];
        for (int64_t i = 0; i < 6; ++i) {
          HWY_UNROLL(6)
          for (int64_t j = 0; j < 6; ++j)
            d[6 * i + j] = hn::GatherIndex(kFloats, pixels_ + i * stride + j, corner);
          transform_inputs(d + 6 * i, 1);
        }
        for (int64_t j = 0; j < 6; ++j) transform_inputs(d + j, 6);
        float* to = inputs(0).at(channel, t);
        for (int64_t e = 0; e < 36; ++e) store(d[e], to + e * inputs_stride_);
      }
    }
  }

  /// Multiplies each packed matrix by its weights. `transformed` has the 36 matrices of `count`
  /// output channels, and `count` is at most kWinogradRows.
  void multiply(const float* transformed, int64_t count) const {
    const int64_t depth = windows_.channels;
    for (int64_t e = 0; e < 36; ++e) {
      multiply_block({transformed + e * kWinogradRows * depth, count, depth}, 0, count, inputs(e),
                     products_ + e * products_stride_, width_,
                     [](int64_t /*row*/, int64_t /*column*/) {});
    }
  }

  /// Transforms one row of the products back, and writes it to the band's part of that channel's
  /// output `plane`. Returns whether all of it is finite.
  bool unpack(int64_t row, float* plane) const {
    Vector zero_if_finite = hn::Zero(kFloats);
    for (int64_t t = 0; t < tiles_; t += kLanes) {
      Vector m[36];
      for (int64_t e = 0; e < 36; ++e)
        m[e] = load(products_ + e * products_stride_ + row * width_ + t);
      for (int64_t j = 0; j < 6; ++j) transform_outputs(m + j, 6);
      for (int64_t i = 0; i < 4; ++i) {
        Vector* line = m + 6 * i;
        transform_outputs(line, 1);
        zero_if_finite = hn::MulAdd(line[0] + line[1] + line[2] + line[3], all(0), zero_if_finite);
        hn::StoreInterleaved4(line[0], line[1], line[2], line[3], kFloats,
                              pixels_ + 4 * (i * width_ + t));
      }
    }
    const int64_t columns = windows_.across.output();
    for (int64_t y = 0; y < output_rows(); ++y) {
      std::copy_n(pixels_ + 4 * (y % 4 * width_ + y / 4 * across_), columns,
                  plane + first_output() + y * columns);
    }
    return hn::AllFalse(kFloats, hn::IsNaN(zero_if_finite));
  }

  int64_t first_output() const { return 4 * first_row_ * windows_.across.output(); }
  int64_t output_rows() const {
    return std::min(4 * rows_, windows_.down.output() - 4 * first_row_);
  }

 private:
  Panels inputs(int64_t e) const {
    return {inputs_ + e * inputs_stride_, windows_.channels, tiles_};
  }

  const Windows& windows_;
  int64_t first_row_, rows_, across_, tiles_, width_, inputs_stride_, products_stride_;
  float *inputs_, *products_, *pixels_;
};

/// Implements `convolve_winograd`. A task packs one band once, and computes its output channels
/// kWinogradRows at a time.
inline bool winograd_all(const float* transformed, int64_t outputs, const Windows& windows,
                         const float* x, const Epilogue& epilogue, float* y) {
  constexpr int64_t kMostTiles = 64;
  const int64_t plane = windows.output_plane();
  const int64_t down = ceil_div(windows.down.output(), 4);
  const int64_t height = std::max<int64_t>(1, kMostTiles / ceil_div(windows.across.output(), 4));
  const int64_t bands = ceil_div(down, height);
  const Partition partition(windows.batch * bands, outputs, kWinogradRows,
                            windows.batch * plane * outputs * windows.channels);
  std::atomic<bool> finite = true;
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) {
    const int64_t image = chunk / bands;
    const int64_t first_row = chunk % bands * height;
    const TileBand band(windows, first_row, std::min(height, down - first_row));
    band.pack(x + image * windows.channels * windows.input_plane());
    for (int64_t row = begin; row < end; row += kWinogradRows) {
      const int64_t count = std::min(kWinogradRows, end - row);
      band.multiply(transformed + 36 * row * windows.channels, count);
      for (int64_t channel = row; channel < row + count; ++channel) {
        const int64_t start = (image * outputs + channel) * plane;
        if (!band.unpack(channel - row, y + start)) finite = false;
        const int64_t at = start + band.first_output();
        finish(epilogue, at, channel, y + at, band.output_rows() * windows.across.output(), y);
      }
    }
  });
  return finite;
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
