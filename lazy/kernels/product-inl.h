// The matrix product that all layers share. Only the activations are packed, into panels. The
// weights stay in their rows, and each weight is broadcast over one row of a panel.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// A tile of results has kTileRows rows of kPanel columns. Those 12 vectors of sums, two of
/// activations and one broadcast weight fit in the 16 registers of AVX2.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kPanel = 2 * kLanes;
/// The number of rows of weights that are multiplied by one piece of the activations while that
/// piece is in the L2 cache.
inline constexpr int64_t kBlockRows = 48;
/// The most columns of weights that are multiplied at a time, so that a tile's rows of weights stay
/// in the L1 cache.
inline constexpr int64_t kDepth = 512;
/// The number of floats in a cache line.
inline constexpr int64_t kLine = 64 / sizeof(float);

/// A matrix of `depth` rows, stored as one row-major panel of kPanel columns after another. Each
/// panel is padded with a row, so that the panels do not map to the same sets of the cache.
struct Panels {
  float* data;
  int64_t depth, columns;

  float* at(int64_t row, int64_t column) const {
    return data + (column / kPanel * (depth + 1) + row) * kPanel + column % kPanel;
  }
  static int64_t size(int64_t depth, int64_t columns) {
    return (depth + 1) * round_up(columns, kPanel);
  }
};

using TileRows = std::array<const float*, kTileRows>;

/// Multiplies `depth` columns of the rows of weights in `from` by the first kVectors vectors of
/// each row of `panel`. The sums stay in registers, and are then stored in `tile`, whose rows are
/// `stride` apart, or added to it if `accumulate` is set. On the way it prefetches `depth` floats
/// from each row in `next`.
template <int kVectors>
HWY_NOINLINE void multiply_tile(const TileRows& from, const float* panel, int64_t depth,
                                const TileRows& next, bool accumulate, float* tile,
                                int64_t stride) {
  const TileRows rows = from;
  Vector sums[kTileRows][kVectors];
  HWY_UNROLL(6)
  for (int r = 0; r < kTileRows; ++r) {
    HWY_UNROLL(2)
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = accumulate ? load(tile + r * stride + v * kLanes) : hn::Zero(kFloats);
  }
  for (int64_t line = 0; line < depth; line += kLine) {
    HWY_UNROLL(6)
    for (int r = 0; r < kTileRows; ++r) hwy::Prefetch(next[r] + line);
    const int64_t end = std::min(depth, line + kLine);
    for (int64_t k = line; k < end; ++k, panel += kPanel) {
      HWY_UNROLL(6)
      for (int r = 0; r < kTileRows; ++r) {
        const Vector weight = all(rows[r][k]);
        HWY_UNROLL(2)
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = hn::MulAdd(weight, load(panel + v * kLanes), sums[r][v]);
      }
    }
  }
  HWY_UNROLL(6)
  for (int r = 0; r < kTileRows; ++r) {
    HWY_UNROLL(2)
    for (int v = 0; v < kVectors; ++v) store(sums[r][v], tile + r * stride + v * kLanes);
  }
}

/// Loads a vector of weights as floats, without a row's scale.
HWY_INLINE Vector widen(const float* from) { return load(from); }
HWY_INLINE Vector widen(const hwy::bfloat16_t* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Floats>(), from));
}
HWY_INLINE Vector widen(const int8_t* from) {
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(),
                                              hn::LoadU(hn::Rebind<int8_t, Floats>(), from)));
}

/// Calls `visit` with the matrix's data as a pointer of its true type.
template <class Visit>
HWY_INLINE void with_elements(const Matrix& matrix, const Visit& visit) {
  switch (matrix.element) {
    case Matrix::Element::kFloat:
      return visit(static_cast<const float*>(matrix.data));
    case Matrix::Element::kBFloat16:
      return visit(static_cast<const hwy::bfloat16_t*>(matrix.data));
    case Matrix::Element::kInt8:
      return visit(static_cast<const int8_t*>(matrix.data));
  }
}

inline float scale_of(const Matrix& matrix, int64_t row) {
  return matrix.scales != nullptr ? matrix.scales[row] : 1;
}

/// Returns `count` weights of a row, from column `begin` on, as floats. Weights of another type are
/// converted and scaled into `room`.
inline const float* floats_of(const Matrix& matrix, int64_t row, int64_t begin, int64_t count,
                              float* room) {
  const int64_t first = row * matrix.columns + begin;
  if (matrix.element == Matrix::Element::kFloat)
    return static_cast<const float*>(matrix.data) + first;
  const float scale = scale_of(matrix, row);
  with_elements(matrix, [&](const auto* data) HWY_ATTR {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      hwy::Prefetch(data + first + i + kTileRows * matrix.columns);
      store(widen(data + first + i) * all(scale), room + i);
    }
    for (; i < count; ++i) room[i] = hwy::ConvertScalarTo<float>(data[first + i]) * scale;
  });
  return room;
}

/// Multiplies rows `begin` to `end` of the weights by `x`, into `block`. The rows of `block` are
/// `stride` apart, and it needs room for whole tiles. `before_end(row, column)` is called before
/// the last pass over each tile, so that the caller can prefetch what its epilogue will touch.
template <class BeforeEnd>
HWY_INLINE void multiply_block(const Matrix& weights, int64_t begin, int64_t end, const Panels& x,
                               float* block, int64_t stride, const BeforeEnd& before_end) {
  HWY_ALIGN float room[kTileRows][kDepth];
  const int64_t piece = round_up(ceil_div(x.depth, ceil_div(x.depth, kDepth)), kLine);
  for (int64_t k = 0; k < x.depth; k += piece) {
    const int64_t depth = std::min(piece, x.depth - k);
    for (int64_t row = begin; row < end; row += kTileRows) {
      TileRows rows;
      for (int r = 0; r < kTileRows; ++r)
        rows[r] = floats_of(weights, std::min(row + r, end - 1), k, depth, room[r]);
      int64_t ahead = kTileRows * weights.columns;
      if (row + kTileRows >= end)
        ahead = k + piece < x.depth ? piece - (row - begin) * weights.columns : ahead - k;
      if (weights.element != Matrix::Element::kFloat) ahead = 0;
      // Each panel prefetches only some of the next rows, which spreads the loads evenly over time.
      const int64_t share = ceil_div(kTileRows, ceil_div(x.columns, kPanel));
      for (int64_t column = 0, fetched = 0; column < x.columns; column += kPanel) {
        TileRows next = rows;
        for (const int64_t until = std::min(fetched + share, kTileRows); fetched < until; ++fetched)
          next[fetched] += ahead;
        if (k + piece >= x.depth) before_end(row, column);
        const auto multiply = x.columns - column > kLanes ? multiply_tile<2> : multiply_tile<1>;
        multiply(rows, x.at(k, column), depth, next, k > 0, block + (row - begin) * stride + column,
                 stride);
      }
    }
  }
}

/// Sets to[c][r] = from[r][c], in squares of 4x4 where they fit.
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  constexpr hn::FixedTag<float, 4> kFour;
  const int64_t whole_rows = rows / 4 * 4;
  const int64_t whole_columns = columns / 4 * 4;
  for (int64_t c = 0; c < whole_columns; c += 4) {
    for (int64_t r = 0; r < whole_rows; r += 4) {
      const float* in = from + r * from_stride + c;
      const auto r0 = hn::LoadU(kFour, in);
      const auto r1 = hn::LoadU(kFour, in + from_stride);
      const auto r2 = hn::LoadU(kFour, in + 2 * from_stride);
      const auto r3 = hn::LoadU(kFour, in + 3 * from_stride);
      const auto low02 = hn::InterleaveLower(kFour, r0, r2);
      const auto low13 = hn::InterleaveLower(kFour, r1, r3);
      const auto high02 = hn::InterleaveUpper(kFour, r0, r2);
      const auto high13 = hn::InterleaveUpper(kFour, r1, r3);
      float* out = to + c * to_stride + r;
      hn::StoreU(hn::InterleaveLower(kFour, low02, low13), kFour, out);
      hn::StoreU(hn::InterleaveUpper(kFour, low02, low13), kFour, out + to_stride);
      hn::StoreU(hn::InterleaveLower(kFour, high02, high13), kFour, out + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(kFour, high02, high13), kFour, out + 3 * to_stride);
    }
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = r < whole_rows ? whole_columns : 0; c < columns; ++c)
      to[c * to_stride + r] = from[r * from_stride + c];
  }
}

/// Makes the rows of `x`, which are `stride` apart, the columns of `panels`. The last panel is
/// filled up with zeros.
inline void pack_transposed(const float* x, int64_t stride, const Panels& panels) {
  for (int64_t column = 0; column < panels.columns; column += kPanel) {
    const int64_t count = std::min(kPanel, panels.columns - column);
    if (count < kPanel) std::fill_n(panels.at(0, column), panels.depth * kPanel, 0.0F);
    transpose(x + column * stride, stride, count, panels.depth, panels.at(0, column), kPanel);
  }
}

/// Returns the width that divides `columns` into even chunks of at most `most`, rounded up to whole
/// panels.
inline int64_t chunk_width(int64_t columns, int64_t most) {
  return round_up(ceil_div(columns, ceil_div(columns, most)), kPanel);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
