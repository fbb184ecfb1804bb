// The gradient of a convolution's weights. The terms of its sums are positions, so the gradient of
// the result is the left matrix, and the input gets a lane for each channel.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// What one task adds up: [outputs, taps, count], for `count` input channels of one group.
struct FilterSums {
  const Windows& windows;
  SomeChannels x, dy;
  float* data;

  int64_t stride() const { return windows.taps() * x.count; }
};

/// Adds the terms of one patch. A row of the window and its channels are neighbours in the padded
/// copy of the input, and so are one stretch of columns.
inline void add_patch(const FilterSums& sums, const Patch& patch) {
  const auto& [batch, channels, across, down, deep] = sums.windows;
  const int64_t count = sums.x.count;
  const int64_t width =
      (patch.columns - 1) * across.stride + (across.kernel - 1) * across.dilation + 1;
  const int64_t height = (patch.rows - 1) * down.stride + (down.kernel - 1) * down.dilation + 1;
  const int64_t line = width * count;
  const int64_t plane = sums.windows.output_plane();
  const int64_t each = patch.rows * patch.columns;
  std::vector<int32_t> offsets;
  offsets.reserve(patch.size());
  for (int64_t i = 0; i < patch.images * patch.rows; ++i) {
    const int64_t first = (i / patch.rows * height + i % patch.rows * down.stride) * line;
    for (int64_t j = 0; j < patch.columns; ++j)
      offsets.push_back(static_cast<int32_t>(first + j * across.stride * count));
  }

  Left left{sums.dy.data + (patch.image * sums.dy.channels + sums.dy.first) * plane +
                (patch.slice * down.output() + patch.row) * across.output() + patch.column,
            plane, sums.dy.count};
  if (patch.images > 1) {
    const int64_t pitch = pitch_for(patch.size());
    float* joined = scratch(Scratch::kLeft, left.rows * pitch);
    for (int64_t r = 0; r < left.rows; ++r) {
      for (int64_t image = 0; image < patch.images; ++image)
        copy_floats(left.data + (image * sums.dy.channels + r) * plane, each,
                    joined + r * pitch + image * each);
    }
    left = {joined, pitch, left.rows};
  }

  float* pixels = scratch(Scratch::kRight, patch.images * height * line);
  const Stretch stretch(patch.column * across.stride - across.padding, 1, width, across.input);
  const int64_t together = across.dilation == 1 ? across.kernel : 1;
  for (int64_t slice = 0; slice < deep.kernel; ++slice) {
    const int64_t z = patch.slice * deep.stride + slice * deep.dilation - deep.padding;
    const bool has_slice = z >= 0 && z < deep.input;
    for (int64_t i = 0; i < patch.images * height; ++i) {
      const int64_t row = patch.row * down.stride + i % height - down.padding;
      const int64_t inside =
          has_slice && row >= 0 && row < down.input ? stretch.inside : stretch.outside;
      float* to = pixels + i * line;
      std::fill(to, to + inside * count, 0.0F);
      std::fill(to + stretch.outside * count, to + line, 0.0F);
      if (inside == stretch.outside) continue;
      const float* from =
          sums.x.data +
          ((patch.image + i / height) * channels + sums.x.first) * sums.windows.input_plane() +
          (z * down.input + row) * across.input + stretch.start + inside;
      transpose(from, sums.windows.input_plane(), count, stretch.outside - inside,
                to + inside * count, count);
    }
    for (int64_t tap = 0; tap < down.kernel * across.kernel; tap += together) {
      const float* first = pixels + tap / across.kernel * down.dilation * line +
                           tap % across.kernel * across.dilation * count;
      multiply_block(left, {first, offsets.data(), patch.size(), together * count},
                     {sums.data + (slice * down.kernel * across.kernel + tap) * count,
                      sums.stride(), true, nullptr});
    }
  }
}

/// Transforms the gradients of a square of 2x2 outputs into kTerms vectors that lie `stride` apart.
HWY_INLINE void transform_output_gradient(const float* pixels, const int32_t* offsets, float* to,
                                          int64_t stride) {
  const auto spread = [&](int64_t i, Vector a, Vector b) __attribute__((always_inline)) HWY_ATTR {
    float* term = to + 4 * i * stride;
    store(a, term);
    store(a + b, term + stride);
    store(a - b, term + 2 * stride);
    store(hn::Neg(b), term + 3 * stride);
  };
  const Vector y[4] = {load(pixels + offsets[0]), load(pixels + offsets[1]),
                       load(pixels + offsets[2]), load(pixels + offsets[3])};
  spread(0, y[0], y[1]);
  spread(1, y[0] + y[2], y[1] + y[3]);
  spread(2, y[0] - y[2], y[1] - y[3]);
  spread(3, hn::Neg(y[2]), hn::Neg(y[3]));
}

/// Adds a vector of kTerms products, which lie `stride` apart, to nine taps of `count` channels.
HWY_INLINE void add_to_taps(const float* products, int64_t stride, float* taps, int64_t count,
                            int64_t lanes) {
  Vector g[3][4];
  HWY_UNROLL(4)
  for (int64_t j = 0; j < 4; ++j) {
    const float* term = products + j * stride;
    const Vector second = load(term + 4 * stride) * all(0.5F);
    const Vector third = load(term + 8 * stride) * all(0.5F);
    g[0][j] = load(term) + (second + third);
    g[1][j] = second - third;
    g[2][j] = load(term + 12 * stride) + (second + third);
  }
  HWY_UNROLL(3)
  for (int64_t i = 0; i < 3; ++i) {
    float* to = taps + 3 * i * count;
    const Vector half = (g[i][1] + g[i][2]) * all(0.5F);
    store(load(to) + (g[i][0] + half), to, lanes);
    store(hn::MulAdd(g[i][1] - g[i][2], all(0.5F), load(to + count)), to + count, lanes);
    store(load(to + 2 * count) + (g[i][3] + half), to + 2 * count, lanes);
  }
}

/// Adds the terms of a patch of squares by Winograd's method, for at most kPanel input channels.
inline void add_squares(const FilterSums& sums, const Patch& patch) {
  constexpr int64_t kOutputs = 48;
  constexpr int64_t kProducts = kOutputs * kPanel + kLine;
  const Windows& windows = sums.windows;
  const Pixels read(patch, 4, windows.down.input, windows.across.input, windows.down.padding,
                    windows.across.padding);
  const Pixels written(patch, 2, windows.down.output(), windows.across.output(), 0, 0);
  const int64_t right_stride = patch.size() * kPanel + kLine;
  const int64_t left_stride = patch.size() * kOutputs + kLine;
  float* right = scratch(Scratch::kRight, kTerms * right_stride);
  float* left = scratch(Scratch::kLeft, kTerms * left_stride);
  float* products =
      scratch(Scratch::kResult, kTerms * kProducts + std::max(read.floats(), written.floats()));
  float* pixels = products + kTerms * kProducts;
  const std::vector<int32_t> offsets = even_offsets(patch.size(), kPanel);
  for_each_square(patch, read, sums.x, pixels,
                  [&](const int32_t* own, int64_t square, int64_t c) HWY_ATTR {
                    transform_input(pixels, own, right + square * kPanel + c, right_stride);
                  });
  for (int64_t first = 0; first < sums.dy.count; first += kOutputs) {
    SomeChannels dy = sums.dy;
    dy.first += first;
    dy.count = std::min(kOutputs, dy.count - first);
    for_each_square(
        patch, written, dy, pixels, [&](const int32_t* own, int64_t square, int64_t c) HWY_ATTR {
          transform_output_gradient(pixels, own, left + square * kOutputs + c, left_stride);
        });
    for (int64_t term = 0; term < kTerms; ++term) {
      multiply_block({left + term * left_stride, kOutputs, dy.count, Form::kColumns},
                     {right + term * right_stride, offsets.data(), patch.size(),
                      round_up(sums.x.count, kLanes)},
                     {products + term * kProducts, kPanel, false, nullptr});
    }
    for (int64_t r = 0; r < dy.count; ++r) {
      for (int64_t c = 0; c < sums.x.count; c += kLanes)
        add_to_taps(products + r * kPanel + c, kProducts,
                    sums.data + (first + r) * sums.stride() + c, sums.x.count, sums.x.count - c);
    }
  }
}

/// Computes the gradient in chunks of input channels. If those are too few for the threads, the
/// patches are divided too. Returns false if a sum is not finite.
inline bool sum_filter_gradient(const Windows& windows, int64_t groups, const float* x,
                                const SomeChannels& dy, bool by_squares, float* dw) {
  const int64_t taps = windows.taps();
  const int64_t inputs = windows.channels / groups;
  const int64_t outputs = dy.channels / groups;
  const int64_t elements = dy.channels * inputs * taps;
  const int64_t chunk =
      by_squares
          ? kPanel
          : even_part(inputs, std::clamp<int64_t>(kSlab / (outputs * taps), kPanel, 240), kLine);
  const int64_t chunks = ceil_div(inputs, chunk);
  const Windows squares = squares_of(windows);
  const int64_t spread = std::min(chunk, inputs) * windows.across.stride * windows.down.stride;
  const Patches patches(
      by_squares ? squares : windows,
      by_squares ? kPanel : std::clamp<int64_t>(kSlab / 2 / spread, kDepth, 4 * kDepth), true);
  const int64_t cycles = elements * windows.batch * windows.output_plane() / kLanes;
  const int64_t threads = threads_for(cycles);
  const int64_t parts =
      groups * chunks >= 4 * threads
          ? 1
          : std::min(patches.count(), threads / std::gcd(threads, groups * chunks));
  float* others = scratch(Scratch::kOutermost, (parts - 1) * elements);
  std::atomic<bool> finite = true;
  run_ranges(parts * groups * chunks, 1, cycles, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t part = task / chunks / groups;
      const int64_t group = task / chunks % groups;
      const int64_t first = task % chunks * chunk;
      const int64_t count = std::min(chunk, inputs - first);
      const FilterSums sums{
          windows,
          {x, windows.channels, windows.across.input, group * inputs + first, count},
          {dy.data, dy.channels, dy.width, group * outputs, outputs},
          scratch(Scratch::kOuter, outputs * taps * count)};
      std::fill_n(sums.data, outputs * sums.stride(), 0.0F);
      for (int64_t i = patches.count() * part / parts; i < patches.count() * (part + 1) / parts;
           ++i)
        by_squares ? add_squares(sums, patches[i]) : add_patch(sums, patches[i]);
      if (by_squares && !std::isfinite(Range(sums.data, outputs * sums.stride()).largest))
        finite = false;
      float* to = (part == 0 ? dw : others + (part - 1) * elements) +
                  (group * outputs * inputs + first) * taps;
      for (int64_t r = 0; r < outputs; ++r, to += inputs * taps) {
        const float* from = sums.data + r * sums.stride();
        taps == 1 ? copy_floats(from, count, to) : transpose(from, count, taps, count, to, taps);
      }
    }
  });
  for (int64_t part = 1; part < parts; ++part)
    map(
        dw, elements, dw, [](Vector a, Vector b) HWY_ATTR { return a + b; },
        others + (part - 1) * elements);
  return finite;
}

/// The number of taps of a depthwise filter whose sums stay in registers together.
inline constexpr int64_t kTapsTogether = 9;

/// Adds the terms of `count` slots to a vector of `totals` for each of up to kTapsTogether taps.
HWY_NOINLINE inline void add_slots(const float* padded, std::span<const int64_t> taps,
                                   const PaddedBand::Slot* slots, int64_t count, const float* dy,
                                   float* totals) {
  Vector sums[kTapsTogether];
  const float* from[kTapsTogether];
  HWY_UNROLL(9)
  for (size_t t = 0; t < kTapsTogether; ++t) {
    sums[t] = all(0);
    from[t] = padded + taps[std::min(t, taps.size() - 1)];
  }
  for (const PaddedBand::Slot& slot : std::span(slots, count)) {
    const auto exists = hn::FirstN(kFloats, std::min(slot.lanes, kLanes));
    const Vector factor = load(dy + slot.to, slot.lanes);
    HWY_UNROLL(9)
    for (int t = 0; t < kTapsTogether; ++t)
      sums[t] = hn::MulAdd(factor, hn::IfThenElseZero(exists, load(from[t] + slot.from)), sums[t]);
  }
  HWY_UNROLL(9)
  for (int64_t t = 0; t < kTapsTogether; ++t)
    store(load(totals + t * kLanes) + sums[t], totals + t * kLanes);
}

inline void depthwise_filter_gradient(const Windows& windows, int64_t outputs, const float* x,
                                      const float* dy, float* dw) {
  const PaddedBand band(windows);
  const int64_t taps = windows.taps();
  const int64_t height = windows.down.output();
  const int64_t slots_per_row = std::ssize(band.slots) / band.rows;
  const int64_t cycles = windows.batch * outputs * height * slots_per_row * (taps + 10);
  run_ranges(outputs, 1, cycles, [&](int64_t begin, int64_t end) HWY_ATTR {
    float* padded = scratch(Scratch::kRight, band.floats());
    float* totals = scratch(Scratch::kResult, round_up(taps, kTapsTogether) * kLanes);
    for (int64_t output = begin; output < end; ++output) {
      std::fill_n(totals, round_up(taps, kTapsTogether) * kLanes, 0.0F);
      const int64_t channel = output * windows.channels / outputs;
      for (int64_t image = 0; image < windows.batch; ++image) {
        const float* plane = x + (image * windows.channels + channel) * windows.input_plane();
        for (int64_t row = 0; row < height; row += band.rows) {
          const int64_t rows = std::min(band.rows, height - row);
          with_stride(windows.across.stride, [&](auto step) HWY_ATTR {
            band.template fill<decltype(step)::value>(plane, row, rows, 0, padded);
          });
          for (int64_t tap = 0; tap < taps; tap += kTapsTogether) {
            add_slots(padded, std::span(band.taps).subspan(tap), band.slots.data(),
                      rows * slots_per_row,
                      dy + ((image * outputs + output) * height + row) * windows.across.output(),
                      totals + tap * kLanes);
          }
        }
      }
      for (int64_t tap = 0; tap < taps; ++tap)
        dw[output * taps + tap] = hn::ReduceSum(kFloats, load(totals + tap * kLanes));
    }
  });
}

inline void run_filter_gradient(const Windows& windows, int64_t outputs, int64_t groups,
                                const float* x, const float* dy, float* dw) {
  const int64_t channels = windows.channels;
  if (groups == channels && channels > 1 && windows.deep.input == 1 && windows.deep.is_point())
    return depthwise_filter_gradient(windows, outputs, x, dy, dw);
  if (!windows.is_pointwise()) {
    const SomeChannels all_dy{dy, outputs, windows.across.output(), 0, outputs};
    // Winograd's method turns infinities into NaN.
    if (!suits_winograd({nullptr, outputs, channels / groups * windows.taps()}, windows) ||
        !sum_filter_gradient(windows, groups, x, all_dy, true, dw))
      sum_filter_gradient(windows, groups, x, all_dy, false, dw);
    return;
  }
  // The two sides can change places, so that the one with fewer channels is transposed.
  const int64_t plane = windows.input_plane();
  if (groups > 1 || channels <= outputs) {
    sum_filter_gradient({windows.batch, channels, {plane}}, groups, x, {dy, outputs, plane}, false,
                        dw);
    return;
  }
  std::vector<float> turned(channels * outputs);
  sum_filter_gradient({windows.batch, outputs, {plane}}, 1, dy, {x, channels, plane}, false,
                      turned.data());
  transpose(turned.data(), outputs, channels, outputs, dw, channels);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
