// Arithmetic in bfloat16 and int8. Two or four neighbouring channels are packed into a word of the
// size of a float, so that all code which only moves numbers serves for words too.

HWY_BEFORE_NAMESPACE();
namespace blockgraph::detail::kernels::HWY_NAMESPACE {

inline constexpr hn::RebindToUnsigned<Floats> kWords;
/// Whether this instruction set has extensions that multiply words.
inline constexpr bool kHasWords = HWY_ARCH_X86 != 0 && kLanes == 16;

/// How the left matrix of a product lies in memory.
enum class Form : uint8_t {
  kRows,
  /// Its columns lie one after another. Each is read for the whole height of a tile.
  kColumns,
  /// It has rows of words, and the right matrix has words too.
  kPairs,
  kQuads,
};

inline bool run_can_multiply([[maybe_unused]] Matrix::Element words) {
#if HWY_ARCH_X86
  return kHasWords && (words == Matrix::Element::kPairs ? __builtin_cpu_supports("avx512bf16")
                                                        : __builtin_cpu_supports("avx512vnni"));
#else
  return false;
#endif
}

/// Adds the products of two vectors to a `sum`, which for quads holds integers. Highway has these
/// instructions only in further instruction sets, for which it would compile every kernel again.
template <Form kForm>
HWY_INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kForm == Form::kPairs)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(right.raw), "v"(left.raw));
  if constexpr (kForm == Form::kQuads)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(right.raw), "v"(left.raw));
  if constexpr (kForm >= Form::kPairs) return sum;
#endif
  return hn::MulAdd(left, right, sum);
}

/// Adds 128 to each integer of the `quads` that have signs.
HWY_INLINE Vector without_signs(Vector quads, hn::Mask<Floats> has_signs) {
  return hn::IfThenElse(has_signs,
                        hn::Xor(quads, hn::BitCast(kFloats, hn::Set(kWords, 0x80808080))), quads);
}

/// Returns the integers in `sum`, less a `surplus`, as floats.
HWY_INLINE Vector to_floats(Vector sum, hn::Vec<decltype(kIntegers)> surplus) {
#if HWY_TARGET == HWY_AVX3
  // Otherwise GCC keeps each sum in two registers, one for each type, and runs out of them.
  asm("" : "+v"(sum.raw));
#endif
  return hn::ConvertTo(kFloats, hn::BitCast(kIntegers, sum) - surplus);
}

/// Rounds to the nearest bfloat16, which it leaves in the upper half of each lane.
HWY_INLINE auto round_to_bfloat16(Vector x) {
  const auto bits = hn::BitCast(kWords, x);
  const auto rounded =
      bits + hn::Set(kWords, 0x7FFF) + (hn::ShiftRight<16>(bits) & hn::Set(kWords, 1));
  return hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(x)), hn::Set(kWords, 0x7FC00000), rounded);
}

/// Returns the words of the kCount channels that `channel` gives. Integers are scaled by `factor`.
template <int kCount, class Channel>
HWY_INLINE Vector pack_words(const Channel& channel, Vector factor) {
  if constexpr (kCount == 2) {
    return hn::BitCast(kFloats, hn::ShiftRight<16>(round_to_bfloat16(channel(0))) |
                                    (round_to_bfloat16(channel(1)) & hn::Set(kWords, 0xFFFF0000)));
  } else {
    // Adding this rounds to an integer, which the lowest byte then holds.
    constexpr float kRounder = 12582912.0F;
    const auto byte = [&](int i) __attribute__((always_inline)) HWY_ATTR {
      return hn::BitCast(kWords, hn::MulAdd(channel(i), factor, all(kRounder))) &
             hn::Set(kWords, 0xFF);
    };
    return hn::BitCast(kFloats, byte(0) | hn::ShiftLeft<8>(byte(1)) | hn::ShiftLeft<16>(byte(2)) |
                                    hn::ShiftLeft<24>(byte(3)));
  }
}

/// What rounding some numbers to int8 has to know of them.
struct Range {
  Range(const float* x, int64_t count) {
    // The bits of a magnitude are ordered as the magnitudes are, with NaN above infinity.
    auto most = hn::Zero(kWords);
    Vector least = all(0);
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vector some = load(x + i, count - i);
      most = hn::Max(most, hn::BitCast(kWords, hn::Abs(some)));
      least = hn::Min(least, some);
    }
    largest = std::bit_cast<float>(hn::ReduceMax(kWords, most));
    is_signed = hn::ReduceMin(kFloats, least) < 0;
  }

  /// Returns what the integer 1 stands for, or NaN if a number is not finite. It is negated to say
  /// that the integers have signs.
  float scale(bool with_signs) const {
    constexpr float kLeast = 1e-30F;
    return std::isfinite(largest) ? std::max(largest, kLeast) / (with_signs ? -127.0F : 255.0F)
                                  : NAN;
  }

  float largest;
  bool is_signed;
};

/// Packs one row of `words` words, and returns its scale.
template <int kCount>
float pack_row(const float* x, int64_t words, float* y) {
  const float scale = kCount == 4 ? Range(x, kCount * words).scale(true) : 1;
  for (int64_t i = 0; i < words; i += kLanes) {
    Vector parts[kCount];
    HWY_UNROLL(4)
    for (int j = 0; j < kCount; ++j) {
      const int64_t first = kCount * i + j * kLanes;
      parts[j] = load(x + first, kCount * words - first);
    }
    // Each round moves one bit of a number's position from its lane to its vector.
    HWY_UNROLL(2)
    for (int round = 1; round < kCount; round *= 2) {
      Vector next[kCount];
      HWY_UNROLL(2)
      for (int64_t j = 0; j < kCount / 2; ++j) {
        next[j] = hn::ConcatEven(kFloats, parts[2 * j + 1], parts[2 * j]);
        next[kCount / 2 + j] = hn::ConcatOdd(kFloats, parts[2 * j + 1], parts[2 * j]);
      }
      HWY_UNROLL(4)
      for (int j = 0; j < kCount; ++j) parts[j] = next[j];
    }
    store(pack_words<kCount>([&](int j) HWY_ATTR { return parts[j]; }, all(1 / std::abs(scale))),
          y + i, words - i);
  }
  return scale;
}

/// The input of a convolution as words, with a scale for each image. An image has no signs if none
/// of its numbers is negative, as after a ReLU.
struct PackedImages {
  const float* data = nullptr;
  std::vector<float> scales;
};

template <int kCount>
PackedImages pack_images(const Windows& windows, const float* x) {
  const int64_t plane = windows.input_plane();
  const int64_t image = windows.channels * plane;
  const int64_t words = ceil_div(windows.channels, kCount);
  float* y = scratch(Scratch::kOutermost, windows.batch * words * plane);
  PackedImages packed{y, std::vector<float>(windows.batch, 1)};
  for (int64_t i = 0; kCount == 4 && i < windows.batch; ++i) {
    const Range range(x + i * image, image);
    packed.scales[i] = range.scale(range.is_signed);
  }
  run_ranges(windows.batch * words, 1, windows.batch * image / 4,
             [&](int64_t begin, int64_t end) HWY_ATTR {
               for (int64_t p = begin; p < end; ++p) {
                 const float* from = x + p / words * image + p % words * kCount * plane;
                 const int64_t channels = windows.channels - p % words * kCount;
                 const Vector factor = all(1 / std::abs(packed.scales[p / words]));
                 for (int64_t i = 0; i < plane; i += kLanes) {
                   const auto channel = [&](int j) __attribute__((always_inline)) HWY_ATTR {
                     return j < channels ? load(from + j * plane + i, plane - i) : all(0);
                   };
                   store(pack_words<kCount>(channel, factor), y + p * plane + i, plane - i);
                 }
               }
             });
  return packed;
}

}  // namespace blockgraph::detail::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
