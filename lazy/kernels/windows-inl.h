// Convolution and pooling over [batch, channels, height, width].

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Returns where in an input plane the windows of `width` outputs, from `first` on, read. The table
/// has a row for each place in the window and a column for each output. An offset is -1 in the
/// padding and past the last output.
inline std::vector<int32_t> window_offsets(const Windows& windows, int64_t first, int64_t width) {
  const auto& [batch, channels, down, across] = windows;
  const int64_t count = std::min(width, windows.output_plane() - first);
  const int64_t columns = across.output();
  // The first half holds the row of each window's top left corner, and the second half its column.
  std::vector<int32_t> corners(2 * width, std::numeric_limits<int32_t>::min());
  for (int64_t i = 0, row = first / columns, column = first % columns; i < count; ++i) {
    corners[i] = static_cast<int32_t>(row * down.stride - down.padding);
    corners[width + i] = static_cast<int32_t>(column * across.stride - across.padding);
    if (++column == columns) column = 0, ++row;
  }
  const auto index = [](int64_t value)
                         HWY_ATTR { return hn::Set(kIndices, static_cast<int32_t>(value)); };
  std::vector<int32_t> offsets(down.kernel * across.kernel * width);
  for (int64_t place = 0; place < down.kernel * across.kernel; ++place) {
    const auto top = index(place / across.kernel * down.dilation);
    const auto left = index(place % across.kernel * across.dilation);
    for (int64_t i = 0; i < width; i += kLanes) {
      const auto y = hn::LoadU(kIndices, &corners[i]) + top;
      const auto x = hn::LoadU(kIndices, &corners[width + i]) + left;
      const auto inside = hn::And(hn::Min(x, y) >= index(0),
                                  hn::And(y < index(down.input), x < index(across.input)));
      hn::StoreU(hn::IfThenElse(inside, y * index(across.input) + x, index(-1)), kIndices,
                 &offsets[place * width + i]);
    }
  }
  return offsets;
}

/// Loads the elements of `plane` at one vector of `offsets`, with `padding` where an offset is -1.
HWY_INLINE Vector gather(const float* plane, const int32_t* offsets, float padding) {
  const auto indices = hn::LoadU(kIndices, offsets);
  const auto inside = hn::RebindMask(kFloats, indices >= hn::Zero(kIndices));
  return hn::MaskedGatherIndexOr(all(padding), inside, kFloats, plane, indices);
}

/// Fills `panels` with a column for each output from `first` on, which holds what that output's
/// window covers in all channels of `image`. This is known as im2col.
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

inline float dot(const float* a, const float* b, int64_t count) {
  Vector sums[4] = {all(0), all(0), all(0), all(0)};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    HWY_UNROLL(4)
    for (int v = 0; v < 4; ++v)
      sums[v] = hn::MulAdd(load(a + i + v * kLanes), load(b + i + v * kLanes), sums[v]);
  }
  float sum = hn::ReduceSum(kFloats, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

/// Implements `convolve`, as the product of the weights with the packed windows of one chunk of
/// outputs at a time.
inline void convolve_all(const Matrix& weights, const Windows& windows, const float* x,
                         const Epilogue& epilogue, float* y) {
  constexpr int64_t kPackedFloats = 1 << 16;
  const int64_t plane = windows.output_plane();
  const int64_t width =
      chunk_width(plane, std::clamp<int64_t>(kPackedFloats / weights.columns, 112, 800));
  // If the product has only one piece of activations, that stays in the cache anyway. A block of
  // one tile's height then keeps the results there too, until the epilogue has run.
  const int64_t height = weights.columns <= kDepth ? kTileRows : kBlockRows;
  const int64_t chunks = ceil_div(plane, width);
  const Partition partition(windows.batch * chunks, weights.rows, kTileRows,
                            windows.batch * plane * weights.rows * weights.columns);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t image = chunk / chunks;
    const int64_t first = chunk % chunks * width;
    const int64_t count = std::min(width, plane - first);
    const int64_t packed = Panels::size(weights.columns, width);
    float* block = scratch(height * width + packed + weights.columns);
    Panels panels{block + height * width, weights.columns, count};
    pack_windows(windows, x + image * windows.channels * windows.input_plane(), first, panels);
    // A single output beyond the whole vectors, as in a plane of 7x7, is cheaper to compute by dot
    // products than with a vector of its own.
    float* odd = count % kLanes == 1 && count > 1 ? panels.data + packed : nullptr;
    if (odd != nullptr) {
      --panels.columns;
      for (int64_t k = 0; k < weights.columns; ++k) odd[k] = *panels.at(k, count - 1);
    }
    for (int64_t row = begin; row < end; row += height) {
      const int64_t last = std::min(row + height, end);
      multiply_block(
          weights, row, last, panels, block, width, [&](int64_t r, int64_t column) HWY_ATTR {
            for (int64_t channel = r; channel < r + kTileRows; ++channel)
              prefetch_result(epilogue, (image * weights.rows + channel) * plane + first + column,
                              y);
          });
      for (int64_t channel = row; channel < last; ++channel) {
        if (odd != nullptr)
          block[(channel - row) * width + count - 1] =
              dot(static_cast<const float*>(weights.data) + channel * weights.columns, odd,
                  weights.columns);
        finish(epilogue, (image * weights.rows + channel) * plane + first, channel,
               block + (channel - row) * width, count, y);
      }
    }
  });
}

/// Implements `max_pool`. The offsets of a chunk of outputs are found once, and serve many planes.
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
