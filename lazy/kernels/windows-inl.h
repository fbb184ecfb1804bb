// Convolution and pooling over [batch, channels, height, width].

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr hn::RebindToSigned<Floats> kIndices;

/// For each place in the window, the offsets in an input plane that it has for `width` outputs from
/// `first` on. An offset is -1 in the padding and past the last output.
inline std::vector<int32_t> window_offsets(const Windows& windows, int64_t first, int64_t width) {
  const auto& [batch, channels, down, across] = windows;
  const int64_t count = std::min(width, windows.output_plane() - first);
  const int64_t columns = across.output();
  std::vector<int32_t> offsets(down.kernel * across.kernel * width, -1);
  for (int64_t place = 0; place < down.kernel * across.kernel; ++place) {
    const int64_t top = place / across.kernel * down.dilation - down.padding;
    const int64_t left = place % across.kernel * across.dilation - across.padding;
    for (int64_t i = 0, row = first / columns, column = first % columns; i < count; ++i) {
      const int64_t y = top + row * down.stride;
      const int64_t x = left + column * across.stride;
      if (y >= 0 && y < down.input && x >= 0 && x < across.input)
        offsets[place * width + i] = static_cast<int32_t>(y * across.input + x);
      if (++column == columns) column = 0, ++row;
    }
  }
  return offsets;
}

HWY_INLINE Vector gather(const float* plane, const int32_t* offsets, float padding) {
  const auto indices = hn::LoadU(kIndices, offsets);
  const auto inside = hn::RebindMask(kFloats, indices >= hn::Zero(kIndices));
  return hn::MaskedGatherIndexOr(all(padding), inside, kFloats, plane, indices);
}

/// Gives the panels a column for each output from `first` on, with what its window covers.
inline void pack_windows(const Windows& windows, const float* image, int64_t first,
                         const Panels& panels) {
  const int64_t width = round_up(panels.columns, kLanes);
  const int64_t places = windows.down.kernel * windows.across.kernel;
  const auto is_point = [](const Slide& slide) {
    return slide.kernel == 1 && slide.stride == 1 && slide.padding == 0;
  };
  const bool points = is_point(windows.down) && is_point(windows.across);
  const std::vector<int32_t> offsets =
      points ? std::vector<int32_t>() : window_offsets(windows, first, width);
  const int64_t whole = panels.columns / kLanes * kLanes;
  for (int64_t channel = 0; channel < windows.channels; ++channel) {
    const float* plane = image + channel * windows.input_plane();
    if (points) {
      for (int64_t i = 0; i < whole; i += kLanes) {
        hwy::Prefetch(plane + 4 * windows.input_plane() + first + i);
        store(load(plane + first + i), panels.at(channel, i));
      }
      if (whole < width) {
        store(hn::LoadN(kFloats, plane + first + whole, panels.columns - whole),
              panels.at(channel, whole));
      }
      continue;
    }
    for (int64_t place = 0; place < places; ++place) {
      for (int64_t i = 0; i < width; i += kLanes)
        store(gather(plane, &offsets[place * width + i], 0),
              panels.at(channel * places + place, i));
    }
  }
}

inline void convolve_all(const Matrix& weights, const Windows& windows, const float* x,
                         const Epilogue& epilogue, float* y) {
  constexpr int64_t kMostOutputs = 208;
  const int64_t plane = windows.output_plane();
  const int64_t width = chunk_width(plane, kMostOutputs);
  const int64_t chunks = ceil_div(plane, width);
  const Partition partition(windows.batch * chunks, weights.rows, kTileRows,
                            windows.batch * plane * weights.rows * weights.columns);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) {
    const int64_t image = chunk / chunks;
    const int64_t first = chunk % chunks * width;
    float* block = scratch(kBlockRows * width + Panels::size(weights.columns, width));
    const Panels panels{block + kBlockRows * width, weights.columns,
                        std::min(width, plane - first)};
    pack_windows(windows, x + image * windows.channels * windows.input_plane(), first, panels);
    for (int64_t row = begin; row < end; row += kBlockRows) {
      const int64_t last = std::min(row + kBlockRows, end);
      multiply_block(weights, row, last, panels, block, width);
      for (int64_t channel = row; channel < last; ++channel) {
        finish(epilogue, (image * weights.rows + channel) * plane + first, channel,
               block + (channel - row) * width, panels.columns, y);
      }
    }
  });
}

inline void max_pool_all(const Windows& windows, const float* x, const Epilogue& epilogue,
                         float* y) {
  constexpr int64_t kWidth = 256;
  const int64_t plane = windows.output_plane();
  const int64_t planes = windows.batch * windows.channels;
  const int64_t places = windows.down.kernel * windows.across.kernel;
  const Partition partition(ceil_div(plane, kWidth), planes, 1, planes * plane * places);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t count = std::min(kWidth, plane - chunk * kWidth);
    const std::vector<int32_t> offsets = window_offsets(windows, chunk * kWidth, kWidth);
    HWY_ALIGN float largest[kWidth];
    for (int64_t p = begin; p < end; ++p) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Vector most = all(-INFINITY);
        for (int64_t place = 0; place < places; ++place) {
          const Vector next =
              gather(x + p * windows.input_plane(), &offsets[place * kWidth + i], -INFINITY);
          most = hn::IfThenElse(hn::Or(next > most, hn::IsNaN(next)), next, most);
        }
        store(most, largest + i);
      }
      finish(epilogue, p * plane + chunk * kWidth, p % windows.channels, largest, count, y);
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
