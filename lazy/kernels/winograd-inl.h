// 3x3 convolutions by Winograd's F(2x2, 3x3), in which 16 matrix products give a square of 2x2
// outputs where the direct method takes 36. Unlike the variants with larger squares, it forms each
// output from the inputs of that output's own window alone, so a huge value reaches no other.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr int64_t kTerms = 16;
/// The number of output channels whose filters are transformed and multiplied together.
inline constexpr int64_t kFilterBlock = 16;

inline bool suits_winograd(const Matrix& weights, const Windows& windows) {
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kMostChannels = 512;
  const auto fits = [](const Slide& slide) {
    return slide.kernel == 3 && slide.stride == 1 && slide.dilation == 1 && slide.output() >= 6;
  };
  // A tap that is zero, as in a masked convolution, would let its input through by rounding. The
  // first and the last output channel stand for all.
  const auto has_zero = [&](int64_t row) {
    const std::span filters(static_cast<const float*>(weights.data) + row * weights.columns,
                            weights.columns);
    return std::ranges::count(filters, 0.0F) > 0;
  };
  // Transforming the filters has to be repaid by some vectors of squares.
  return fits(windows.across) && fits(windows.down) && windows.deep.input == 1 &&
         windows.deep.is_point() && weights.columns == 9 * windows.channels &&
         std::min(weights.rows, windows.channels) >= kLeastChannels &&
         std::max(weights.rows, windows.channels) <= kMostChannels &&
         windows.batch * windows.output_plane() >= 4 * kTileWidth && !has_zero(0) &&
         !has_zero(weights.rows - 1);
}

/// Transforms the filters of `count` output channels into kTerms matrices of [kFilterBlock, pitch].
inline void transform_filters(const float* filters, int64_t count, int64_t channels, float* to,
                              int64_t pitch) {
  HWY_ALIGN float taps[9][kLanes]{};
  const int64_t stride = kFilterBlock * pitch;
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t c = 0; c < channels; c += kLanes) {
      const float* from = filters + (row * channels + c) * 9;
      for (int64_t i = 0; i < 9 * kLanes; i += kLine) prefetch(from + 1024 + i);
      transpose(from, 9, std::min(kLanes, channels - c), 9, taps[0], kLanes);
      Vector g[4][3];
      HWY_UNROLL(3)
      for (int j = 0; j < 3; ++j) {
        g[0][j] = load(taps[j]);
        g[3][j] = load(taps[6 + j]);
        g[1][j] = (g[0][j] + g[3][j] + load(taps[3 + j])) * all(0.5F);
        g[2][j] = (g[0][j] + g[3][j] - load(taps[3 + j])) * all(0.5F);
      }
      HWY_UNROLL(4)
      for (int64_t i = 0; i < 4; ++i) {
        float* term = to + 4 * i * stride + row * pitch + c;
        store(g[i][0], term);
        store((g[i][0] + g[i][2] + g[i][1]) * all(0.5F), term + stride);
        store((g[i][0] + g[i][2] - g[i][1]) * all(0.5F), term + 2 * stride);
        store(g[i][2], term + 3 * stride);
      }
    }
  }
}

/// Transforms `count` squares of 4x4 inputs, whose elements are rows of `x` at these `offsets`,
/// into kTerms rows that lie `stride` apart.
inline void transform_inputs(const float* x, const int32_t* offsets, int64_t count, float* to,
                             int64_t stride) {
  for (int64_t at = 0; at < count; at += kLanes) {
    Vector d[4][4];
    HWY_UNROLL(4)
    for (int j = 0; j < 4; ++j) {
      const Vector second = load(x + offsets[4 + j] + at);
      const Vector third = load(x + offsets[8 + j] + at);
      d[0][j] = load(x + offsets[j] + at) - third;
      d[1][j] = second + third;
      d[2][j] = third - second;
      d[3][j] = second - load(x + offsets[12 + j] + at);
    }
    HWY_UNROLL(4)
    for (int64_t i = 0; i < 4; ++i) {
      float* term = to + 4 * i * stride + at;
      store(d[i][0] - d[i][2], term);
      store(d[i][1] + d[i][2], term + stride);
      store(d[i][2] - d[i][1], term + 2 * stride);
      store(d[i][1] - d[i][3], term + 3 * stride);
    }
  }
}

/// Turns the kTerms products of `count` squares, which lie `stride` apart, into their upper and
/// lower rows of outputs, which lie `gap` apart. Returns whether all are finite.
inline bool transform_outputs(const float* products, int64_t stride, int64_t count,
                              const Finish& finish, float* to, int64_t gap) {
  const Vector bias = all(finish.bias != nullptr ? *finish.bias : 0);
  const ChannelFinish finished(finish);
  Vector zero_if_finite = all(0);
  for (int64_t at = 0; at < count; at += kLanes) {
    Vector m[2][4];
    HWY_UNROLL(4)
    for (int64_t j = 0; j < 4; ++j) {
      const float* term = products + j * stride + at;
      m[0][j] = load(term) + load(term + 4 * stride) + load(term + 8 * stride);
      m[1][j] = load(term + 4 * stride) - load(term + 8 * stride) - load(term + 12 * stride);
    }
    HWY_UNROLL(2)
    for (int i = 0; i < 2; ++i) {
      const Vector left = m[i][0] + m[i][1] + m[i][2];
      const Vector right = m[i][1] - m[i][2] - m[i][3];
      zero_if_finite +=
          hn::IfThenElseZero(hn::FirstN(kFloats, count - at), (left + right) * all(0));
      hn::StoreInterleaved2(finished(left + bias), finished(right + bias), kFloats,
                            to + i * gap + 2 * at);
    }
  }
  return hn::AllFalse(kFloats, hn::IsNaN(zero_if_finite));
}

/// One convolution. Its patches count squares, and not single outputs.
class Winograd {
 public:
  Winograd(const Matrix& weights, const Windows& windows, Steps steps)
      : filters_(static_cast<const float*>(weights.data)),
        outputs_(weights.rows),
        height_(windows.down.output()),
        width_(windows.across.output()),
        squares_(squares_of(windows, false)),
        covering_(squares_of(windows, true)),
        patches_(
            covering_,
            std::clamp<int64_t>(kSlab / (kTerms * windows.channels), kTileWidth, 2 * kTileWidth),
            true),
        filter_pitch_(round_up(windows.channels, kLine) + kLine),
        steps_(steps),
        finish_(Finish::take(steps_, outputs_, height_ * width_)) {}

  /// Returns false if a sum is not finite, since this method turns infinities into NaN.
  bool run(const float* x, float* y) {
    const int64_t blocks = ceil_div(outputs_, kFilterBlock);
    // Filters that many patches need are transformed once. Others stay in the cache.
    float* all = patches_.count() > 2 ? scratch(Scratch::kOuter, blocks * block_floats()) : nullptr;
    if (all != nullptr) {
      run_ranges(blocks, 1, 8 * outputs_ * squares_.channels, [&](int64_t begin, int64_t end) {
        for (int64_t b = begin; b < end; ++b)
          transform_block(b * kFilterBlock, all + b * block_floats());
      });
    }
    const Partition partition(patches_.count(), outputs_, kFilterBlock,
                              4 * squares_.batch * height_ * width_ * outputs_ * squares_.channels);
    partition.run([&](int64_t chunk, int64_t begin, int64_t end) {
      run_patch(patches_[chunk], begin, end, all, x, y);
    });
    return finite_;
  }

 private:
  /// Returns the windows of the squares. For them to be `covering` an odd number of outputs, the
  /// input counts as larger.
  static Windows squares_of(Windows windows, bool covering) {
    for (Slide* slide : {&windows.across, &windows.down})
      *slide = {slide->input + (covering ? slide->output() % 2 : 0), 4, 2, slide->padding};
    return windows;
  }

  int64_t block_floats() const { return kTerms * kFilterBlock * filter_pitch_; }
  const float* transform_block(int64_t first, float* to) const {
    transform_filters(filters_ + first * 9 * squares_.channels,
                      std::min(kFilterBlock, outputs_ - first), squares_.channels, to,
                      filter_pitch_);
    return to;
  }

  void run_patch(const Patch& patch, int64_t begin, int64_t end, const float* all, const float* x,
                 float* y) {
    const int64_t channels = squares_.channels;
    const Strips strips(squares_, patch);
    const std::vector<int32_t> taps = strips.offsets(1);
    const int64_t pitch = round_up(patch.size(), kLanes);
    const int64_t odd =
        patch.size() % kLanes <= 2 && patch.size() > kLanes ? patch.size() % kLanes : 0;
    const int64_t inputs_stride = channels * pitch + kLine;
    const int64_t products_stride = kFilterBlock * pitch + kLine;
    float* inputs = scratch(Scratch::kRight, kTerms * (inputs_stride + odd * filter_pitch_));
    float* odd_inputs = inputs + kTerms * inputs_stride;
    float* products =
        scratch(Scratch::kResult, kTerms * products_stride + 4 * pitch + strips.floats_per_slice());
    float* rows = products + kTerms * products_stride;
    for (int64_t c = 0; c < channels; ++c) {
      strips.pack<2>(x + patch.image * channels * squares_.input_plane(), c, 1, rows);
      transform_inputs(rows, taps.data(), patch.size(), inputs + c * pitch, inputs_stride);
      for (int64_t term = 0; term < kTerms; ++term) {
        for (int64_t i = 0; i < odd; ++i)
          odd_inputs[(term * odd + i) * filter_pitch_ + c] =
              inputs[term * inputs_stride + c * pitch + patch.size() - odd + i];
      }
    }
    const std::vector<int32_t> offsets = even_offsets(channels, pitch);
    for (int64_t first = begin; first < end; first += kFilterBlock) {
      const int64_t count = std::min(kFilterBlock, end - first);
      const float* filters = all != nullptr
                                 ? all + first / kFilterBlock * block_floats()
                                 : transform_block(first, scratch(Scratch::kLeft, block_floats()));
      for (int64_t term = 0; term < kTerms; ++term) {
        multiply_block({filters + term * kFilterBlock * filter_pitch_, filter_pitch_, count},
                       {inputs + term * inputs_stride, offsets.data(), channels, patch.size() - odd,
                        odd_inputs + term * odd * filter_pitch_, filter_pitch_, odd},
                       {products + term * products_stride, pitch, false, nullptr});
      }
      for (int64_t row = 0; row < count; ++row) {
        if (!transform_outputs(products + row * pitch, products_stride, patch.size(),
                               finish_.from(first + row), rows, 2 * pitch))
          finite_ = false;
        write(patch, first + row, rows, 2 * pitch, y);
      }
    }
  }

  /// Copies one channel of a patch to `y` from the upper and the lower `rows`, and applies the
  /// steps.
  void write(const Patch& patch, int64_t channel, const float* rows, int64_t gap, float* y) const {
    const int64_t lines = std::min(2 * patch.rows, height_ - 2 * patch.row);
    const int64_t length = std::min(2 * patch.columns, width_ - 2 * patch.column);
    for (int64_t image = 0; image < patch.images; ++image) {
      const int64_t top = ((patch.image + image) * outputs_ + channel) * height_ + 2 * patch.row;
      for (int64_t line = 0; line < lines; ++line) {
        float* to = y + (top + line) * width_ + 2 * patch.column;
        copy_floats(rows + line % 2 * gap + 2 * (line / 2 * patch.images + image) * patch.columns,
                    length, to);
        for (int64_t i = 0; i < length; i += kLine) prefetch(to + 4 * height_ * width_ + i);
      }
      run_steps_on_block(steps_, top, lines, 2 * patch.column, 2 * patch.column + length, width_,
                         y);
    }
  }

  const float* filters_;
  int64_t outputs_, height_, width_;
  Windows squares_, covering_;
  Patches patches_;
  int64_t filter_pitch_;
  Steps steps_;
  Finish finish_;
  std::atomic<bool> finite_ = true;
};

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
