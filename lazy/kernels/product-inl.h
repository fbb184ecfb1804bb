// The matrix product that all layers share. The left matrix is read in place, and each of its
// numbers is broadcast over vectors of one row of the right matrix.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// A tile of results has kTileRows rows of up to kTileVectors vectors. Its sums, those vectors of
/// the right matrix and one broadcast number fit in the registers.
inline constexpr int kTileRows = kHasManyRegisters ? 8 : 4;
inline constexpr int kTileVectors = 3;
inline constexpr int64_t kTileWidth = kTileVectors * kLanes;
/// Widths that are powers of two are filled by even tiles, of four to kEvenRows rows.
inline constexpr int kEvenRows = 6;
inline constexpr int kEvenVectors = kHasManyRegisters ? 4 : 2;
/// The most terms that are added up one after another. Longer sums are made of such pieces, since
/// the rounding error grows with this number.
inline constexpr int64_t kDepth = 192;
/// The number of floats of the right matrix that stay in the L2 cache while all rows pass over
/// them.
inline constexpr int64_t kSlab = (kLanes == 16 ? 128 : 64) << 10;

struct Left {
  const float* data;
  int64_t stride, rows;
  Form form = Form::kRows;
  /// For Form::kQuads, each row's scale and the sum of its integers.
  const float* scales = nullptr;
  const int32_t* sums = nullptr;

  /// Returns `height` rows from `row` on, without their first `k` terms.
  Left part(int64_t row, int64_t height, int64_t k) const {
    const int64_t first = form == Form::kColumns ? k * stride + row : row * stride + k;
    const int64_t skipped = form == Form::kQuads ? row : 0;
    return {data + first, stride, height, form, scales + skipped, sums + skipped};
  }
};

/// The right matrix. Its row k starts at `data + offsets[k]`, so rows may overlap, as those of a
/// convolution do. Up to a vector is read beyond a row's end.
struct Right {
  const float* data;
  const int32_t* offsets;
  int64_t depth, columns;
  /// Some more columns, which are too few for a vector. Each of them lies in a row of its own here.
  const float* odd = nullptr;
  int64_t odd_stride = 0, odd_columns = 0;
  /// For Form::kQuads, each column's scale, which is negated if its integers have signs.
  const float* scales = nullptr;
};

struct Result {
  float* data;
  int64_t stride;
  /// Whether the product is added to what is there.
  bool accumulates;
  /// This is null unless the product completes the sums.
  const Finish* finish;
};

/// Returns the offsets of `count` rows that are `stride` apart.
inline std::vector<int32_t> even_offsets(int64_t count, int64_t stride) {
  std::vector<int32_t> offsets(count);
  for (int64_t k = 0; k < count; ++k) offsets[k] = static_cast<int32_t>(k * stride);
  return offsets;
}

/// Returns the size that divides `count` into even parts of about `most`, as a multiple of `step`.
inline int64_t even_part(int64_t count, int64_t most, int64_t step = 1) {
  return round_up(ceil_div(count, ceil_div(count, std::max<int64_t>(most, 1))), step);
}

/// Rows of memory that are needed after a product, which prefetches them a few lines at a time.
class Wanted {
 public:
  Wanted() = default;
  /// The lines are spread over products of so many `multiply_adds`.
  Wanted(const float* data, int64_t rows, int64_t width, int64_t stride, int64_t multiply_adds)
      : data_(data), rows_(rows), width_(width), stride_(stride) {
    const int64_t turns = ceil_div(multiply_adds + 1, kTileRows * kTileWidth * kLine);
    share_ = std::min(kMostLines, ceil_div(rows * ceil_div(width, kLine), turns));
  }

  /// A tile calls this once for every kLine terms.
  HWY_INLINE void prefetch_share() {
    for (int64_t i = 0; i < share_ && rows_ > 0; ++i) {
      prefetch(data_ + place_);
      place_ += kLine;
      if (place_ >= width_) place_ = 0, data_ += stride_, --rows_;
    }
  }

 private:
  /// More prefetches at once would wait for each other.
  static constexpr int64_t kMostLines = 12;

  const float* data_ = nullptr;
  int64_t rows_ = 0, width_ = 0, stride_ = 0, share_ = 0, place_ = 0;
};

/// One call of `multiply_tile`.
struct Tile {
  Left left;
  const float* right;
  const int32_t* offsets;
  int64_t depth;
  Result result;
  /// Where the tile starts, for its Finish, and how many lanes of its last vector exist.
  int64_t row, column, lanes;
  /// The rows of the left matrix that it prefetches, counted from its own first row.
  int64_t fetch_begin, fetch_end;
  Wanted* wanted;
  const Right* whole;
};

/// Adds the tile of results that starts at `from` to the sums.
template <int kRows, int kVectors, bool kIsPartial>
HWY_INLINE void add_tile(const Tile& tile, const float* from, int64_t stride,
                         Vector (&sums)[kRows][kVectors]) {
  const Lanes last(0, tile.lanes);
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] += kIsPartial && v == kVectors - 1 ? last.load(from + v * kLanes, all(0))
                                                    : load(from + v * kLanes);
    }
    if (r + 1 < tile.left.rows) from += stride;
  }
}

template <int kRows, int kVectors, bool kIsPartial>
HWY_INLINE void finish_tile(const Tile& tile, Vector (&sums)[kRows][kVectors]) {
  const Finish& finish = *tile.result.finish;
  const auto row_of = [&](int r) { return tile.row + (r < tile.left.rows ? r : 0); };
  if (finish.bias != nullptr) {
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vector bias = all(finish.bias[row_of(r)]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] += bias;
    }
  }
  if (finish.scales != nullptr) {
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const Vector scale = all(finish.scales[row_of(r)]);
      const Vector shift = all(finish.shifts[row_of(r)]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(sums[r][v], scale, shift);
    }
  }
  if (finish.addend != nullptr) {
    add_tile<kRows, kVectors, kIsPartial>(
        tile, finish.addend + tile.row * finish.addend_stride + tile.column, finish.addend_stride,
        sums);
  }
  if (finish.limits != nullptr) {
    const Vector low = all(finish.limits->a);
    const Vector high = all(finish.limits->b);
    HWY_UNROLL(8)
    for (auto& row : sums) {
      HWY_UNROLL(4)
      for (Vector& sum : row) sum = clamp(sum, low, high);
    }
  }
}

/// Turns the integer sums of a tile into floats. The instruction takes its right side without a
/// sign, so 128 was added to signed activations, which the first piece of each sum takes off again.
template <int kRows, int kVectors>
HWY_INLINE void scale_tile(const Tile& tile, Vector (&sums)[kRows][kVectors]) {
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) {
    const Vector scales = load(tile.whole->scales + tile.column + v * kLanes);
    const auto is_shifted = hn::RebindMask(kIntegers, scales < all(0));
    HWY_UNROLL(8)
    for (int r = 0; r < kRows; ++r) {
      const int row = r < tile.left.rows ? r : 0;
      const auto surplus = hn::IfThenElseZero(
          is_shifted, hn::Set(kIntegers, tile.result.accumulates ? 0 : 128 * tile.left.sums[row]));
      sums[r][v] = to_floats(sums[r][v], surplus) * all(tile.left.scales[row]) * hn::Abs(scales);
    }
  }
}

/// Computes one tile with its sums in registers. Rows that the left matrix lacks are not stored.
template <Form kForm, int kRows, int kVectors, bool kIsPartial>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  constexpr bool kByColumns = kForm == Form::kColumns;
  const float* rows[kRows];
  Vector sums[kRows][kVectors];
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    rows[r] = r == 0 ? tile.left.data : rows[r - 1] + (r < tile.left.rows ? tile.left.stride : 0);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(kFloats);
  }
  const float* right = tile.right;
  const int32_t* offsets = tile.offsets;
  const auto depth = static_cast<size_t>(tile.depth);
  hn::Mask<Floats> has_signs[kVectors];
  if constexpr (kForm == Form::kQuads) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      has_signs[v] = load(tile.whole->scales + tile.column + v * kLanes) < all(0);
  }
  for (size_t k = 0; k < depth;) {
    for (int64_t r = tile.fetch_begin; !kByColumns && r < tile.fetch_end; ++r)
      prefetch(rows[0] + r * tile.left.stride + k);
    if (tile.wanted != nullptr) tile.wanted->prefetch_share();
    // With std::min for the end, GCC would keep counters in the registers that the sums need.
    do {
      const float* line = right + offsets[k];
      Vector x[kVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        x[v] = load(line + v * kLanes);
        if constexpr (kForm == Form::kQuads) x[v] = without_signs(x[v], has_signs[v]);
      }
      HWY_UNROLL(8)
      for (int r = 0; r < kRows; ++r) {
        const Vector factor = all(kByColumns ? rows[0][r] : rows[r][k]);
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = multiply_add<kForm>(factor, x[v], sums[r][v]);
      }
      if (kByColumns) rows[0] += tile.left.stride;
      ++k;
    } while (k % kLine != 0 && k < depth);
  }
  if constexpr (kForm == Form::kQuads) scale_tile(tile, sums);
  float* to = tile.result.data;
  const int64_t stride = tile.result.stride;
  const int64_t height = tile.left.rows;
  const Lanes last(0, tile.lanes);
  if (tile.result.accumulates) add_tile<kRows, kVectors, kIsPartial>(tile, to, stride, sums);
  if (tile.result.finish != nullptr) finish_tile<kRows, kVectors, kIsPartial>(tile, sums);
  HWY_UNROLL(8)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const bool is_partial = kIsPartial && v == kVectors - 1;
      is_partial ? last.store(sums[r][v], to + v * kLanes) : store(sums[r][v], to + v * kLanes);
    }
    if (r + 1 == height) break;
    to += stride;
  }
}

/// Loads a vector of weights as floats, without a row's scale.
HWY_INLINE Vector widen(const float* from) { return load(from); }
HWY_INLINE Vector widen(const hwy::bfloat16_t* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<hwy::bfloat16_t, Floats>(), from));
}
HWY_INLINE Vector widen(const int8_t* from) {
  return hn::ConvertTo(kFloats,
                       hn::PromoteTo(kIntegers, hn::LoadU(hn::Rebind<int8_t, Floats>(), from)));
}
/// Loads fewer weights than a vector has. The other lanes are zero.
HWY_INLINE Vector widen(const float* from, int64_t count) { return load(from, count); }
template <class Element>
HWY_INLINE Vector widen(const Element* from, int64_t count) {
  std::array<Element, kLanes> some{};
  std::copy_n(from, count, some.begin());
  return widen(some.data());
}

/// Dot products are computed for kDotRows rows of one matrix with up to kDotInputs of another.
inline constexpr int kDotRows = 4;
inline constexpr int kDotInputs = kHasManyRegisters ? 5 : 2;
using Dots = float[kDotInputs][kLanes];

template <int kInputs, class Element>
HWY_NOINLINE void dot_tile(const std::array<const Element*, kDotRows>& from, const float* x,
                           int64_t stride, int64_t depth, Dots& dots) {
  constexpr int64_t kAhead = 512 / sizeof(Element);
  const std::array<const Element*, kDotRows> rows = from;
  Vector sums[kDotRows][kInputs];
  Vector inputs[kInputs];
  HWY_UNROLL(4)
  for (auto& row : sums) {
    HWY_UNROLL(5)
    for (Vector& sum : row) sum = hn::Zero(kFloats);
  }
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    HWY_UNROLL(5)
    for (int i = 0; i < kInputs; ++i) inputs[i] = load(x + i * stride + k);
    HWY_UNROLL(4)
    for (int r = 0; r < kDotRows; ++r) {
      if constexpr (sizeof(Element) < sizeof(float)) hwy::Prefetch(rows[r] + k + kAhead);
      const Vector weight = widen(rows[r] + k);
      HWY_UNROLL(5)
      for (int i = 0; i < kInputs; ++i) sums[r][i] = hn::MulAdd(weight, inputs[i], sums[r][i]);
    }
  }
  if (k < depth) {
    HWY_UNROLL(4)
    for (int r = 0; r < kDotRows; ++r) {
      const Vector weight = widen(rows[r] + k, depth - k);
      HWY_UNROLL(5)
      for (int i = 0; i < kInputs; ++i)
        sums[r][i] = hn::MulAdd(weight, load(x + i * stride + k, depth - k), sums[r][i]);
    }
  }
  HWY_UNROLL(5)
  for (int i = 0; i < kInputs; ++i) {
    Vector four = fold(fold(sums[0][i], sums[1][i]), fold(sums[2][i], sums[3][i]));
    HWY_UNROLL(2)
    for (int64_t lanes = kLanes; lanes > kDotRows; lanes /= 2) four = fold(four, four);
    store(four, dots[i]);
  }
}

/// Calls `emit(i, dots)` with the dot products of the `rows` with each of `count` rows of `x`.
template <int kMost = kDotInputs, class Element, class Emit>
HWY_INLINE void dot_rows(const std::array<const Element*, kDotRows>& rows, const float* x,
                         int64_t stride, int64_t depth, int64_t count, const Emit& emit,
                         int64_t first = 0) {
  Dots dots;
  for (; first + kMost <= count; first += kMost) {
    dot_tile<kMost>(rows, x + first * stride, stride, depth, dots);
    for (int i = 0; i < kMost; ++i) emit(first + i, dots[i]);
  }
  if constexpr (kMost > 1) dot_rows<kMost - 1>(rows, x, stride, depth, count, emit, first);
}

/// Whether `columns` columns take less time as dot products than as one vector.
inline bool prefers_dots(int64_t columns, int64_t depth) {
  return columns * (3 * depth / (2 * kLanes) + 20) < depth;
}

/// Computes the odd columns for up to kDotRows rows, of which the first is `row`.
inline void multiply_odd(const Left& left, int64_t row, const Right& right, const Result& result) {
  const int64_t count = std::min<int64_t>(kDotRows, left.rows - row);
  std::array<const float*, kDotRows> rows{};
  for (int r = 0; r < kDotRows; ++r)
    rows[r] = left.data + (row + std::min<int64_t>(r, count - 1)) * left.stride;
  dot_rows(rows, right.odd, right.odd_stride, right.depth, right.odd_columns,
           [&](int64_t i, const float* dots) {
             const int64_t column = right.columns + i;
             for (int64_t r = 0; r < count; ++r) {
               float& to = result.data[(row + r) * result.stride + column];
               const float sum = result.accumulates ? to + dots[r] : dots[r];
               to = result.finish != nullptr ? result.finish->of(sum, row + r, column) : sum;
             }
           });
}

/// The tiles for one form. The plain ones are by whether they are partial, and by their vectors.
/// The even ones are by their rows.
struct Tiles {
  using Multiply = void (*)(const Tile&);
  Multiply plain[2][kTileVectors], even[3];
};
template <Form kForm>
inline constexpr Tiles kTilesFor{
    {{multiply_tile<kForm, kTileRows, 1, false>, multiply_tile<kForm, kTileRows, 2, false>,
      multiply_tile<kForm, kTileRows, 3, false>},
     {multiply_tile<kForm, kTileRows, 1, true>, multiply_tile<kForm, kTileRows, 2, true>,
      multiply_tile<kForm, kTileRows, 3, true>}},
    {multiply_tile<kForm, 4, kEvenVectors, false>, multiply_tile<kForm, 5, kEvenVectors, false>,
     multiply_tile<kForm, 6, kEvenVectors, false>}};

inline const Tiles& tiles_for(Form form) {
  if constexpr (kHasWords) {
    if (form == Form::kPairs) return kTilesFor<Form::kPairs>;
    if (form == Form::kQuads) return kTilesFor<Form::kQuads>;
  }
  return form == Form::kRows ? kTilesFor<Form::kRows> : kTilesFor<Form::kColumns>;
}

/// There may be odd columns only for Form::kRows.
inline void multiply_block(const Left& left, const Right& right, const Result& result,
                           Wanted* wanted = nullptr) {
  const Tiles& tiles = tiles_for(left.form);
  const bool is_even = right.columns % (kEvenVectors * kLanes) == 0 &&
                       right.columns % kTileWidth != 0 && right.odd_columns == 0;
  const int64_t most_rows = is_even ? kEvenRows : kTileRows;
  const int64_t most_vectors = is_even ? kEvenVectors : kTileVectors;
  // Integers add up exactly, so their pieces can be longer.
  const int64_t longest = left.form == Form::kQuads ? 4 * kDepth : kDepth;
  const int64_t piece = right.depth <= longest ? longest : even_part(right.depth, longest, kLine);
  const int64_t vectors = ceil_div(right.columns, kLanes);
  // Each tile prefetches only some of the next rows, which spreads the loads evenly over time.
  const int64_t share = ceil_div(most_rows * most_vectors, std::max(vectors, most_vectors));
  Tile tile{.wanted = wanted, .whole = &right};
  for (int64_t height = 0; tile.row < left.rows; tile.row += height) {
    const int64_t rest = left.rows - tile.row;
    height =
        !is_even || rest >= 4 * kEvenRows ? std::min(most_rows, rest) : even_part(rest, kEvenRows);
    for (int64_t k = 0; k < right.depth; k += piece) {
      tile.left = left.part(tile.row, height, k);
      tile.offsets = right.offsets + k;
      tile.depth = std::min(piece, right.depth - k);
      tile.result = {nullptr, result.stride, result.accumulates || k > 0,
                     k + piece >= right.depth ? result.finish : nullptr};
      tile.fetch_end = height;
      for (int64_t v = 0; v < vectors;) {
        // A tile of one vector is slow, so four are divided evenly.
        const int64_t count =
            !is_even && vectors - v == 4 ? 2 : std::min(most_vectors, vectors - v);
        tile.column = v * kLanes;
        v += count;
        tile.lanes = right.columns - (v - 1) * kLanes;
        tile.right = right.data + tile.column;
        tile.result.data = result.data + tile.row * result.stride + tile.column;
        tile.fetch_begin = tile.fetch_end;
        tile.fetch_end = std::min(tile.fetch_begin + share, height + most_rows);
        (is_even ? tiles.even[std::max<int64_t>(height, 4) - 4]
                 : tiles.plain[tile.lanes < kLanes ? 1 : 0][count - 1])(tile);
      }
    }
    for (int64_t r = 0; r < height && right.odd_columns > 0; r += kDotRows)
      multiply_odd(left, tile.row + r, right, result);
  }
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
