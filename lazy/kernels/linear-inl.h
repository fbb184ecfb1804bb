// Linear layers.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Calls `visit` with the matrix's data as a pointer of its true type. It must not have words.
template <class Visit>
HWY_INLINE void with_elements(const Matrix& matrix, const Visit& visit) {
  switch (matrix.element) {
    case Matrix::Element::kFloat:
      return visit(static_cast<const float*>(matrix.data));
    case Matrix::Element::kBFloat16:
      return visit(static_cast<const hwy::bfloat16_t*>(matrix.data));
    default:
      return visit(static_cast<const int8_t*>(matrix.data));
  }
}

inline float scale_of(const Matrix& matrix, int64_t row) {
  return matrix.scales != nullptr ? matrix.scales[row] : 1;
}

/// Returns a block of the weights as floats or words. Any others are converted and scaled.
inline Left block_of(const Matrix& matrix, int64_t row, int64_t rows, int64_t column,
                     int64_t columns) {
  const int64_t first = row * matrix.columns + column;
  if (matrix.element == Matrix::Element::kFloat || matrix.has_words()) {
    const Form form = !matrix.has_words()                         ? Form::kRows
                      : matrix.element == Matrix::Element::kPairs ? Form::kPairs
                                                                  : Form::kQuads;
    return Left{static_cast<const float*>(matrix.data),
                matrix.columns,
                matrix.rows,
                form,
                matrix.scales,
                matrix.sums}
        .part(row, rows, column);
  }
  const int64_t pitch = pitch_for(columns);
  float* room = scratch(Scratch::kLeft, rows * pitch);
  with_elements(matrix, [&](const auto* data) HWY_ATTR {
    for (int64_t r = 0; r < rows; ++r) {
      const Vector scale = all(scale_of(matrix, row + r));
      const auto* from = data + first + r * matrix.columns;
      int64_t i = 0;
      for (; i + kLanes <= columns; i += kLanes) {
        prefetch(from + i + rows * matrix.columns);
        store(widen(from + i) * scale, room + r * pitch + i);
      }
      if (i < columns) store(widen(from + i, columns - i) * scale, room + r * pitch + i);
    }
  });
  return {room, pitch, rows};
}

/// Returns the dot products of `x` with kRows rows of `depth` that follow each other. Each is
/// spread over kLanes / kRows neighbouring lanes.
template <int kRows>
HWY_INLINE Vector dot_consecutive(const float* rows, const float* x, int64_t depth) {
  if constexpr (kRows > kDotRows) {
    const Vector first = dot_consecutive<kRows / 2>(rows, x, depth);
    return fold(first, dot_consecutive<kRows / 2>(rows + kRows / 2 * depth, x, depth));
  } else {
    Vector sums[kDotRows] = {all(0), all(0), all(0), all(0)};
    int64_t k = 0;
    for (; k + kLanes <= depth; k += kLanes) {
      HWY_UNROLL(4)
      for (int r = 0; r < kDotRows; ++r)
        sums[r] = hn::MulAdd(load(rows + r * depth + k), load(x + k), sums[r]);
    }
    if (k < depth) {
      const Lanes rest(0, depth - k);
      HWY_UNROLL(4)
      for (int r = 0; r < kDotRows; ++r)
        sums[r] =
            hn::MulAdd(rest.load(rows + r * depth + k, all(0)), rest.load(x + k, all(0)), sums[r]);
    }
    return fold(fold(sums[0], sums[1]), fold(sums[2], sums[3]));
  }
}

/// Computes outputs `begin` to `end` for too few rows of `x` to fill a vector. Reading the weights
/// then takes all the time, and memory delivers several distant streams faster than one, so the
/// rows of weights that are read together lie far apart. It goes `backwards` if the weights that
/// were read last are likely to be in the cache still.
inline void dot_outputs(const Matrix& weights, int64_t begin, int64_t end, const float* x,
                        int64_t rows, float* y, bool backwards = false) {
  // Weights that are likely to be in a cache give a whole vector of outputs at a time.
  if (rows == 1 && weights.element == Matrix::Element::kFloat &&
      (weights.rows * weights.columns <= 2 * kSlab || weights.columns <= 8 * kLanes)) {
    const int64_t vectors = (end - begin) / kLanes;
    for (int64_t turn = 0; turn < vectors; ++turn) {
      const int64_t row = begin + (backwards ? vectors - 1 - turn : turn) * kLanes;
      const float* from = static_cast<const float*>(weights.data) + row * weights.columns;
      store(dot_consecutive<kLanes>(from, x, weights.columns), y + row);
    }
    begin += vectors * kLanes;
  }
  with_elements(weights, [&]<class Element>(const Element* data) HWY_ATTR {
    const int64_t gap = ceil_div(end - begin, kDotRows);
    for (int64_t turn = 0; turn < gap; ++turn) {
      std::array<int64_t, kDotRows> outputs{};
      std::array<const Element*, kDotRows> from{};
      for (int r = 0; r < kDotRows; ++r) {
        outputs[r] = std::min(begin + r * gap + (backwards ? gap - 1 - turn : turn), end - 1);
        from[r] = data + outputs[r] * weights.columns;
      }
      dot_rows(from, x, weights.columns, weights.columns, rows, [&](int64_t i, const float* dots) {
        for (int r = 0; r < kDotRows; ++r)
          y[i * weights.rows + outputs[r]] = dots[r] * scale_of(weights, outputs[r]);
      });
    }
  });
}

/// Applies the steps to the columns `begin` to `end` of some rows of `y`, which has this `width`.
inline void run_steps_on_block(Steps steps, int64_t row, int64_t rows, int64_t begin, int64_t end,
                               int64_t width, float* y) {
  const bool is_whole = end - begin == width;
  for (int64_t r = 0; r < (is_whole ? 1 : rows) && !steps.empty(); ++r) {
    const int64_t at = (row + r) * width + begin;
    run_steps(steps, at, y + at, is_whole ? rows * width : end - begin, y + at);
  }
}

/// Packs `count` rows of `x` into the columns of a right matrix of words, and writes their scales.
inline void pack_columns(const Matrix& weights, const float* x, int64_t count, float* to,
                         int64_t pitch, float* scales) {
  const int64_t words = weights.columns;
  const auto pack = weights.element == Matrix::Element::kPairs ? pack_row<2> : pack_row<4>;
  float* rows = scratch(Scratch::kLeft, kLanes * words);
  for (int64_t first = 0; first < count; first += kLanes) {
    const int64_t height = std::min(kLanes, count - first);
    for (int64_t r = 0; r < height; ++r, x += words * Matrix::channels_in(weights.element))
      scales[first + r] = pack(x, words, rows + r * words);
    transpose(rows, words, height, words, to + first, pitch);
  }
}

/// Computes the transposed result, with a lane for each row of `x`. So only activations are
/// rearranged, however large the weights are.
inline void linear_transposed(const Matrix& weights, const float* x, int64_t rows, Steps steps,
                              float* y) {
  constexpr int64_t kBlock = 2 * kLine;
  const int64_t depth = weights.columns;
  const int64_t width = even_part(rows, 240, kTileWidth);
  const Finish finish = Finish::take(steps, weights.rows, 1);
  const size_t early = std::ranges::find_if(steps, &Step::has_operand) - steps.begin();
  const Partition partition(ceil_div(rows, width), weights.rows, kBlock,
                            rows * weights.rows * depth);
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t first = chunk * width;
    const int64_t count = std::min(width, rows - first);
    const int64_t odd =
        !weights.has_words() && prefers_dots(count % kLanes, depth) ? count % kLanes : 0;
    const int64_t pitch = pitch_for(count);
    const int64_t slab = even_part(depth, kSlab / pitch, kLine);
    // The sums of a band of outputs wait while the next slab of activations takes the cache.
    const int64_t band = slab < depth ? round_up(kSlab / 2 / pitch, kBlock) : kBlock;
    float* packed = scratch(Scratch::kRight, (depth + 1) * pitch);
    float* scales = packed + depth * pitch;
    float* sums = scratch(Scratch::kResult, band * pitch);
    const float* own_x = x + first * depth * Matrix::channels_in(weights.element);
    weights.has_words() ? pack_columns(weights, own_x, count, packed, pitch, scales)
                        : transpose(own_x, depth, count - odd, depth, packed, pitch);
    const std::vector<int32_t> offsets = even_offsets(slab, pitch);
    for (int64_t top = begin; top < end; top += band) {
      for (int64_t k = 0; k < depth; k += slab) {
        const Right right{packed + k * pitch,
                          offsets.data(),
                          std::min(slab, depth - k),
                          round_up(count - odd, kLanes),
                          own_x + (count - odd) * depth + k,
                          depth,
                          odd,
                          scales};
        const bool is_last = k + slab >= depth;
        for (int64_t row = top; row < std::min(top + band, end); row += kBlock) {
          const int64_t height = std::min(kBlock, end - row);
          const Finish own = finish.from(row);
          float* block = sums + (row - top) * pitch;
          float* to = y + first * weights.rows + row;
          Wanted wanted(to, is_last ? count : 0, height, weights.rows,
                        height * count * right.depth);
          multiply_block(block_of(weights, row, height, k, right.depth), right,
                         {block, pitch, k > 0, is_last ? &own : nullptr}, &wanted);
          if (!is_last) continue;
          run_steps(steps.first(early), 0, block, height * pitch, block);
          transpose(block, pitch, height, count, to, weights.rows);
        }
      }
    }
    run_steps_on_block(steps.subspan(early), first, count, begin, end, weights.rows, y);
  });
}

inline void run_multiply(const Products& products, Steps steps, float* y);

inline void run_linear(const Matrix& weights, const float* x, int64_t rows, Steps steps, float* y) {
  const int64_t depth = weights.columns;
  const int64_t outputs = weights.rows;
  if (weights.has_words()) return linear_transposed(weights, x, rows, steps, y);
  // With one output, the input and the weights can change places.
  if (outputs == 1 && rows > 1 && weights.element == Matrix::Element::kFloat)
    return run_linear({x, rows, depth}, static_cast<const float*>(weights.data), 1, steps, y);
  if (rows <= 2 || (rows < kLanes && prefers_dots(rows, depth))) {
    const int64_t cycles = outputs * depth * (rows + 4) / (2 * kLanes);
    return run_ranges(outputs, kLine, cycles, [&](int64_t begin, int64_t end) {
      dot_outputs(weights, begin, end, x, rows, y);
      run_steps_on_block(steps, 0, rows, begin, end, outputs, y);
    });
  }
  // Either the weights are transposed, or the input and the result, whichever is less.
  if (weights.element != Matrix::Element::kFloat || outputs * depth > rows * (outputs + depth) / 2)
    return linear_transposed(weights, x, rows, steps, y);
  run_multiply({.rows = rows,
                .depth = depth,
                .columns = outputs,
                .left = {x, {0, 0, depth, 1}},
                .right = {static_cast<const float*>(weights.data), {0, 0, 1, depth}}},
               steps, y);
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
