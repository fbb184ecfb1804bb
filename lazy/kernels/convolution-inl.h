// Convolutions as matrix products, with a row of the result for each output channel and a lane for
// each position. Each output is a sum over its own window alone.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

/// The outputs that one task computes for some channels: whole rows of one or more images, or a
/// part of one row. Its columns in the product are ordered by row, image and position in the row.
struct Patch {
  int64_t image, images, slice, row, rows, column, columns;

  int64_t size() const { return rows * images * columns; }
};

/// Divides the result of a convolution into patches.
class Patches {
 public:
  /// A patch has about `most` columns. Planes that are smaller are joined, and larger ones than a
  /// tile only if the sums `are_long` enough to repay moving the results.
  Patches(const Windows& windows, int64_t most, bool are_long) : windows_(windows) {
    const int64_t width = windows.across.output();
    const int64_t height = windows.down.output();
    columns_ = std::min(width, even_part(width, most, kTileWidth));
    const int64_t plane = windows.output_plane();
    if (windows.batch > 1 && windows.deep.output() == 1 && 2 * plane <= most &&
        (plane < kTileWidth || (plane % kLanes != 0 && are_long))) {
      rows_ = height;
      images_ = best_part(windows.batch, plane, most);
    } else if (columns_ == width) {
      rows_ = best_part(height, width, most);
    }
    counts_ = {ceil_div(width, columns_), ceil_div(height, rows_), windows.deep.output()};
  }

  bool joins_images() const { return images_ > 1; }
  int64_t count() const {
    return counts_[0] * counts_[1] * counts_[2] * ceil_div(windows_.batch, images_);
  }
  Patch operator[](int64_t i) const {
    const int64_t column = i % counts_[0] * columns_;
    const int64_t row = i / counts_[0] % counts_[1] * rows_;
    const int64_t slices = i / counts_[0] / counts_[1];
    const int64_t image = slices / counts_[2] * images_;
    return {image,
            std::min(images_, windows_.batch - image),
            slices % counts_[2],
            row,
            std::min(rows_, windows_.down.output() - row),
            column,
            std::min(columns_, windows_.across.output() - column)};
  }

 private:
  /// Returns how many of `count` items of `size` columns to take together. That gives about `most`
  /// columns, which fill their tiles as well as possible.
  static int64_t best_part(int64_t count, int64_t size, int64_t most) {
    // A tile costs a little more than its vectors, and so does a patch.
    const auto cost = [&](int64_t items) {
      return 2 * ceil_div(items * size, kLanes) + ceil_div(items * size, kTileWidth) +
             (items > 0 ? 2 : 0);
    };
    const auto total = [&](int64_t part) { return count / part * cost(part) + cost(count % part); };
    const int64_t largest = std::clamp<int64_t>(3 * most / (2 * size), 1, count);
    return std::ranges::min(std::views::iota(ceil_div(largest, 2), largest + 1), {}, total);
  }

  const Windows& windows_;
  int64_t images_ = 1, rows_ = 1, columns_ = 1;
  std::array<int64_t, 3> counts_{};
};

/// The right matrix for one patch. It has a strip for each input channel, depth and column of the
/// window, which holds the input's rows shifted for that column. The window's rows then read the
/// same strip at different offsets, so the input is copied far less often than a window has taps.
/// Over a single row of the input, the window's columns share one strip in the same way.
class Strips {
 public:
  Strips(const Windows& windows, const Patch& patch) : windows_(windows), patch_(patch) {
    const Slide& down = windows.down;
    const Slide& across = windows.across;
    starts_.resize(down.kernel);
    for (int64_t phase = 0; phase < std::min(down.stride, down.kernel * down.dilation); ++phase) {
      for (int64_t tap = 0, shared = 0; tap < down.kernel; ++tap) {
        if (tap * down.dilation % down.stride != phase) continue;
        const int64_t top = patch.row * down.stride + tap * down.dilation - down.padding;
        const int64_t known =
            shared++ > 0 && top <= lines_.back() ? (lines_.back() - top) / down.stride + 1 : 0;
        starts_[tap] = (std::ssize(lines_) - known) * patch.images * patch.columns;
        for (int64_t r = known; r < patch.rows; ++r) lines_.push_back(top + r * down.stride);
      }
    }
    const int64_t reach = (across.kernel - 1) * across.dilation;
    const bool is_one_line =
        lines_.size() == 1 && patch.images == 1 && across.stride == 1 && reach < patch.columns;
    const int64_t width = patch.columns + (is_one_line ? reach : 0);
    for (int64_t tap = 0; tap < (is_one_line ? 1 : across.kernel); ++tap) {
      stretches_.emplace_back(patch.column * across.stride + tap * across.dilation - across.padding,
                              across.stride, width, across.input);
    }
    for (const int64_t line : lines_) {
      for (int64_t image = 0; image < patch.images; ++image) {
        const int64_t start =
            image * windows.channels * windows.input_plane() + line * across.input;
        sources_.push_back(line >= 0 && line < down.input ? start : -1);
      }
    }
    length_ = round_up(std::ssize(lines_) * patch.images * width, kLanes);
    pitch_ = pitch_for(length_);
    tap_stride_ = is_one_line ? across.dilation : pitch_;
    if (!is_one_line && across.stride == 1 && patch.columns == across.input &&
        patch.columns == across.output() && across.padding > 0 && across.extra == 0 &&
        across.padding <= kLanes && across.padding % across.dilation == 0)
      masks_ = row_masks(across, length_);
  }

  /// The number of floats for one slice of one input channel.
  int64_t floats_per_slice() const { return std::ssize(stretches_) * pitch_; }

  std::vector<int32_t> offsets(int64_t slices) const {
    const int64_t taps = std::ssize(starts_) * windows_.across.kernel;
    std::vector<int32_t> all(slices * taps);
    for (auto next = all.begin(); const int64_t start : starts_) {
      for (int64_t tap = 0; tap < windows_.across.kernel; ++tap)
        *next++ = static_cast<int32_t>(start + tap * tap_stride_);
    }
    const auto step = static_cast<int32_t>(floats_per_slice());
    for (int64_t i = taps; i < slices * taps; ++i) all[i] = all[i - taps] + step;
    return all;
  }

  /// Fills the strips of `count` slices from `first` on. `x` is the group's first input channel.
  template <int kStride>
  HWY_NOINLINE void pack(const float* x, int64_t first, int64_t count, float* to) const {
    const auto& [batch, channels, across, down, deep] = windows_;
    const int64_t plane = windows_.input_plane();
    const int64_t* sources = sources_.data();
    const int64_t height = down.input;
    const int64_t width = across.input;
    const int64_t top =
        std::max<int64_t>(0, lines_.front()) * width + patch_.column * across.stride;
    const int64_t read = std::min(plane - top, std::ssize(lines_) * patch_.columns * across.stride);
    for (int64_t slice = first; slice < first + count; ++slice) {
      const int64_t z =
          patch_.slice * deep.stride + slice % deep.kernel * deep.dilation - deep.padding;
      const bool is_inside = z >= 0 && z < deep.input;
      const float* from = x + slice / deep.kernel * plane + z * height * width;
      for (int64_t i = 0; i < read; i += kLine) prefetch(from + 3 * plane + top + i);
      const auto line_of = [=](int64_t row) {
        return is_inside && sources[row] >= 0 ? from + sources[row] : nullptr;
      };
      for (int64_t tap = 0; tap < std::ssize(stretches_); ++tap) {
        const Stretch& stretch = stretches_[tap];
        if (masks_.empty() || stretch.start == 0)
          copy_stretches<kStride>(stretch, std::ssize(sources_), line_of, 0, to + tap * pitch_,
                                  stretch.count);
      }
      if (!masks_.empty()) shift_middle(to);
      to += floats_per_slice();
    }
  }

  /// Returns what `pack` reads for the same slices, or `following` patches further on.
  Wanted wanted(const float* x, int64_t first, int64_t count, int64_t following, int64_t outputs,
                const Right& right) const {
    if (patch_.images > 1 || windows_.deep.input > 1) return {};
    const Slide& across = windows_.across;
    const bool has_rows = patch_.columns == across.output();
    const int64_t length = has_rows ? patch_.rows * windows_.down.stride * across.input
                                    : patch_.columns * across.stride;
    const int64_t start =
        lines_.front() * across.input + patch_.column * across.stride + following * length;
    const int64_t halo = has_rows ? (windows_.down.kernel - 1) * across.input : 0;
    const int64_t plane = windows_.input_plane();
    if (start >= plane) return {};
    return {x + first * plane + start, count, length + halo, plane,
            outputs * right.depth * right.columns};
  }

 private:
  /// Makes the other strips of a slice from the one that is not shifted, in whole vectors.
  void shift_middle(float* strips) const {
    const float* middle = strips + windows_.across.padding / windows_.across.dilation * pitch_;
    for (int64_t tap = 0; tap < windows_.across.kernel; ++tap) {
      if (stretches_[tap].start == 0) continue;
      map(
          middle + stretches_[tap].start, length_, strips + tap * pitch_,
          [](Vector v, Vector mask) HWY_ATTR { return hn::And(v, mask); }, &masks_[tap * length_]);
    }
  }

  const Windows& windows_;
  const Patch& patch_;
  /// The input's row for each row of a strip, and where in a strip each row of the window starts.
  std::vector<int64_t> lines_, starts_;
  /// Where each row of each image starts in the input, or -1 for one of padding.
  std::vector<int64_t> sources_;
  std::vector<Stretch> stretches_;
  /// This is empty unless all strips can be made from the middle one.
  std::vector<float> masks_;
  int64_t length_ = 0, pitch_ = 0, tap_stride_ = 0;
};

/// Turns the columns of `right` that are beyond its whole vectors into odd ones, if that saves time
/// for a left matrix of so many `rows`.
inline void split_odd(Right& right, int64_t rows) {
  const int64_t odd = right.columns % kLanes;
  if (odd == 0 || rows < 8 * odd || !prefers_dots(odd + 1, right.depth)) return;
  right.columns -= odd;
  right.odd_columns = odd;
  right.odd_stride = pitch_for(right.depth);
  float* to = scratch(Scratch::kLeft, odd * right.odd_stride);
  right.odd = to;
  for (int64_t k = 0; k < right.depth; ++k) {
    for (int64_t i = 0; i < odd; ++i)
      to[i * right.odd_stride + k] = right.data[right.offsets[k] + right.columns + i];
  }
}

/// Moves the sums of a patch of several images to their planes in `y`, and applies the steps. The
/// first belongs to element `at`, and the images of `y` are `stride` apart.
inline void scatter_images(const Patch& patch, const float* sums, int64_t pitch, int64_t channels,
                           Steps steps, int64_t at, int64_t stride, float* y) {
  for (int64_t image = 0; image < patch.images; ++image, at += stride) {
    float* to = y + at;
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t row = 0; row < patch.rows; ++row, to += patch.columns) {
        copy_floats(sums + channel * pitch + (row * patch.images + image) * patch.columns,
                    patch.columns, to);
      }
    }
    run_steps(steps, at, y + at, to - (y + at), y + at);
  }
}

/// If the weights have words, then so has `x`, which `words` describes.
inline void convolve_patches(const Matrix& weights, const Windows& windows, const float* x,
                             Steps steps, float* y, const PackedImages& words = {}) {
  const int64_t depth = weights.columns;
  const int64_t inputs = depth / windows.taps();
  const int64_t groups = windows.channels / inputs;
  const int64_t outputs = weights.rows / groups;
  const int64_t plane = windows.output_plane();
  const int64_t taps = windows.down.kernel * windows.across.kernel;
  // A patch of several rows copies few rows that its neighbours copy too.
  const int64_t least =
      std::clamp<int64_t>(3 * (windows.down.kernel - 1) * windows.across.output(), 240, 768);
  const int64_t fitting = kSlab / 2 * ceil_div(windows.down.kernel, 2) / depth;
  const Patches patches(windows, std::clamp<int64_t>(fitting, least, 768), depth >= 64);
  const bool joins = patches.joins_images();
  // A copy of the input is not worth making for few outputs, if the windows are single elements.
  const bool may_read_in_place = windows.is_pointwise() && !joins && outputs <= 64 &&
                                 depth * plane <= std::numeric_limits<int32_t>::max();
  const Finish finish =
      Finish::take(steps, weights.rows, plane, joins ? 0 : windows.batch * weights.rows * plane);
  const Partition partition(groups * patches.count(), outputs, kTileRows,
                            windows.batch * plane * weights.rows * (depth + 8));
  partition.run([&](int64_t chunk, int64_t begin, int64_t end) HWY_ATTR {
    const int64_t group = chunk / patches.count();
    const Patch patch = patches[chunk % patches.count()];
    const Strips strips(windows, patch);
    const int64_t slices = depth / taps;
    const int64_t slab = even_part(slices, kSlab / strips.floats_per_slice());
    const bool in_place = may_read_in_place && patch.size() % kLanes == 0;
    const std::vector<int32_t> offsets =
        in_place ? even_offsets(slab, plane) : strips.offsets(slab);
    float* packed = scratch(Scratch::kRight, slab * strips.floats_per_slice());
    const int64_t pitch = joins ? pitch_for(patch.size()) : plane;
    const int64_t block = steps.empty() && !joins ? end - begin : 2 * kLine;
    float* sums = joins ? scratch(Scratch::kResult, (end - begin) * pitch) : nullptr;
    const float* from =
        x + (patch.image * windows.channels + group * inputs) * windows.input_plane();
    const int64_t start =
        (patch.slice * windows.down.output() + patch.row) * windows.across.output() + patch.column;
    std::vector<float> scales(weights.sums != nullptr ? round_up(patch.size(), kLanes) : 0);
    for (int64_t i = 0; !scales.empty() && i < patch.rows * patch.images; ++i)
      std::fill_n(&scales[i * patch.columns], patch.columns,
                  words.scales[patch.image + i % patch.images]);
    for (int64_t slice = 0; slice < slices; slice += slab) {
      const int64_t count = std::min(slab, slices - slice);
      if (!in_place) {
        with_stride(windows.across.stride, [&](auto stride) HWY_ATTR {
          strips.template pack<decltype(stride)::value>(from, slice, count, packed);
        });
      }
      Right right{in_place ? from + slice * plane + start : packed, offsets.data(), count * taps,
                  patch.size()};
      right.scales = scales.data();
      if (!weights.has_words()) split_odd(right, end - begin);
      const bool is_last = slice + slab >= slices;
      Wanted wanted = strips.wanted(from, is_last ? 0 : slice + slab, slab, is_last ? 1 : 0,
                                    end - begin, right);
      for (int64_t row = begin; row < end; row += block) {
        const int64_t height = std::min(block, end - row);
        const int64_t channel = group * outputs + row;
        const int64_t at = (patch.image * weights.rows + channel) * plane + start;
        const Finish own = finish.from(channel, at);
        float* to = joins ? sums + (row - begin) * pitch : y + at;
        multiply_block(block_of(weights, channel, height, slice * taps, right.depth), right,
                       {to, pitch, slice > 0, is_last ? &own : nullptr}, &wanted);
        if (!is_last) continue;
        if (joins) {
          scatter_images(patch, to, pitch, height, steps, at, weights.rows * plane, y);
        } else {
          run_steps_on_block(steps, at / plane, height, start, start + patch.size(), plane, y);
        }
      }
    }
  });
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
