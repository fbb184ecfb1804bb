// Depthwise convolutions and pooling, in which each plane of the result comes from one plane.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// A band of rows of one input plane, with its padding. Each row is divided by the remainders of
/// its positions modulo the stride, so that one tap of neighbouring windows is one vector.
class PaddedBand {
 public:
  /// The windows of one vector of outputs.
  struct Slot {
    int64_t from, to, lanes;
  };

  explicit PaddedBand(const Windows& windows) : down_(windows.down), width_(windows.across.input) {
    const Slide& across = windows.across;
    const int64_t reach = (across.kernel - 1) * across.dilation;
    const int64_t length = across.output() + reach / across.stride;
    strip_ = round_up(length, kLanes);
    for (int64_t phase = 0; phase < std::min(across.stride, reach + 1); ++phase)
      stretches_.emplace_back(phase - across.padding, across.stride, length, across.input);
    pitch_ = strip_ * std::ssize(stretches_);
    rows = even_part(down_.output(), std::max<int64_t>(8, 2 * kPiece / (pitch_ * down_.stride)));
    for (int64_t tap = 0; tap < windows.taps(); ++tap) {
      const int64_t column = tap % across.kernel * across.dilation;
      taps.push_back(tap / across.kernel * down_.dilation * pitch_ +
                     column % across.stride * strip_ + column / across.stride);
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < across.output(); i += kLanes)
        slots.push_back(
            {row * down_.stride * pitch_ + i, row * across.output() + i, across.output() - i});
    }
  }

  int64_t floats() const { return lines_for(rows) * pitch_; }

  /// Copies what the `count` rows of outputs from `first` on read of `plane`.
  template <int kStride>
  HWY_NOINLINE void fill(const float* plane, int64_t first, int64_t count, float padding,
                         float* to) const {
    const int64_t top = first * down_.stride - down_.padding;
    const int64_t bottom = top + lines_for(count);
    const int64_t height = down_.input;
    const int64_t width = width_;
    const int64_t strip = strip_;
    const Stretch only = stretches_[0];
    for (int64_t line = top; line < bottom; ++line) {
      const float* from = line >= 0 && line < height ? plane + line * width : nullptr;
      if constexpr (kStride == 1) {
        copy_stretch<1>(from, only, all(padding), std::exchange(to, to + strip));
      } else {
        for (const Stretch& stretch : stretches_)
          copy_stretch<kStride>(from, stretch, all(padding), std::exchange(to, to + strip));
      }
    }
  }

  /// The number of rows of outputs in a band.
  int64_t rows = 0;
  /// Where each tap of a window lies, from the window's start.
  std::vector<int64_t> taps;
  std::vector<Slot> slots;

 private:
  int64_t lines_for(int64_t outputs) const {
    return (outputs - 1) * down_.stride + (down_.kernel - 1) * down_.dilation + 1;
  }

  Slide down_;
  int64_t width_, strip_ = 0, pitch_ = 0;
  std::vector<Stretch> stretches_;
};

/// Reduces the windows of kSlots slots, of which only `count` may exist. `filter` has a weight for
/// each tap, unless it takes the maximum.
template <bool kTakesMaximum, int kSlots>
HWY_INLINE void reduce_slots(const float* padded, std::span<const int64_t> taps,
                             const PaddedBand::Slot* slots, int64_t count, const float* filter,
                             const Finish& finish, float* y) {
  Vector sums[kSlots];
  const float* from[kSlots];
  HWY_UNROLL(8)
  for (int i = 0; i < kSlots; ++i) {
    from[i] = padded + slots[std::min<int64_t>(i, count - 1)].from;
    sums[i] = all(kTakesMaximum ? -INFINITY : finish.bias != nullptr ? *finish.bias : 0);
  }
  for (const int64_t tap : taps) {
    const Vector weight = all(kTakesMaximum ? 0 : *filter++);
    HWY_UNROLL(8)
    for (int i = 0; i < kSlots; ++i) {
      const Vector next = load(from[i] + tap);
      sums[i] = kTakesMaximum
                    ? hn::IfThenElse(hn::Or(next > sums[i], hn::IsNaN(next)), next, sums[i])
                    : hn::MulAdd(weight, next, sums[i]);
    }
  }
  const bool scales = finish.scales != nullptr;
  const Vector scale = all(scales ? *finish.scales : 1);
  const Vector shift = all(scales ? *finish.shifts : -0.0F);
  const Vector low = all(finish.limits != nullptr ? finish.limits->a : -INFINITY);
  const Vector high = all(finish.limits != nullptr ? finish.limits->b : INFINITY);
  HWY_UNROLL(8)
  for (int i = 0; i < kSlots; ++i) {
    if (i < count)
      store(clamp(hn::MulAdd(sums[i], scale, shift), low, high), y + slots[i].to, slots[i].lanes);
  }
}

/// Computes `outputs` planes for each image. The filter of each is `stride` after that of the last.
template <bool kTakesMaximum>
void reduce_planes(const Windows& windows, const float* x, const float* filters, int64_t stride,
                   int64_t outputs, Steps steps, float* y) {
  constexpr int kSlots = 7;
  const int64_t plane = windows.output_plane();
  const int64_t input_plane = windows.input_plane();
  const int64_t height = windows.down.output();
  const int64_t width = windows.across.output();
  const int64_t each = outputs / windows.channels;
  const int64_t planes = windows.batch * outputs;
  const Finish finish = kTakesMaximum ? Finish() : Finish::take(steps, outputs, plane);
  const PaddedBand band(windows);
  const int64_t slots_per_row = std::ssize(band.slots) / band.rows;
  const int64_t cycles = planes * height * slots_per_row * (windows.taps() + 20);
  run_ranges(planes, 1, cycles, [&](int64_t begin, int64_t end) HWY_ATTR {
    float* padded = scratch(Scratch::kRight, band.floats());
    // The steps wait for a piece of results, however small the planes are.
    int64_t finished = begin * plane;
    for (int64_t p = begin, channel = begin % outputs; p < end; ++p) {
      const Finish own = finish.from(channel);
      const float* from = x + (each == 1 ? p : p / each) * input_plane;
      for (int64_t row = 0; row < height; row += band.rows) {
        const int64_t rows = std::min(band.rows, height - row);
        with_stride(windows.across.stride, [&](auto step) HWY_ATTR {
          band.template fill<decltype(step)::value>(from, row, rows, kTakesMaximum ? -INFINITY : 0,
                                                    padded);
        });
        const int64_t count = rows * slots_per_row;
        for (int64_t i = 0; i < count; i += kSlots) {
          reduce_slots<kTakesMaximum, kSlots>(padded, band.taps, &band.slots[i], count - i,
                                              filters + channel * stride, own,
                                              y + p * plane + row * width);
        }
        const int64_t done = p * plane + (row + rows) * width;
        if (done - finished < kPiece / 2 && done < end * plane) continue;
        run_steps(steps, finished, y + finished, done - finished, y + finished);
        finished = done;
      }
      if (++channel == outputs) channel = 0;
    }
  });
}

inline void convolve_planes(const Matrix& weights, const Windows& windows, const float* x,
                            Steps steps, float* y) {
  reduce_planes<false>(windows, x, static_cast<const float*>(weights.data), weights.columns,
                       weights.rows, steps, y);
}

inline void run_pool(Pooling pooling, const Windows& windows, const float* x, Steps steps,
                     float* y) {
  const std::vector<float> filter(windows.taps(), 1 / static_cast<float>(windows.taps()));
  const auto reduce = pooling == Pooling::kMax ? reduce_planes<true> : reduce_planes<false>;
  reduce(windows, x, filter.data(), 0, windows.channels, steps, y);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
