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
    const auto line_of = [=, height = down_.input, width = width_](int64_t row) {
      return top + row >= 0 && top + row < height ? plane + (top + row) * width : nullptr;
    };
    for (const Stretch& stretch : stretches_)
      copy_stretches<kStride>(stretch, lines_for(count), line_of, padding,
                              std::exchange(to, to + strip_), pitch_);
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

/// The scale, the shift and the limits of the first row of a Finish.
struct ChannelFinish {
  explicit ChannelFinish(const Finish& finish)
      : scale(all(finish.scales != nullptr ? *finish.scales : 1)),
        shift(all(finish.scales != nullptr ? *finish.shifts : -0.0F)),
        low(all(finish.limits != nullptr ? finish.limits->a : -INFINITY)),
        high(all(finish.limits != nullptr ? finish.limits->b : INFINITY)) {}

  HWY_INLINE Vector operator()(Vector sum) const {
    return clamp(hn::MulAdd(sum, scale, shift), low, high);
  }

  Vector scale, shift, low, high;
};

/// Applies the steps to the results from `finished` to `done`, once those are many or reach the
/// `end`.
HWY_INLINE void finish_piece(Steps steps, int64_t& finished, int64_t done, int64_t end, float* y) {
  if (done - finished < kPiece / 2 && done < end) return;
  run_steps(steps, finished, y + finished, done - finished, y + finished);
  finished = done;
}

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
  const ChannelFinish finished(finish);
  HWY_UNROLL(8)
  for (int i = 0; i < kSlots; ++i) {
    if (i < count) store(finished(sums[i]), y + slots[i].to, slots[i].lanes);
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
        finish_piece(steps, finished, p * plane + (row + rows) * width, end * plane, y);
      }
      if (++channel == outputs) channel = 0;
    }
  });
}

/// Convolves `count` outputs with a filter of kSize x kSize, from rows of `width` that lie one
/// after another. The sums of each column of taps are masked where that leaves its row.
template <int kSize>
HWY_NOINLINE void convolve_flat(const float* x, int64_t width, int64_t count, const float* filter,
                                const float* masks, int64_t masks_stride, const Finish& finish,
                                float* y) {
  Vector weights[kSize][kSize];
  HWY_UNROLL(49)
  for (int i = 0; i < kSize * kSize; ++i) weights[i / kSize][i % kSize] = all(filter[i]);
  const Vector bias = all(finish.bias != nullptr ? *finish.bias : 0);
  const ChannelFinish finished(finish);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vector sum = bias;
    HWY_UNROLL(7)
    for (int column = 0; column < kSize; ++column) {
      Vector part = weights[0][column] * load(x + i + column);
      HWY_UNROLL(6)
      for (int row = 1; row < kSize; ++row)
        part = hn::MulAdd(weights[row][column], load(x + i + row * width + column), part);
      sum += column == kSize / 2 ? part : hn::And(part, load(masks + column * masks_stride + i));
    }
    store(finished(sum), y + i, count - i);
  }
}

/// A convolution that keeps the size of its planes fills all lanes, however short the rows are.
template <int kSize>
void convolve_same_planes(const Matrix& weights, const Windows& windows, const float* x,
                          Steps steps, float* y) {
  const int64_t width = windows.across.input;
  const int64_t plane = windows.input_plane();
  const int64_t band = even_part(windows.down.input, std::max<int64_t>(8, kPiece / width)) * width;
  const int64_t margin = kSize / 2 * (width + 1);
  const int64_t planes = windows.batch * weights.rows;
  const Finish finish = Finish::take(steps, weights.rows, plane);
  const std::vector<float> masks = row_masks(windows.across, round_up(band, kLanes));
  const int64_t cycles = planes * ceil_div(plane, kLanes) * (kSize * kSize + 8);
  run_ranges(planes, 1, cycles, [&](int64_t begin, int64_t end) HWY_ATTR {
    float* padded = scratch(Scratch::kRight, band + 2 * margin + kLine);
    int64_t finished = begin * plane;
    for (int64_t p = begin, channel = begin % weights.rows; p < end; ++p) {
      for (int64_t first = 0; first < plane; first += band) {
        const int64_t count = std::min(band, plane - first);
        const int64_t at = p * plane + first;
        // Within a plane, and away from its ends, the input is read where it lies.
        const float* from = x + at - margin;
        if (first < margin || first + count + margin + kLanes > plane) {
          const int64_t inside = std::max<int64_t>(0, margin - first);
          const int64_t outside = std::min(count + 2 * margin, plane - first + margin);
          for (int64_t i = 0; i < inside; i += kLanes) store(all(0), padded + i);
          for (int64_t i = inside; i < outside; i += kLanes)
            store(load(from + i, outside - i), padded + i);
          for (int64_t i = outside; i < count + 2 * margin; i += kLanes) store(all(0), padded + i);
          from = padded;
        }
        convolve_flat<kSize>(from, width, count,
                             static_cast<const float*>(weights.data) + channel * kSize * kSize,
                             masks.data(), std::ssize(masks) / kSize, finish.from(channel), y + at);
        finish_piece(steps, finished, at + count, end * plane, y);
      }
      if (++channel == weights.rows) channel = 0;
    }
  });
}

inline void convolve_planes(const Matrix& weights, const Windows& windows, const float* x,
                            Steps steps, float* y) {
  const auto keeps_size = [&](int64_t size) {
    return weights.rows == windows.channels &&
           std::ranges::all_of(std::array{windows.across, windows.down}, [&](const Slide& slide) {
             return slide.kernel == size && slide.stride == 1 && slide.dilation == 1 &&
                    slide.padding == size / 2 && slide.extra == 0;
           });
  };
  if (keeps_size(3)) return convolve_same_planes<3>(weights, windows, x, steps, y);
  if (keeps_size(5)) return convolve_same_planes<5>(weights, windows, x, steps, y);
  if (keeps_size(7)) return convolve_same_planes<7>(weights, windows, x, steps, y);
  reduce_planes<false>(windows, x, static_cast<const float*>(weights.data), weights.columns,
                       weights.rows, steps, y);
}

inline void run_pool(Pooling pooling, const Windows& windows, const float* x, Steps steps,
                     float* y) {
  const std::vector<float> filter(windows.taps(), 1 / static_cast<float>(windows.taps()));
  const auto reduce = pooling == Pooling::kMax ? reduce_planes<true> : reduce_planes<false>;
  reduce(windows, x, filter.data(), 0, windows.channels, steps, y);
}

inline bool run_pool_with_positions(const Windows& windows, const float* x, float* y,
                                    int64_t* positions) {
  const auto& [batch, channels, across, down, deep] = windows;
  const PaddedBand band(windows);
  const int64_t width = across.output();
  const int64_t height = down.output();
  std::vector<int32_t> shifts(windows.taps());
  for (int64_t tap = 0; tap < windows.taps(); ++tap)
    shifts[tap] = static_cast<int32_t>(tap / across.kernel * down.dilation * across.input +
                                       tap % across.kernel * across.dilation);
  std::atomic<bool> found = true;
  run_ranges(
      batch * channels, 1, batch * channels * height * width * 2,
      [&](int64_t begin, int64_t end) HWY_ATTR {
        float* padded = scratch(Scratch::kRight, band.floats());
        const auto starts =
            hn::Iota(kIntegers, 0) * hn::Set(kIntegers, static_cast<int32_t>(across.stride));
        for (int64_t line = begin * height; line < end * height; ++line) {
          const int64_t row = line % height;
          if (row % band.rows == 0) {
            with_stride(across.stride, [&](auto step) HWY_ATTR {
              band.template fill<decltype(step)::value>(x + line / height * windows.input_plane(),
                                                        row, std::min(band.rows, height - row),
                                                        -INFINITY, padded);
            });
          }
          const PaddedBand::Slot* slot = &band.slots[row % band.rows * ceil_div(width, kLanes)];
          for (int64_t i = 0; i < width; i += kLanes, ++slot) {
            Vector most = all(-INFINITY);
            auto chosen = hn::Zero(kIntegers);
            for (size_t tap = 0; tap < shifts.size(); ++tap) {
              const Vector next = load(padded + slot->from + band.taps[tap]);
              const auto wins = hn::Or(next > most, hn::IsNaN(next));
              most = hn::IfThenElse(wins, next, most);
              chosen = hn::IfThenElse(hn::RebindMask(kIntegers, wins),
                                      hn::Set(kIntegers, shifts[tap]), chosen);
            }
            const int64_t lanes = std::min(kLanes, width - i);
            if (!hn::AllFalse(kFloats, hn::And(hn::FirstN(kFloats, lanes), most == all(-INFINITY))))
              found = false;
            store(most, y + line * width + i, lanes);
            const hn::RepartitionToWide<decltype(kIntegers)> longs;
            const auto corner = hn::Set(longs, (row * down.stride - down.padding) * across.input +
                                                   i * across.stride - across.padding);
            int64_t* to = positions + line * width + i;
            hn::StoreN(hn::PromoteLowerTo(longs, chosen + starts) + corner, longs, to, lanes);
            if (lanes > kLanes / 2)
              hn::StoreN(hn::PromoteUpperTo(longs, chosen + starts) + corner, longs,
                         to + kLanes / 2, lanes - kLanes / 2);
          }
        }
      });
  return found;
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
