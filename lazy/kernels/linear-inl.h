// Linear layers.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr int kDotRows = 4;

/// The dot products of kDotRows rows of weights, from `row` on, with each of kInputs rows of `x`.
template <int kInputs, class Element>
HWY_INLINE void dot_rows(const Matrix& weights, const Element* data, int64_t row, const float* x,
                         float* y) {
  constexpr int64_t kPerLine = 64 / sizeof(Element);
  const int64_t depth = weights.columns;
  const int64_t ahead = round_up(ceil_div(4096 / sizeof(Element), depth), kDotRows) * depth;
  std::array<const Element*, kDotRows> rows;
  Vector sums[kDotRows][kInputs];
  HWY_UNROLL(4)
  for (int r = 0; r < kDotRows; ++r) {
    rows[r] = data + std::min(row + r, weights.rows - 1) * depth;
    HWY_UNROLL(3)
    for (int i = 0; i < kInputs; ++i) sums[r][i] = hn::Zero(kFloats);
  }
  const auto step = [&](int64_t k) HWY_ATTR {
    HWY_UNROLL(4)
    for (int r = 0; r < kDotRows; ++r) {
      const Vector weight = widen(rows[r] + k);
      HWY_UNROLL(3)
      for (int i = 0; i < kInputs; ++i)
        sums[r][i] = hn::MulAdd(weight, load(x + i * depth + k), sums[r][i]);
    }
  };
  int64_t k = 0;
  for (; k + kPerLine <= depth; k += kPerLine) {
    HWY_UNROLL(4)
    for (int r = 0; r < kDotRows; ++r) hwy::Prefetch(rows[r] + k + ahead);
    HWY_UNROLL(8)
    for (int64_t j = 0; j < kPerLine; j += kLanes) step(k + j);
  }
  for (; k + kLanes <= depth; k += kLanes) step(k);
  HWY_UNROLL(4)
  for (int r = 0; r < kDotRows; ++r) {
    if (row + r >= weights.rows) break;
    HWY_UNROLL(3)
    for (int i = 0; i < kInputs; ++i) {
      float sum = hn::ReduceSum(kFloats, sums[r][i]);
      for (int64_t j = k; j < depth; ++j)
        sum += hwy::ConvertScalarTo<float>(rows[r][j]) * x[i * depth + j];
      y[i * weights.rows + row + r] = sum * scale_of(weights, row + r);
    }
  }
}

/// For too few rows to fill a vector. The time is that of reading the weights from memory.
inline void linear_by_dots(const Matrix& weights, const float* x, int64_t rows,
                           const Epilogue& epilogue, float* y) {
  const Partition partition(1, weights.rows, kLine, rows * weights.rows * weights.columns);
  partition.run([&](int64_t /*chunk*/, int64_t begin, int64_t end) HWY_ATTR {
    with_elements(weights, [&](const auto* data) HWY_ATTR {
      for (int64_t row = begin; row < end; row += kDotRows) {
        int64_t i = 0;
        for (; i + 2 <= rows; i += 2)
          dot_rows<2>(weights, data, row, x + i * weights.columns, y + i * weights.rows);
        if (i < rows)
          dot_rows<1>(weights, data, row, x + i * weights.columns, y + i * weights.rows);
      }
    });
    for (int64_t at = begin; at < rows * weights.rows; at += weights.rows)
      finish(epilogue, at, begin, y + at, end - begin, y);
  });
}

inline void linear_all(const Matrix& weights, const float* x, int64_t rows,
                       const Epilogue& epilogue, float* y) {
  constexpr int64_t kLeastRows = 7;
  constexpr int64_t kMostRows = 144;
  if (rows < kLeastRows) return linear_by_dots(weights, x, rows, epilogue, y);
  const int64_t depth = weights.columns;
  const int64_t width = chunk_width(rows, kMostRows);
  const Partition partition(ceil_div(rows, width), weights.rows, kBlockRows,
                            rows * weights.rows * depth);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) {
    const int64_t first = chunk * width;
    float* block = scratch(kBlockRows * width + Panels::size(depth, width));
    const Panels panels{block + kBlockRows * width, depth, std::min(width, rows - first)};
    pack_transposed(x + first * depth, depth, panels);
    for (int64_t row = begin; row < end; row += kBlockRows) {
      const int64_t count = std::min(kBlockRows, end - row);
      multiply_block(weights, row, row + count, panels, block, width);
      transpose(block, width, count, panels.columns, y + first * weights.rows + row, weights.rows);
      for (int64_t i = first; i < first + panels.columns; ++i)
        finish(epilogue, i * weights.rows + row, row, y + i * weights.rows + row, count, y);
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
