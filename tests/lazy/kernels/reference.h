#pragma once

// The kernels' tests compare each with a plain loop in double precision, for each instruction set
// that this processor has. They use no tensors, so that `./dev aarch64` can run them in an
// emulator.

#include <gtest/gtest.h>
#include <hwy/targets.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "blockgraph/lazy/kernels/kernels.h"

namespace kernels_test {

namespace kernels = blockgraph::detail::kernels;
using Element = kernels::Matrix::Element;
using Kind = kernels::Step::Kind;
using kernels::Operand;

/// Puts each block just before a page that cannot be read, so a kernel that reads past its end
/// crashes.
template <class Item>
struct Fenced {
  using value_type = Item;
  bool operator==(const Fenced&) const = default;

  static Item* allocate(size_t count) {
    const size_t room = room_for(count);
    auto* start = static_cast<std::byte*>(
        mmap(nullptr, room + kFence, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start + room, kFence, PROT_NONE);
    return reinterpret_cast<Item*>(start + room) - count;
  }
  static void deallocate(Item* items, size_t count) {
    munmap(reinterpret_cast<std::byte*>(items + count) - room_for(count), room_for(count) + kFence);
  }

 private:
  /// This is a multiple of the size of a page on any processor.
  static constexpr size_t kFence = 65536;
  static size_t room_for(size_t count) { return (count * sizeof(Item) / kFence + 1) * kFence; }
};

using Floats = std::vector<float, Fenced<float>>;
using Doubles = std::vector<double>;

/// The sets that kernels.cpp is compiled for and that can run here. On a processor of another
/// family this is 0 alone, which leaves the choice to Highway.
inline std::vector<int64_t> instruction_sets() {
  std::vector<int64_t> sets;
  for (const int64_t set : {HWY_AVX3, HWY_AVX2, HWY_SSE2, HWY_NEON, HWY_NEON_WITHOUT_AES}) {
    if ((hwy::SupportedTargets() & set) != 0) sets.push_back(set);
  }
  if (sets.empty()) sets.push_back(0);
  return sets;
}

class Kernels : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  Floats random(int64_t count, float limit = 1) {
    Floats numbers(count);
    for (float& number : numbers) number = std::uniform_real_distribution(-limit, limit)(engine_);
    return numbers;
  }

 private:
  std::mt19937 engine_;
};

/// Room for a result, followed by marks that show whether a kernel wrote beyond it.
class Output {
 public:
  explicit Output(size_t count) : numbers_(count + kMargin, kMark) {}
  float* data() { return numbers_.data(); }

  /// The tolerance is absolute up to 1 and relative above. NaN and infinities must be the same.
  testing::AssertionResult matches(Doubles expected, double tolerance) const {
    expected.insert(expected.end(), kMargin, kMark);
    for (size_t i = 0; i < numbers_.size(); ++i) {
      const double want = expected.at(i);
      const double got = numbers_[i];
      const bool close =
          std::isfinite(want) && std::abs(got - want) <= tolerance * std::max(1.0, std::abs(want));
      if (!close && got != want && !(std::isnan(got) && std::isnan(want)))
        return testing::AssertionFailure() << "element " << i << " is " << got << ", not " << want;
    }
    return testing::AssertionSuccess();
  }

 private:
  static constexpr size_t kMargin = 64;
  static constexpr float kMark = -12345;
  Floats numbers_;
};

/// Returns where element `at` of the result finds its number of the operand.
inline const float* place_in(const kernels::Operand& operand, int64_t at) {
  const float* place = operand.data + (operand.repeats ? 0 : at % operand.run);
  at /= operand.run;
  for (const auto [size, stride] : operand.axes)
    place += std::exchange(at, at / size) % size * stride;
  return place;
}

inline double after_step(const kernels::Step& step, int64_t at, double x) {
  const float* operand = step.has_operand() ? place_in(step.operand, at) : &step.a;
  switch (step.kind) {
    case Kind::kAdd:
      return x + *operand;
    case Kind::kSubtract:
      return x - *operand;
    case Kind::kMultiply:
      return x * *operand;
    case Kind::kDivide:
      return x / *operand;
    case Kind::kNormalize:
      return x * *operand + operand[step.shifts];
    case Kind::kFill:
      return *operand != 0 ? step.a : x;
    case Kind::kHardsigmoid:
      return std::clamp(x + 3, 0.0, 6.0) / 6;
    case Kind::kAffine:
      return x * step.a + step.b;
    case Kind::kClamp:
      return std::clamp<double>(x, step.a, step.b);
    case Kind::kLeakyRelu:
      return x > 0 ? x : x * step.a;
    case Kind::kGelu:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Kind::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Kind::kSilu:
      return x / (1 + std::exp(-x));
    case Kind::kSigmoid:
      return 1 / (1 + std::exp(-x));
    case Kind::kTanh:
      return std::tanh(x);
    case Kind::kHardswish:
      return x * std::clamp(x + 3, 0.0, 6.0) / 6;
  }
  return NAN;
}

inline Doubles after(kernels::Steps steps, Doubles numbers) {
  for (const kernels::Step& step : steps) {
    for (int64_t at = 0; at < std::ssize(numbers); ++at)
      numbers[at] = after_step(step, at, numbers[at]);
  }
  return numbers;
}

/// The same random weights in one of the three formats, and as the numbers that they stand for.
struct Weights {
  Weights(Floats random, int64_t rows, Element element)
      : values(std::move(random)), matrix{values.data(), rows, std::ssize(values) / rows, element} {
    if (element == Element::kBFloat16) {
      for (float& value : values) {
        halves.push_back(std::bit_cast<uint32_t>(value) >> 16);
        value = std::bit_cast<float>(uint32_t{halves.back()} << 16);
      }
      matrix.data = halves.data();
    } else if (element == Element::kInt8) {
      for (int64_t row = 0; row < rows; ++row) scales.push_back(1.0F / (100 + row));
      for (size_t i = 0; i < values.size(); ++i) {
        bytes.push_back(static_cast<int8_t>(values[i] * 127));
        values[i] = bytes.back() * scales[i / matrix.columns];
      }
      matrix.data = bytes.data();
      matrix.scales = scales.data();
    }
  }

  Floats values, scales;
  std::vector<uint16_t> halves;
  std::vector<int8_t> bytes;
  kernels::Matrix matrix;
};

}  // namespace kernels_test
