// Transposed convolutions. The results whose positions leave the same remainder by the stride form
// a phase, and each phase is a plain convolution with some of the taps, in reverse order.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// One phase along one dimension.
struct Phase {
  Phase(const Slide& whole, int64_t remainder)
      : count(ceil_div(whole.input - remainder, whole.stride)) {
    for (int64_t tap = whole.kernel; tap-- > 0;) {
      if ((remainder + whole.padding - tap * whole.dilation) % whole.stride == 0)
        taps.push_back(tap);
    }
    if (taps.empty()) return;
    slide = {.input = whole.output(),
             .kernel = std::ssize(taps),
             .padding = (taps[0] * whole.dilation - remainder - whole.padding) / whole.stride,
             .dilation = taps.size() > 1 ? (taps[0] - taps[1]) * whole.dilation / whole.stride : 1};
    slide.extra = count - slide.output();
  }

  /// The number of its results.
  int64_t count;
  std::vector<int64_t> taps;
  Slide slide;
};

/// One phase along all dimensions. If it has no taps, its results are zero.
struct Phases {
  Phases(const Windows& whole, int64_t number)
      : across(whole.across, number % whole.across.stride),
        down(whole.down, number / whole.across.stride % whole.down.stride),
        deep(whole.deep, number / whole.across.stride / whole.down.stride) {
    for (const int64_t z : deep.taps) {
      for (const int64_t row : down.taps) {
        for (const int64_t column : across.taps)
          taps.push_back((z * whole.down.kernel + row) * whole.across.kernel + column);
      }
    }
  }
  int64_t plane() const { return across.count * down.count * deep.count; }

  Phase across, down, deep;
  std::vector<int64_t> taps;
  float *filters = nullptr, *results = nullptr;
};

/// Writes the filters of a phase, in which the two kinds of channel have changed places.
inline void turn_filters(const Matrix& weights, int64_t all_taps, int64_t groups,
                         const Phases& phase) {
  const int64_t inputs = weights.rows / groups;
  const int64_t outputs = weights.columns / all_taps;
  const int64_t taps = std::ssize(phase.taps);
  const int64_t parts = ceil_div(outputs, kLine);
  run_ranges(groups * parts, 1, weights.rows * outputs * taps,
             [&](int64_t begin, int64_t end) HWY_ATTR {
               for (int64_t task = begin; task < end; ++task) {
                 const int64_t first = task % parts * kLine;
                 const int64_t count = std::min(kLine, outputs - first);
                 const float* from = static_cast<const float*>(weights.data) +
                                     task / parts * inputs * weights.columns + first * all_taps;
                 float* to = phase.filters + (task / parts * outputs + first) * inputs * taps;
                 if (all_taps == 1) {
                   transpose(from, outputs, inputs, count, to, inputs);
                   continue;
                 }
                 for (int64_t top = 0; top < inputs; top += kLine) {
                   const int64_t height = std::min(kLine, inputs - top);
                   for (int64_t i = 0; i < count * taps; ++i) {
                     const float* column =
                         from + top * weights.columns + i / taps * all_taps + phase.taps[i % taps];
                     float* row = to + (i / taps * inputs + top) * taps + i % taps;
                     HWY_UNROLL(4)
                     for (int64_t r = 0; r < height; ++r)
                       row[r * taps] = column[r * weights.columns];
                   }
                 }
               }
             });
}

/// Writes plane `p` of the result from those of its phases.
inline void interleave(const Windows& windows, std::span<const Phases> phases, int64_t p,
                       float* y) {
  const auto& [batch, channels, across, down, deep] = windows;
  for (size_t first = 0; first < phases.size(); first += across.stride) {
    const Phases* own = &phases[first];
    const int64_t remainder = static_cast<int64_t>(first) / across.stride;
    for (int64_t line = 0, z = remainder / down.stride; z < deep.input; z += deep.stride) {
      for (int64_t row = remainder % down.stride; row < down.input; row += down.stride, ++line) {
        float* to = y + (z * down.input + row) * across.input;
        const auto line_of = [&](int64_t i) {
          return own[i].results + p * own[i].plane() + line * own[i].across.count;
        };
        for (int64_t i = 0; across.stride != 2 && i < across.stride; ++i) {
          for (int64_t j = 0; j < own[i].across.count; ++j)
            to[i + j * across.stride] = line_of(i)[j];
        }
        for (int64_t j = 0; across.stride == 2 && 2 * j < across.input; j += kLanes) {
          const Vector even = load(line_of(0) + j);
          const Vector odd = load(line_of(1) + j);
          const int64_t rest = across.input - 2 * j;
          store(hn::InterleaveWholeLower(kFloats, even, odd), to + 2 * j, rest);
          if (rest > kLanes)
            store(hn::InterleaveWholeUpper(kFloats, even, odd), to + 2 * j + kLanes, rest - kLanes);
        }
      }
    }
  }
}

inline void run_convolve_transposed(const Matrix& weights, const Windows& windows, const float* x,
                                    Steps steps, float* y) {
  const int64_t channels = windows.channels;
  const int64_t plane = windows.input_plane();
  const int64_t groups = channels * windows.taps() / weights.columns;
  const int64_t inputs = weights.rows / groups;
  const int64_t count = windows.across.stride * windows.down.stride * windows.deep.stride;
  // The phases of so many images stay in the cache until they are interleaved.
  const int64_t images =
      count == 1
          ? 0
          : even_part(windows.batch, std::max(2 * kSlab / (channels * plane), 256 * count / plane));
  float* room =
      scratch(Scratch::kOutermost, weights.rows * weights.columns + images * channels * plane);
  std::vector<Phases> phases;
  for (int64_t i = 0; i < count; ++i) {
    Phases& phase = phases.emplace_back(windows, i);
    phase.filters = std::exchange(room, room + channels * inputs * std::ssize(phase.taps));
    phase.results = std::exchange(room, room + images * channels * phase.plane());
    turn_filters(weights, windows.taps(), groups, phase);
    if (phase.taps.empty()) std::fill(phase.results, room, 0.0F);
  }
  const auto convolve_phase = [&](const Phases& phase, int64_t first, int64_t batch, Steps own,
                                  float* to) {
    if (phase.taps.empty() || phase.plane() == 0) return;
    run_convolve({phase.filters, channels, inputs * std::ssize(phase.taps)},
                 {batch, weights.rows, phase.across.slide, phase.down.slide, phase.deep.slide},
                 x + first * weights.rows * windows.output_plane(), own, to);
  };
  if (count == 1) return convolve_phase(phases[0], 0, windows.batch, steps, y);
  for (int64_t first = 0; first < windows.batch; first += images) {
    const int64_t batch = std::min(images, windows.batch - first);
    for (const Phases& phase : phases) convolve_phase(phase, first, batch, {}, phase.results);
    run_ranges(batch * channels, 1, batch * channels * plane / 2, [&](int64_t begin, int64_t end) {
      for (int64_t p = begin; p < end; ++p) {
        const int64_t at = (first * channels + p) * plane;
        interleave(windows, phases, p, y + at);
        run_steps(steps, at, y + at, plane, y + at);
      }
    });
  }
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
