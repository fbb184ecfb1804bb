// Linear layers. A few rows of input are computed as dot products, and more by the tiled product.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr int kDotRows = 4;

/// Computes the dot products of kInputs rows of `x` with kDotRows rows of the weights, and writes
/// them to `y`. Those rows of the weights start at `row` and lie `gap` apart, and any from `end` on
/// are left out. `data` is the weights' data with its true type.
template <int kInputs, class Element>
HWY_INLINE void dot_rows(const Matrix& weights, const Element* data, int64_t row, int64_t gap,
                         int64_t end, const float* x, float* y) {
  constexpr int64_t kPerLine = 64 / sizeof(Element);
  constexpr int64_t kAhead = 8 * kPerLine;
  const int64_t depth = weights.columns;
  std::array<const Element*, kDotRows> rows;
  Vector sums[kDotRows][kInputs];
  HWY_UNROLL(4)
  for (int r = 0; r < kDotRows; ++r) {
    rows[r] = data + std::min(row + r * gap, end - 1) * depth;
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
    for (int r = 0; r < kDotRows; ++r) hwy::Prefetch(rows[r] + k + kAhead);
    HWY_UNROLL(8)
    for (int64_t j = 0; j < kPerLine; j += kLanes) step(k + j);
  }
  for (; k + kLanes <= depth; k += kLanes) step(k);
  HWY_UNROLL(4)
  for (int r = 0; r < kDotRows; ++r) {
    if (row + r * gap >= end) break;
    HWY_UNROLL(3)
    for (int i = 0; i < kInputs; ++i) {
      float sum = hn::ReduceSum(kFloats, sums[r][i]);
      for (int64_t j = k; j < depth; ++j)
        sum += hwy::ConvertScalarTo<float>(rows[r][j]) * x[i * depth + j];
      y[i * weights.rows + row + r * gap] = sum * scale_of(weights, row + r * gap);
    }
  }
}

/// Computes a linear layer for too few rows of `x` to fill a vector. Reading the weights then takes
/// all the time, and memory delivers several distant streams faster than one, so each task reads
/// kDotRows rows that lie far apart.
inline void linear_by_dots(const Matrix& weights, const float* x, int64_t rows,
                           const Epilogue& epilogue, float* y) {
  const Partition partition(1, weights.rows, kLine, rows * weights.rows * weights.columns);
  partition.run([&](int64_t /*chunk*/, int64_t begin, int64_t end) HWY_ATTR {
    with_elements(weights, [&](const auto* data) HWY_ATTR {
      const int64_t gap = ceil_div(end - begin, kDotRows);
      for (int64_t row = begin; row < begin + gap; ++row) {
        int64_t i = 0;
        for (; i + 2 <= rows; i += 2)
          dot_rows<2>(weights, data, row, gap, end, x + i * weights.columns, y + i * weights.rows);
        if (i < rows)
          dot_rows<1>(weights, data, row, gap, end, x + i * weights.columns, y + i * weights.rows);
      }
    });
    for (int64_t at = begin; at < rows * weights.rows; at += weights.rows)
      finish(epilogue, at, begin, y + at, end - begin, y);
  });
}

/// Implements `linear`. It packs chunks of the rows of `x` into panels, multiplies blocks of the
/// weights by them, and transposes each block of products into `y`.
inline void linear_all(const Matrix& weights, const float* x, int64_t rows,
                       const Epilogue& epilogue, float* y) {
  constexpr int64_t kLeastRows = 7;
  constexpr int64_t kMostRows = 128;
  if (rows < kLeastRows) return linear_by_dots(weights, x, rows, epilogue, y);
  const int64_t depth = weights.columns;
  const int64_t width = chunk_width(rows, kMostRows);
  // A block of products has a row for each channel, and `y` has a column for each. The steps before
  // the first that takes an operand laid out like `y` run on the block, and the rest on `y`.
  const size_t early =
      std::ranges::find_if(epilogue.steps, &Step::is_positional) - epilogue.steps.begin();
  const Epilogue in_block{epilogue.steps.first(early), epilogue.channels, width};
  const Epilogue in_result{epilogue.steps.subspan(early), epilogue.channels, 1};
  const Partition partition(ceil_div(rows, width), weights.rows, kBlockRows,
                            rows * weights.rows * depth);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t first = chunk * width;
    float* block = scratch(kBlockRows * width + Panels::size(depth, width));
    const Panels panels{block + kBlockRows * width, depth, std::min(width, rows - first)};
    pack_transposed(x + first * depth, depth, panels);
    for (int64_t row = begin; row < end; row += kBlockRows) {
      const int64_t count = std::min(kBlockRows, end - row);
      multiply_block(weights, row, row + count, panels, block, width,
                     [&](int64_t r, int64_t column) HWY_ATTR {
                       if ((r - row) % kLine >= kTileRows && r + kTileRows < row + count) return;
                       for (int64_t i = column; i < std::min(column + kPanel, panels.columns); ++i)
                         prefetch_result(in_result, (first + i) * weights.rows + r, y);
                     });
      for (int64_t r = 0; r < count; ++r)
        finish(in_block, r * width, row + r, block + r * width, round_up(panels.columns, kLanes),
               block);
      transpose(block, width, count, panels.columns, y + first * weights.rows + row, weights.rows);
      for (int64_t i = first; i < first + panels.columns && !in_result.steps.empty(); ++i)
        finish(in_result, i * weights.rows + row, row, y + i * weights.rows + row, count, y);
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
