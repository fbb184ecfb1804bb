// 3x3 convolutions by Winograd's F(2x2, 3x3), in which 16 matrix products give a square of 2x2
// outputs where the direct method takes 36. Unlike the variants with larger squares, it forms each
// output from the inputs of that output's own window alone, so a huge value reaches no other.
// All vectors have a lane for each channel, so planes of any width fill them.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr int64_t kTerms = 16;
/// The filters of so many input channels and as many output channels are transformed together. They
/// give a square panel for each term, which stays in the L1 cache while all squares pass over it.
inline constexpr int64_t kPanel = 64;
inline constexpr int64_t kPanelFloats = kPanel * kPanel + kLine;

inline bool suits_winograd(const Matrix& weights, const Windows& windows) {
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kMostChannels = 512;
  // Transforming the filters has to be repaid by this many outputs, or by more if they are large.
  const int64_t least_outputs = weights.rows * windows.channels > 128 * 128 ? 96 : 64;
  const auto fits = [](const Slide& slide) {
    return slide.kernel == 3 && slide.stride == 1 && slide.dilation == 1 && slide.output() >= 4;
  };
  return fits(windows.across) && fits(windows.down) && windows.deep.input == 1 &&
         windows.deep.is_point() && weights.columns == 9 * windows.channels &&
         std::min(weights.rows, windows.channels) >= kLeastChannels &&
         std::max(weights.rows, windows.channels) <= kMostChannels &&
         windows.batch * windows.output_plane() >= least_outputs;
}

/// Transforms a vector of filters, whose taps lie kPanel apart, into a vector of each panel.
HWY_INLINE void transform_filter(const float* taps, float* panels) {
  Vector g[4][3];
  HWY_UNROLL(3)
  for (int64_t j = 0; j < 3; ++j) {
    g[0][j] = load(taps + j * kPanel);
    g[3][j] = load(taps + (6 + j) * kPanel);
    const Vector half = (g[0][j] + g[3][j]) * all(0.5F);
    g[1][j] = hn::MulAdd(load(taps + (3 + j) * kPanel), all(0.5F), half);
    g[2][j] = hn::NegMulAdd(load(taps + (3 + j) * kPanel), all(0.5F), half);
  }
  HWY_UNROLL(4)
  for (int64_t i = 0; i < 4; ++i) {
    float* term = panels + 4 * i * kPanelFloats;
    const Vector half = (g[i][0] + g[i][2]) * all(0.5F);
    store(g[i][0], term);
    store(hn::MulAdd(g[i][1], all(0.5F), half), term + kPanelFloats);
    store(hn::NegMulAdd(g[i][1], all(0.5F), half), term + 2 * kPanelFloats);
    store(g[i][2], term + 3 * kPanelFloats);
  }
}

/// Whether an output has a tap that is zero in all these `channels` while another tap is not. That
/// is a mask, and this method would let the masked input through by rounding.
HWY_INLINE bool has_mask(const float* taps, int64_t channels) {
  const auto is_unused = [&](int64_t tap) HWY_ATTR {
    auto unused = load(taps + tap * kPanel) == all(0);
    for (int64_t c = 1; c < channels && !hn::AllFalse(kFloats, unused); ++c)
      unused = hn::And(unused, load(taps + (9 * c + tap) * kPanel) == all(0));
    return unused;
  };
  const auto first = is_unused(0);
  for (int64_t tap = 1; tap < 9; ++tap) {
    if (!hn::AllFalse(kFloats, hn::Xor(first, is_unused(tap)))) return true;
  }
  return false;
}

/// Transforms the `filters` of some `channels` into kTerms panels. Returns false for a mask.
HWY_NOINLINE inline bool transform_filters(const Left& filters, int64_t channels, float* panels) {
  constexpr int64_t kTogether = 8;
  HWY_ALIGN float taps[9 * kTogether][kPanel];
  if (filters.rows % kLanes != 0) std::fill_n(taps[0], 9 * kTogether * kPanel, 0.0F);
  for (int64_t first = 0, count = 0; first < channels; first += count) {
    count = even_part(channels - first, kTogether);
    transpose(filters.data + 9 * first, filters.stride, filters.rows, 9 * count, taps[0], kPanel);
    for (int64_t output = 0; output < filters.rows; output += kLanes) {
      if (has_mask(taps[0] + output, count)) return false;
    }
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t output = 0; output < filters.rows; output += kLanes)
        transform_filter(taps[9 * c] + output, panels + (first + c) * kPanel + output);
    }
  }
  return true;
}

/// Transforms a square of 4x4 inputs, which lie in `pixels` at these `offsets`, into kTerms vectors
/// that lie `stride` apart.
HWY_INLINE void transform_input(const float* pixels, const int32_t* offsets, float* to,
                                int64_t stride) {
  Vector d[4][4];
  HWY_UNROLL(4)
  for (int j = 0; j < 4; ++j) {
    const Vector second = load(pixels + offsets[4 + j]);
    const Vector third = load(pixels + offsets[8 + j]);
    d[0][j] = load(pixels + offsets[j]) - third;
    d[1][j] = second + third;
    d[2][j] = third - second;
    d[3][j] = second - load(pixels + offsets[12 + j]);
  }
  HWY_UNROLL(4)
  for (int64_t i = 0; i < 4; ++i) {
    float* term = to + 4 * i * stride;
    store(d[i][0] - d[i][2], term);
    store(d[i][1] + d[i][2], term + stride);
    store(d[i][2] - d[i][1], term + 2 * stride);
    store(d[i][1] - d[i][3], term + 3 * stride);
  }
}

/// Calls `emit(i, output)` with the 2x2 outputs of kTerms products that lie `stride` apart.
template <class Emit>
HWY_INLINE void transform_output(const float* products, int64_t stride, const Emit& emit) {
  Vector m[2][4];
  HWY_UNROLL(4)
  for (int64_t j = 0; j < 4; ++j) {
    const float* term = products + j * stride;
    m[0][j] = load(term) + load(term + 4 * stride) + load(term + 8 * stride);
    m[1][j] = load(term + 4 * stride) - load(term + 8 * stride) - load(term + 12 * stride);
  }
  HWY_UNROLL(2)
  for (int i = 0; i < 2; ++i) {
    emit(2 * i, m[i][0] + m[i][1] + m[i][2]);
    emit(2 * i + 1, m[i][1] - m[i][2] - m[i][3]);
  }
}

/// The part of a plane that the squares of a patch read or write, as a vector for each position.
/// Vector 0 stands for all positions outside the plane.
struct Pixels {
  /// The squares have this `size`, and the first one of the plane starts in its padding.
  Pixels(const Patch& patch, int64_t size, int64_t height, int64_t width, int64_t above,
         int64_t before)
      : plane(height * width), offsets(patch.rows * patch.columns * size * size) {
    const int64_t top = 2 * patch.row - above;
    const int64_t left = 2 * patch.column - before;
    const int64_t first_row = std::clamp<int64_t>(top, 0, height);
    const int64_t first_column = std::clamp<int64_t>(left, 0, width);
    const int64_t rows = std::clamp(top + 2 * patch.rows + size - 2, first_row, height) - first_row;
    const int64_t columns =
        std::clamp(left + 2 * patch.columns + size - 2, first_column, width) - first_column;
    start = first_row * width + first_column;
    runs = columns == width ? 1 : rows;
    length = columns == width ? rows * width : columns;
    int32_t* next = offsets.data();
    for (int64_t row = top - first_row, end = row + 2 * patch.rows; row < end; row += 2) {
      for (int64_t x = left - first_column, last = x + 2 * patch.columns; x < last; x += 2) {
        for (int64_t i = row; i < row + size; ++i) {
          for (int64_t j = x; j < x + size; ++j) {
            const bool is_inside = i >= 0 && i < rows && j >= 0 && j < columns;
            *next++ = static_cast<int32_t>(is_inside ? (1 + i * columns + j) * kLanes : 0);
          }
        }
      }
    }
  }

  int64_t floats() const { return (1 + runs * length) * kLanes; }

  /// Returns about these positions of `count` planes of `data` from the `first` on, or those of a
  /// patch that comes so many `later`.
  Wanted wanted(const float* data, int64_t first, int64_t count, int64_t later,
                int64_t work) const {
    return {data + first * plane + start + later * runs * length, count, runs * length, plane,
            work};
  }

  int64_t plane;
  /// In the plane, the positions are `runs` of this `length`, a row apart, from `start` on.
  int64_t start, runs, length;
  /// Where the positions of each square lie.
  std::vector<int32_t> offsets;
};

/// Some channels of a batch of images, which have `channels` planes with rows of this `width`.
struct SomeChannels {
  const float* data;
  int64_t channels, width, first, count;
};

/// Copies a patch to `pixels`, a vector of channels at a time. Then it calls `visit` with the
/// offsets of each square, its number in the patch, and the first channel counted from `x.first`.
template <class Visit>
HWY_INLINE void for_each_square(const Patch& patch, const Pixels& read, const SomeChannels& x,
                                float* pixels, const Visit& visit) {
  const int64_t squares = patch.rows * patch.columns;
  const int64_t size = std::ssize(read.offsets) / squares;
  store(all(0), pixels);
  for (int64_t image = 0; image < patch.images; ++image) {
    for (int64_t c = 0; c < x.count; c += kLanes) {
      const float* from =
          x.data + ((patch.image + image) * x.channels + x.first + c) * read.plane + read.start;
      for (int64_t run = 0; run < read.runs; ++run) {
        transpose(from + run * x.width, read.plane, std::min(kLanes, x.count - c), read.length,
                  pixels + (1 + run * read.length) * kLanes, kLanes);
      }
      for (int64_t i = 0; i < squares; ++i) visit(&read.offsets[size * i], image * squares + i, c);
    }
  }
}

/// Returns windows of one element for each square of 2x2 outputs.
inline Windows squares_of(const Windows& windows) {
  return {windows.batch,
          windows.channels,
          {ceil_div(windows.across.output(), 2)},
          {ceil_div(windows.down.output(), 2)}};
}

/// One convolution. Its patches count squares, and not single outputs.
class Winograd {
 public:
  Winograd(const Matrix& weights, const Windows& windows, Steps steps)
      : weights_(weights),
        windows_(windows),
        squares_(squares_of(windows)),
        patches_(squares_, std::clamp<int64_t>(squares_.across.input, 48, 64), true),
        pitch_(round_up(windows.channels, 2 * kLine) + kLine),
        chunks_(ceil_div(windows.channels, kPanel)),
        sets_(ceil_div(weights.rows, kPanel) * chunks_),
        width_(std::min(kPanel, round_up(weights.rows, kLine))),
        steps_(steps),
        finish_(Finish::take(steps_, weights.rows, windows.output_plane())) {}

  /// Returns false if the filters have a mask, or if a sum is not finite, since this method turns
  /// infinities into NaN.
  bool run(const float* x, float* y) {
    // Filters that many patches need are transformed once. Others stay in the cache.
    if (patches_.count() > 2) {
      panels_ = scratch(Scratch::kOuter, sets_ * kTerms * kPanelFloats);
      run_ranges(sets_, 1, 8 * sets_ * kPanelFloats, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end && is_sound_; ++i)
          transform_panels(i, panels_ + i * kTerms * kPanelFloats);
      });
    }
    const Partition partition(
        patches_.count(), weights_.rows, kPanel,
        4 * windows_.batch * windows_.output_plane() * weights_.rows * windows_.channels);
    partition.run([&](int64_t chunk, int64_t begin, int64_t end) {
      if (is_sound_) run_patch(patches_[chunk], begin, end, x, y);
    });
    return is_sound_;
  }

 private:
  /// Returns the filters of one set of panels. The sets are numbered by outputs, then by channels.
  Left filters_of(int64_t set) const {
    const int64_t first = set / chunks_ * kPanel;
    return {static_cast<const float*>(weights_.data) + first * weights_.columns +
                9 * (set % chunks_) * kPanel,
            weights_.columns, std::min(kPanel, weights_.rows - first)};
  }
  int64_t channels_of(int64_t set) const {
    return std::min(kPanel, windows_.channels - set % chunks_ * kPanel);
  }
  const float* transform_panels(int64_t set, float* to) {
    if (!transform_filters(filters_of(set), channels_of(set), to)) is_sound_ = false;
    return to;
  }

  /// Returns what the set after this one needs: its panels, or the filters to make them from.
  Wanted wanted_after(int64_t set, const float* panels, int64_t work) const {
    if (panels_ != nullptr)
      return {panels + kPanelFloats, kTerms, kPanelFloats, kPanelFloats, work};
    const Left next = filters_of(set + 1);
    return {next.data, next.rows, 9 * kPanel, next.stride, work};
  }

  void run_patch(const Patch& patch, int64_t begin, int64_t end, const float* x, float* y) {
    const int64_t inputs_stride = patch.size() * pitch_ + kLine;
    const int64_t products_stride = patch.size() * width_ + kLine;
    const Pixels read(patch, 4, windows_.down.input, windows_.across.input, windows_.down.padding,
                      windows_.across.padding);
    const Pixels written(patch, 2, windows_.down.output(), windows_.across.output(), 0, 0);
    float* inputs = scratch(Scratch::kRight, kTerms * inputs_stride);
    float* products = scratch(Scratch::kResult,
                              kTerms * products_stride + std::max(read.floats(), written.floats()));
    float* pixels = products + kTerms * products_stride;
    for_each_square(patch, read,
                    {x, windows_.channels, windows_.across.input, 0, windows_.channels}, pixels,
                    [&](const int32_t* offsets, int64_t square, int64_t c) HWY_ATTR {
                      transform_input(pixels, offsets, inputs + square * pitch_ + c, inputs_stride);
                    });
    static const std::vector<int32_t> offsets = even_offsets(kPanel, kPanel);
    for (int64_t first = begin; first < end && is_sound_; first += kPanel) {
      const int64_t outputs = std::min(kPanel, end - first);
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const int64_t set = first / kPanel * chunks_ + chunk;
        const float* panels =
            panels_ != nullptr
                ? panels_ + set * kTerms * kPanelFloats
                : transform_panels(set, scratch(Scratch::kLeft, kTerms * kPanelFloats));
        const int64_t work = kTerms * patch.size() * outputs * channels_of(set);
        Wanted wanted = wanted_after(set, panels, work);
        for (int64_t term = 0; term < kTerms; ++term) {
          // Few panels stay in the cache. The next patch's input and this one's output do not.
          if (panels_ != nullptr && sets_ <= 2 && term % (kTerms / 2) == 0) {
            wanted = term == 0 ? read.wanted(x, patch.image * windows_.channels + chunk * kPanel,
                                             channels_of(set), 1, work / 2)
                               : written.wanted(y, patch.image * weights_.rows + first, outputs, 0,
                                                work / 2);
          }
          multiply_block({inputs + term * inputs_stride + chunk * kPanel, pitch_, patch.size()},
                         {panels + term * kPanelFloats, offsets.data(), channels_of(set),
                          round_up(outputs, kLanes)},
                         {products + term * products_stride, width_, chunk > 0, nullptr}, &wanted);
        }
      }
      for (int64_t i = 0; i < outputs; i += kLanes)
        write_outputs(patch, written, first + i, products + i, products_stride, pixels, y);
    }
  }

  /// Writes a vector of output channels from `first` on, and applies the steps.
  void write_outputs(const Patch& patch, const Pixels& written, int64_t first,
                     const float* products, int64_t stride, float* pixels, float* y) {
    const int64_t plane = windows_.output_plane();
    const int64_t squares = patch.rows * patch.columns;
    const int64_t lanes = std::min(kLanes, weights_.rows - first);
    const auto per_lane = [&](const float* data, float otherwise) HWY_ATTR {
      return data != nullptr ? load(data + first, lanes) : all(otherwise);
    };
    const Vector bias = per_lane(finish_.bias, 0);
    ChannelFinish finished(finish_);
    finished.scale = per_lane(finish_.scales, 1);
    finished.shift = per_lane(finish_.shifts, -0.0F);
    Vector zero_if_finite = all(0);
    for (int64_t image = 0; image < patch.images; ++image) {
      for (int64_t i = 0; i < squares; ++i) {
        const int32_t* offsets = &written.offsets[4 * i];
        transform_output(products + (image * squares + i) * width_, stride,
                         [&](int corner, Vector sum) __attribute__((always_inline)) HWY_ATTR {
                           zero_if_finite = hn::Or(zero_if_finite, sum - sum);
                           store(finished(sum + bias), pixels + offsets[corner]);
                         });
      }
      const int64_t channel = (patch.image + image) * weights_.rows + first;
      for (int64_t run = 0; run < written.runs; ++run) {
        const int64_t start = written.start + run * windows_.across.output();
        transpose(pixels + (1 + run * written.length) * kLanes, kLanes, written.length, lanes,
                  y + channel * plane + start, plane);
        run_steps_on_block(steps_, channel, lanes, start, start + written.length, plane, y);
      }
    }
    if (!hn::AllFalse(kFloats, hn::And(hn::FirstN(kFloats, lanes), hn::IsNaN(zero_if_finite))))
      is_sound_ = false;
  }

  Matrix weights_;
  Windows windows_, squares_;
  Patches patches_;
  /// The stride of the transformed inputs' rows, and the number of panels that a row spans.
  int64_t pitch_, chunks_;
  /// The number of sets of kTerms panels.
  int64_t sets_;
  /// The stride of the products' rows.
  int64_t width_;
  Steps steps_;
  Finish finish_;
  /// These are all the transformed filters, or null if each patch transforms its own.
  float* panels_ = nullptr;
  std::atomic<bool> is_sound_ = true;
};

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
