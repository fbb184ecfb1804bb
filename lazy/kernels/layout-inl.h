// Transpositions, and copies between layouts.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// Transposes one square of a vector's size, of which only `rows` and `columns` exist unless it
/// kIsWhole.
template <bool kIsWhole>
HWY_INLINE void transpose_square(const float* from, int64_t from_stride, int64_t rows,
                                 int64_t columns, float* to, int64_t to_stride) {
  Vector lines[kLanes];
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) {
    lines[i] =
        kIsWhole ? load(from + i * from_stride)
                 : hn::LoadN(kFloats, from + std::min<int64_t>(i, rows - 1) * from_stride, columns);
  }
  // Each round rotates the bits of an element's index by one.
  HWY_UNROLL(4)
  for (int round = 1; round < kLanes; round *= 2) {
    Vector next[kLanes];
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kFloats, lines[2 * i + 1], lines[2 * i]);
      next[kLanes / 2 + i] = hn::ConcatOdd(kFloats, lines[2 * i + 1], lines[2 * i]);
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kLanes; ++i) lines[i] = next[i];
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kLanes; ++i) {
    if (kIsWhole) store(lines[i], to + i * to_stride);
    if (!kIsWhole && i < columns) hn::StoreN(lines[i], kFloats, to + i * to_stride, rows);
  }
}

/// Sets to[c][r] = from[r][c].
inline void transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  for (int64_t r = 0; r < rows; r += kLanes) {
    for (int64_t c = 0; c < columns; c += kLanes) {
      const float* in = from + r * from_stride + c;
      float* out = to + c * to_stride + r;
      if (r + kLanes <= rows && c + kLanes <= columns) {
        transpose_square<true>(in, from_stride, kLanes, kLanes, out, to_stride);
      } else {
        transpose_square<false>(in, from_stride, std::min(kLanes, rows - r),
                                std::min(kLanes, columns - c), out, to_stride);
      }
    }
  }
}

/// Returns a stride for rows of this `width` that keeps them aligned, and spreads them over the
/// sets of the caches.
inline int64_t pitch_for(int64_t width) {
  const int64_t pitch = round_up(width, kLanes);
  return pitch % (4 * kLine) == 0 ? pitch + kLine : pitch;
}

inline void run_copy(std::span<const int64_t> sizes, const float* x,
                     std::span<const int64_t> x_strides, float* y,
                     std::span<const int64_t> y_strides) {
  struct Axis {
    int64_t size = 1, from = 0, to = 0;
  };
  std::vector<Axis> axes;
  int64_t count = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const Axis axis{sizes[i], x_strides[i], y_strides[i]};
    count *= axis.size;
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().from == axis.size * axis.from &&
        axes.back().to == axis.size * axis.to) {
      axes.back() = {axes.back().size * axis.size, axis.from, axis.to};
    } else {
      axes.push_back(axis);
    }
  }
  const auto take = [&](int64_t Axis::* stride) {
    const auto found = std::ranges::find(axes, 1, stride);
    if (found == axes.end()) return Axis();
    const Axis axis = *found;
    axes.erase(found);
    return axis;
  };
  // One axis is contiguous in `y`. If another one is contiguous in `x`, the two are transposed.
  const Axis written = take(&Axis::to);
  const Axis read = written.from == 1 ? Axis() : take(&Axis::from);
  const int64_t block = read.size > 1 ? 4 * kLine : 8 * kPiece;
  const int64_t blocks = ceil_div(written.size, block);
  const int64_t tasks = count / (written.size * read.size) * blocks;
  run_ranges(tasks, 1, count / 2, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % blocks * block;
      const int64_t length = std::min(block, written.size - first);
      const float* from = x + first * written.from;
      float* to = y + first;
      for (int64_t rest = task / blocks, i = std::ssize(axes); i-- > 0; rest /= axes[i].size) {
        from += rest % axes[i].size * axes[i].from;
        to += rest % axes[i].size * axes[i].to;
      }
      if (read.size > 1) {
        transpose(from, written.from, length, read.size, to, read.to);
      } else if (written.from == 1) {
        copy_floats(from, length, to);
      } else {
        for (int64_t i = 0; i < length; ++i) to[i] = from[i * written.from];
      }
    }
  });
}

/// Which elements of a line of `length` are copied: `count` of them, `stride` apart, from `start`
/// on. Those before `inside` and from `outside` on lie in the padding.
struct Stretch {
  Stretch(int64_t start, int64_t stride, int64_t count, int64_t length)
      : start(start),
        stride(stride),
        count(count),
        length(length),
        inside(std::min(count, ceil_div(std::max<int64_t>(0, -start), stride))),
        outside(std::clamp(ceil_div(length - start, stride), inside, count)) {}

  int64_t start, stride, count, length, inside, outside;
};

/// Returns every kStride-th element of the vectors that `read` gives for `first` and the next
/// numbers.
template <int kStride, class Read>
HWY_INLINE Vector take_every(const Read& read, int first = 0) {
  if constexpr (kStride == 1) {
    return read(first);
  } else {
    return hn::ConcatEven(kFloats, take_every<kStride / 2>(read, first + kStride / 2),
                          take_every<kStride / 2>(read, first));
  }
}

/// Copies the same stretch of `rows` lines to rows that lie `pitch` apart. `line_of` gives each
/// line, or null for one of padding. It may write up to a vector beyond the last row's stretch.
/// kStride is the stretch's stride, or 0 for any.
template <int kStride, class LineOf>
HWY_INLINE void copy_stretches(const Stretch& stretch, int64_t rows, const LineOf& line_of,
                               float padding, float* to, int64_t pitch) {
  const auto [start, stride, count, length, inside, outside] = stretch;
  const Vector pad = all(padding);
  if constexpr (kStride == 0) {
    for (int64_t row = 0; row < rows; ++row, to += pitch) {
      const float* line = line_of(row);
      for (int64_t i = 0; i < count; i += kLanes) store(pad, to + i);
      for (int64_t i = inside; line != nullptr && i < outside; ++i)
        to[i] = line[start + i * stride];
    }
  } else {
    // The last vector of each row comes first, since it may reach into the next row.
    const int64_t last = (count - 1) / kLanes * kLanes;
    for (int64_t turn = -kLanes; turn < last; turn += kLanes) {
      const int64_t at = turn < 0 ? last : turn;
      const int64_t first = start + at * kStride;
      const auto copy = [&](const auto& read) __attribute__((always_inline)) HWY_ATTR {
        for (int64_t row = 0; row < rows; ++row) {
          const float* line = line_of(row);
          const auto read_line = [&](int i) __attribute__((always_inline)) HWY_ATTR {
            return read(line + first + i * kLanes, i);
          };
          store(line != nullptr ? take_every<kStride>(read_line) : pad, to + row * pitch + at);
        }
      };
      if (first >= 0 && first + kStride * kLanes <= length) {
        copy([](const float* from, int /*i*/) HWY_ATTR { return load(from); });
        continue;
      }
      Lanes lanes[kStride];
      HWY_UNROLL(4)
      for (int i = 0; i < kStride; ++i)
        lanes[i] = {-first - i * kLanes, length - first - i * kLanes};
      copy([&](const float* from, int i) HWY_ATTR { return lanes[i].load(from, pad); });
    }
  }
}

/// Returns a mask of `count` floats for each tap of a window with a stride of 1, over rows that lie
/// one after another. Its bits are set where the tap stays within the row.
inline std::vector<float> row_masks(const Slide& across, int64_t count) {
  std::vector<float> masks(across.kernel * count);
  for (int64_t tap = 0; tap < across.kernel; ++tap) {
    float* mask = &masks[tap * count];
    const Stretch stretch(tap * across.dilation - across.padding, 1, across.input, across.input);
    for (int64_t row = 0; row < count; row += across.input) {
      std::fill(mask + std::min(count, row + stretch.inside),
                mask + std::min(count, row + stretch.outside), std::bit_cast<float>(~uint32_t{0}));
    }
  }
  return masks;
}

/// Calls `visit` with the template argument of `copy_stretches` for this stride.
template <class Visit>
HWY_INLINE void with_stride(int64_t stride, const Visit& visit) {
  if (stride == 1) return visit(std::integral_constant<int, 1>());
  if (stride == 2) return visit(std::integral_constant<int, 2>());
  if (stride == 4) return visit(std::integral_constant<int, 4>());
  visit(std::integral_constant<int, 0>());
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
