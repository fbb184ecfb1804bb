// Products of two activations, and attention.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Copies `depth` rows and `columns` columns of a matrix with these strides into rows of `pitch`.
inline void pack_rows(const float* from, int64_t row_stride, int64_t column_stride, int64_t depth,
                      int64_t columns, float* to, int64_t pitch) {
  if (column_stride != 1) return transpose(from, column_stride, columns, depth, to, pitch);
  for (int64_t k = 0; k < depth; ++k) {
    for (int64_t i = 0; i < columns; i += kLanes)
      store(load(from + k * row_stride + i, columns - i), to + k * pitch + i);
  }
}

inline void run_multiply(const Products& products, Steps steps, float* y) {
  const int64_t rows = products.rows;
  const int64_t depth = products.depth;
  const int64_t columns = products.columns;
  const int64_t row_stride = products.right.strides[2];
  const int64_t column_stride = products.right.strides[3];
  const bool by_columns = products.left.strides[3] != 1;
  Finish finish;
  if (!steps.empty() && steps[0].kind == Step::Kind::kAdd &&
      steps[0].operand.is_per_channel(columns, 1))
    finish.addend = std::exchange(steps, steps.subspan(1))[0].operand.data;
  const int64_t width =
      even_part(columns, std::clamp<int64_t>(kSlab / depth, 240, 768), kTileWidth);
  const int64_t chunks = ceil_div(columns, width);
  const int64_t count = products.samples * products.heads;
  const Partition partition(count * chunks, rows, kTileRows,
                            count * rows * depth * round_up(columns, kLanes));
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t matrix = chunk / chunks;
    const int64_t first = chunk % chunks * width;
    const int64_t wide = std::min(width, columns - first);
    const int64_t odd =
        !by_columns && row_stride == 1 && prefers_dots(wide % kLanes, depth) ? wide % kLanes : 0;
    const float* left = products.left.at(matrix / products.heads, matrix % products.heads);
    const float* from =
        products.right.at(matrix / products.heads, matrix % products.heads) + first * column_stride;
    const int64_t pitch = pitch_for(wide);
    const int64_t slab = even_part(depth, kSlab / pitch);
    const int64_t block = by_columns ? 48 : round_up(ceil_div(2 * kPiece, wide), 24);
    float* packed = scratch(Scratch::kRight, slab * pitch);
    const std::vector<int32_t> offsets = even_offsets(slab, pitch);
    const Finish own = finish.from(0, first);
    for (int64_t k = 0; k < depth; k += slab) {
      const Right right{packed,
                        offsets.data(),
                        std::min(slab, depth - k),
                        wide - odd,
                        from + (wide - odd) * column_stride + k,
                        column_stride,
                        odd};
      pack_rows(from + k * row_stride, row_stride, column_stride, right.depth, right.columns,
                packed, pitch);
      const bool is_last = k + slab >= depth;
      for (int64_t row = begin; row < end; row += block) {
        const int64_t height = std::min(block, end - row);
        const int64_t line = matrix * rows + row;
        Left some{left + row * products.left.strides[2] + k * products.left.strides[3],
                  products.left.strides[2], height};
        if (by_columns) {
          float* columns_of_left = scratch(Scratch::kLeft, slab * block);
          pack_rows(some.data, products.left.strides[3], 1, right.depth, height, columns_of_left,
                    block);
          some = {columns_of_left, block, height, Form::kColumns};
        }
        multiply_block(some, right,
                       {y + line * columns + first, columns, k > 0, is_last ? &own : nullptr});
        if (is_last) run_steps_on_block(steps, line, height, first, first + wide, columns, y);
      }
    }
  });
}

/// Returns how many keys a block of queries has to look at, whose first score is element `at`. If
/// the last step fills the scores of all later keys, one of those is included.
inline int64_t keys_needed(Steps steps, int64_t at, int64_t queries, int64_t keys) {
  if (steps.empty() || steps.back().kind != Step::Kind::kFill) return keys;
  const Operand& mask = steps.back().operand;
  if (mask.repeats || mask.run % keys != 0) return keys;
  int64_t seen = 0;
  for (int64_t query = queries; query-- > 0;) {
    const float* flags = mask.data + mask.offset_of(at + query * keys);
    int64_t end = keys;
    while (end - kLanes >= seen && hn::AllFalse(kFloats, load(flags + end - kLanes) == all(0)))
      end -= kLanes;
    while (end > seen && flags[end - 1] != 0) --end;
    seen = end;
  }
  return std::min(keys, round_up(seen + 1, kLanes));
}

inline bool run_attend(const Attention& a, float* y) {
  constexpr int64_t kBlock = 16;
  const Products& s = a.scores;
  std::atomic<bool> finite = true;
  const Partition partition(s.samples * s.heads, s.rows, kBlock,
                            s.samples * s.heads * s.rows * s.columns * (s.depth + a.width));
  partition.run([&](int64_t matrix, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t sample = matrix / s.heads;
    const int64_t head = matrix % s.heads;
    const int64_t key_pitch = pitch_for(s.columns);
    const int64_t value_pitch = pitch_for(a.width);
    float* keys = scratch(Scratch::kRight, s.depth * key_pitch + s.columns * value_pitch);
    float* values = keys + s.depth * key_pitch;
    float* scores = scratch(Scratch::kResult, kBlock * key_pitch);
    pack_rows(s.right.at(sample, head), s.right.strides[2], s.right.strides[3], s.depth, s.columns,
              keys, key_pitch);
    pack_rows(a.values.at(sample, head), a.values.strides[2], 1, s.columns, a.width, values,
              value_pitch);
    const std::vector<int32_t> key_offsets = even_offsets(s.depth, key_pitch);
    const std::vector<int32_t> value_offsets = even_offsets(s.columns, value_pitch);
    std::array<float, kBlock> factors{};
    const std::array<float, kBlock> zeros{};
    const Finish finish{.scales = factors.data(), .shifts = zeros.data()};
    Vector zero_if_finite = all(0);
    const auto check = [&](const float* data, int64_t rows, int64_t stride) HWY_ATTR {
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t i = 0; i < a.width; i += kLanes) {
          const Vector some = load(data + r * stride + i, a.width - i);
          zero_if_finite = hn::Or(zero_if_finite, some - some);
        }
      }
    };
    // A value that is not finite reaches eager's result even with a weight of zero.
    check(values, s.columns, value_pitch);
    // Writes the numerators of the first `seen` keys, and returns whether the last of them is zero.
    const auto weigh = [&](int64_t row, int64_t height, int64_t seen) HWY_ATTR {
      multiply_block({s.left.at(sample, head) + row * s.left.strides[2], s.left.strides[2], height},
                     {keys, key_offsets.data(), s.depth, round_up(seen, kLanes)},
                     {scores, key_pitch, false, nullptr});
      bool ends_in_zero = true;
      for (int64_t r = 0; r < height; ++r) {
        float* line = scores + r * key_pitch;
        run_steps(a.steps, (matrix * s.rows + row + r) * s.columns, line, seen, line);
        if (a.causal) std::fill(line + std::min(seen, row + r + 1), line + seen, -INFINITY);
      }
      for (int64_t r = 0; r < height; ++r) {
        float* line = scores + r * key_pitch;
        const float largest = largest_of(line, seen);
        factors[r] = 1 / exponentiate(line, seen, largest, -88, line);
        if (a.log_sums != nullptr)
          a.log_sums[(sample * s.rows + row + r) * s.heads + head] =
              largest - std::log(std::ldexp(factors[r], kSoftmaxShift));
        ends_in_zero &= line[seen - 1] == 0;
      }
      return ends_in_zero;
    };
    for (int64_t row = begin; row < end; row += kBlock) {
      const int64_t height = std::min(kBlock, end - row);
      int64_t seen =
          a.causal ? std::min(s.columns, row + height)
                   : keys_needed(a.steps, (matrix * s.rows + row) * s.columns, height, s.columns);
      // Keys that are filled with a finite number may count after all.
      if (!weigh(row, height, seen) && !a.causal && seen < s.columns)
        weigh(row, height, seen = s.columns);
      float* to = y + sample * a.strides[0] + head * a.strides[1] + row * a.strides[2];
      multiply_block({scores, key_pitch, height}, {values, value_offsets.data(), seen, a.width},
                     {to, a.strides[2], false, &finish});
      check(to, height, a.strides[2]);
    }
    if (!hn::AllFalse(kFloats, hn::IsNaN(zero_if_finite))) finite = false;
  });
  return finite;
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
