// Compares each kernel with a plain loop in double precision, for each instruction set that this
// processor has. These tests use no tensors, so that `./dev aarch64` can run them in an emulator.

#include "blockgraph/lazy/kernels/kernels.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace kernels_test {

namespace kernels = blockgraph::detail::kernels;
using Element = kernels::Matrix::Element;
using Kind = kernels::Step::Kind;
using kernels::Operand;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

/// The sets that kernels.cpp is compiled for and that can run here. On a processor of another
/// family this is 0 alone, which leaves the choice to Highway.
std::vector<int64_t> instruction_sets() {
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
INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(instruction_sets()),
                         [](const auto& set) { return hwy::TargetName(set.param); });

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
const float* place_in(const kernels::Operand& operand, int64_t at) {
  const float* place = operand.data + (operand.repeats ? 0 : at % operand.run);
  at /= operand.run;
  for (const auto [size, stride] : operand.axes)
    place += std::exchange(at, at / size) % size * stride;
  return place;
}

double after_step(const kernels::Step& step, int64_t at, double x) {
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

Doubles after(kernels::Steps steps, Doubles numbers) {
  for (const kernels::Step& step : steps) {
    for (int64_t at = 0; at < std::ssize(numbers); ++at)
      numbers[at] = after_step(step, at, numbers[at]);
  }
  return numbers;
}

TEST_P(Kernels, EachStepIsItsFormulaAndKeepsNan) {
  constexpr int64_t kCount = 2 * 3 * 19 * 37;
  Floats x = random(kCount, 8);
  std::ranges::copy(Floats{NAN, 0, -0.0F, 100, -100, 1e-20F, 0.29F, 0.31F}, x.begin());
  x.back() = NAN;
  Floats data = random(2 * kCount);
  data[1] = 0;
  for (const Operand& operand :
       {Operand::per_channel(data.data(), 19, 37), Operand::per_channel(data.data(), 37, 1),
        Operand{data.data(), kCount}, Operand{data.data(), 37, false, {{{19, 0}, {3, 37}}}},
        Operand{data.data(), 37, true, {{{19, 1}, {3, 0}, {2, 19}}}}}) {
    for (int kind = 0; kind <= static_cast<int>(Kind::kHardsigmoid); ++kind) {
      const kernels::Step step{static_cast<Kind>(kind), operand, 0.25F, 3, kCount};
      Output y(kCount);
      kernels::apply({&step, 1}, x.data(), kCount, y.data());
      EXPECT_TRUE(y.matches(after({&step, 1}, {x.begin(), x.end()}), 2e-6)) << "kind " << kind;
    }
  }
}

TEST_P(Kernels, ACopyTakesAnyOrderOfDimensions) {
  const std::array<int64_t, 3> sizes{3, 70, 37};
  const std::array<int64_t, 3> to{70 * 37, 37, 1};
  const Floats x = random(2 * 3 * 70 * 37);
  for (const std::array<int64_t, 3> from :
       {to, {1, 3 * 37, 3}, {70 * 37, 1, 70}, {37, 3 * 37, 1}, {0, 74, 2}}) {
    Doubles expected;
    for (int64_t i = 0; i < 3 * 70 * 37; ++i)
      expected.push_back(x[i / to[0] * from[0] + i / 37 % 70 * from[1] + i % 37 * from[2]]);
    Output y(expected.size());
    kernels::copy(sizes, x.data(), from, y.data(), to);
    EXPECT_TRUE(y.matches(expected, 0)) << from[0];
  }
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

TEST_P(Kernels, LinearMultipliesEachFormatOfWeights) {
  struct Sizes {
    int64_t rows, inputs, outputs;
  };
  // These take the dot products, the transposed result, its odd columns and slabs, and the packed
  // weights.
  for (const auto [rows, inputs, outputs] : {Sizes{1, 1, 1},
                                             {1, 131, 67},
                                             {2, 64, 5},
                                             {7, 300, 33},
                                             {7, 9, 50},
                                             {35, 530, 53},
                                             {66, 2100, 70},
                                             {250, 20, 19},
                                             {90, 70, 1}}) {
    for (const Element element : {Element::kFloat, Element::kBFloat16, Element::kInt8}) {
      const Weights weights(random(outputs * inputs), outputs, element);
      const Floats x = random(rows * inputs);
      const Floats bias = random(outputs);
      const Floats residual = random(rows * outputs);
      const std::vector<kernels::Step> steps{{Kind::kAdd, {bias.data(), outputs}},
                                             {.kind = Kind::kLeakyRelu, .a = 0.5F},
                                             {Kind::kAdd, {residual.data(), rows * outputs}}};
      Doubles expected(rows * outputs);
      for (int64_t at = 0; at < rows * outputs; ++at) {
        for (int64_t k = 0; k < inputs; ++k)
          expected[at] += x[at / outputs * inputs + k] * weights.values[at % outputs * inputs + k];
      }
      Output y(expected.size());
      kernels::linear(weights.matrix, x.data(), rows, steps, y.data());
      EXPECT_TRUE(y.matches(after(steps, expected), 1e-4))
          << rows << " x " << inputs << " x " << outputs << ", format "
          << static_cast<int>(element);
    }
  }
}

/// Calls `visit` with the place in a plane of each element of a window that is no padding, and with
/// its index in the window. `position` counts the windows in the order of the result.
void over_window(const kernels::Windows& windows, int64_t position, const auto& visit) {
  for (int64_t tap = 0; tap < windows.taps(); ++tap) {
    int64_t place = 0;
    bool is_inside = true;
    int64_t windows_left = position;
    int64_t taps_left = tap;
    for (int64_t stride = 1; const auto& slide : {windows.across, windows.down, windows.deep}) {
      const int64_t index = windows_left % slide.output() * slide.stride - slide.padding +
                            taps_left % slide.kernel * slide.dilation;
      is_inside = is_inside && index >= 0 && index < slide.input;
      place += index * std::exchange(stride, stride * slide.input);
      windows_left /= slide.output();
      taps_left /= slide.kernel;
    }
    if (is_inside) visit(place, tap);
  }
}

/// Calls `visit` with the indices of the input, the weight and the output in each term of a
/// convolution.
void over_terms(const kernels::Windows& windows, int64_t outputs, int64_t groups,
                const auto& visit) {
  const int64_t each = windows.channels / groups;
  const int64_t plane = windows.output_plane();
  for (int64_t at = 0; at < windows.batch * outputs * plane; ++at) {
    const int64_t output = at / plane % outputs;
    const int64_t first =
        at / plane / outputs * windows.channels + output / (outputs / groups) * each;
    over_window(windows, at % plane, [&](int64_t place, int64_t tap) {
      for (int64_t c = 0; c < each; ++c)
        visit((first + c) * windows.input_plane() + place,
              (output * each + c) * windows.taps() + tap, at);
    });
  }
}

/// Each slide is {input, kernel, stride, padding, dilation}.
const std::vector<kernels::Windows> kWindows{
    {2, 6, {9}, {7}},
    {1, 6, {11, 1, 2}, {9, 1, 2}},
    {2, 4, {37, 3, 1, 1}, {30, 3, 1, 1}},
    {1, 2, {70, 7, 2, 3}, {21, 7, 2, 3}},
    {1, 4, {41, 8, 4}, {12, 3, 2, 1}},
    {1, 2, {17, 3, 3, 1, 3}, {13, 2, 3, 0, 2}},
    {3, 60, {3, 3}, {3, 3}},
    {5, 10, {7, 3, 1, 1}, {6, 3, 1, 1}},
    {1, 40, {7, 3, 1, 1}, {7, 3, 1, 1}},
    {1, 2, {900, 5, 1, 40, 20}},
    {1, 2, {5, 3, 1, 9, 9}, {4, 3, 1, 9, 9}},
    {2, 2, {9, 3, 1, 1}, {5, 2}, {6, 3, 2, 1}},
    {1, 700, {15}, {16}},
    {2, 6, {41}, {40}},
};

TEST_P(Kernels, ConvolutionSumsEachWindowOfItsGroup) {
  for (const kernels::Windows& windows : kWindows) {
    for (const int64_t groups : {int64_t{1}, int64_t{2}, windows.channels}) {
      const int64_t outputs = groups * (groups > 2 ? 2 : 13);
      const Weights weights(random(outputs * windows.channels / groups * windows.taps()), outputs,
                            Element::kFloat);
      const Floats x = random(windows.batch * windows.channels * windows.input_plane());
      const Floats data = random(2 * windows.batch * outputs * windows.output_plane());
      Doubles expected(data.size() / 2);
      over_terms(windows, outputs, groups, [&](int64_t from, int64_t weight, int64_t to) {
        expected[to] += x[from] * weights.values[weight];
      });
      const Operand each = Operand::per_channel(data.data(), outputs, windows.output_plane());
      const std::vector<kernels::Step> steps{
          {Kind::kAdd, each},
          {.kind = Kind::kNormalize, .operand = each, .shifts = outputs},
          {Kind::kAdd, {data.data(), std::ssize(expected)}},
          {.kind = Kind::kClamp, .a = -1, .b = INFINITY},
          {Kind::kMultiply, each}};
      Output y(expected.size());
      kernels::convolve(weights.matrix, windows, x.data(), steps, y.data());
      EXPECT_TRUE(y.matches(after(steps, expected), 1e-4))
          << "case " << &windows - kWindows.data() << " in " << groups << " groups";
    }
  }
}

TEST_P(Kernels, WinogradsMethodIsAConvolutionThatKeepsInfinitiesAndHugeValuesInTheirWindows) {
  constexpr int64_t kOutputs = 35;
  for (const kernels::Windows& windows : {kernels::Windows{1, 33, {14, 3, 1, 1}, {14, 3, 1, 1}},
                                          {7, 32, {7, 3, 1, 1}, {6, 3, 1, 1}},
                                          {1, 32, {207, 3}, {7, 3, 1, 2}}}) {
    const Weights weights(random(kOutputs * windows.channels * 9), kOutputs, Element::kFloat);
    Floats x = random(windows.batch * windows.channels * windows.input_plane());
    for (const float outlier : {0.0F, -1e9F, INFINITY}) {
      x[2 * windows.across.input + 3] = outlier;
      Doubles expected(windows.batch * kOutputs * windows.output_plane());
      over_terms(windows, kOutputs, 1, [&](int64_t from, int64_t weight, int64_t to) {
        expected[to] += x[from] * weights.values[weight];
      });
      const std::vector<kernels::Step> steps{
          {Kind::kAdd, Operand::per_channel(x.data() + 500, kOutputs, windows.output_plane())},
          {.a = 2}};
      Output y(expected.size());
      kernels::convolve(weights.matrix, windows, x.data(), steps, y.data());
      EXPECT_TRUE(y.matches(after(steps, expected), outlier == 0 ? 2e-5 : 2e-3))
          << windows.batch << ' ' << outlier;
    }
  }
}

TEST_P(Kernels, ATransposedConvolutionSpreadsEachInputOverItsWindow) {
  constexpr int64_t kInputs = 5;
  for (const kernels::Windows& windows : kWindows) {
    if (windows.deep.input > 1) continue;
    const Weights weights(random(kInputs * windows.channels * windows.taps()), kInputs,
                          Element::kFloat);
    const Floats x = random(windows.batch * kInputs * windows.output_plane());
    Doubles expected(windows.batch * windows.channels * windows.input_plane());
    over_terms(windows, kInputs, 1, [&](int64_t to, int64_t weight, int64_t from) {
      expected[to] += x[from] * weights.values[weight];
    });
    const kernels::Step step{.a = 2, .b = 1};
    Output y(expected.size());
    kernels::convolve_transposed(weights.matrix, windows, x.data(), {&step, 1}, y.data());
    EXPECT_TRUE(y.matches(after({&step, 1}, expected), 1e-4))
        << "case " << &windows - kWindows.data();
  }
}

TEST_P(Kernels, PoolingTakesTheLargestOrTheMeanOfEachWindowOrItsNan) {
  for (const kernels::Windows& windows : kWindows) {
    if (windows.deep.input > 1) continue;
    Floats x = random(windows.batch * windows.channels * windows.input_plane());
    for (size_t i = 0; i < x.size(); i += 101) x[i] = NAN;
    Doubles largest(windows.batch * windows.channels * windows.output_plane(), -INFINITY);
    Doubles means(largest.size());
    over_terms(windows, windows.channels, windows.channels, [&](int64_t from, int64_t, int64_t to) {
      if (x[from] > largest[to] || std::isnan(x[from])) largest[to] = x[from];
      means[to] += x[from] / static_cast<double>(windows.taps());
    });
    Output y(largest.size());
    kernels::pool(kernels::Pooling::kMax, windows, x.data(), {}, y.data());
    EXPECT_TRUE(y.matches(largest, 0)) << "case " << &windows - kWindows.data();
    kernels::pool(kernels::Pooling::kAverage, windows, x.data(), {}, y.data());
    EXPECT_TRUE(y.matches(means, 1e-6)) << "case " << &windows - kWindows.data();
  }
}

TEST_P(Kernels, EachRowGetsItsMeanItsNormAndItsSoftmax) {
  for (const int64_t width : {1, 19, 1500}) {
    Floats x = random(3 * width, 20);
    x.back() = NAN;
    Doubles means;
    Doubles normed;
    Doubles shares;
    for (int64_t first = 0; first < 3 * width; first += width) {
      const auto row = std::span(x).subspan(first, width);
      const auto sum = [&](const auto& term) {
        return std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), term);
      };
      const double mean = means.emplace_back(sum([](double v) { return v; }) / width);
      const double variance = sum([&](double v) { return (v - mean) * (v - mean); }) / width;
      const double total = sum([](double v) { return std::exp(v); });
      for (const double v : row) {
        normed.push_back((v - mean) / std::sqrt(variance + 0.5));
        shares.push_back(std::exp(v) / total);
      }
    }
    Output y(x.size());
    Output few(3);
    kernels::average({x.data(), 3, width}, {}, few.data());
    EXPECT_TRUE(few.matches(means, 1e-6));
    kernels::normalize({x.data(), 3, width}, true, 0.5F, {}, y.data());
    EXPECT_TRUE(y.matches(normed, 1e-6));
    kernels::softmax({x.data(), 3, width}, {}, y.data());
    EXPECT_TRUE(y.matches(shares, 1e-6));
  }
}

double element_of(const kernels::Matrices& matrices, int64_t heads, int64_t matrix, int64_t row,
                  int64_t column) {
  return matrices.at(matrix / heads,
                     matrix % heads)[row * matrices.strides[2] + column * matrices.strides[3]];
}

Doubles multiplied(const kernels::Products& p) {
  Doubles y(p.samples * p.heads * p.rows * p.columns);
  for (int64_t at = 0; at < std::ssize(y); ++at) {
    const int64_t matrix = at / (p.rows * p.columns);
    for (int64_t k = 0; k < p.depth; ++k) {
      y[at] += element_of(p.left, p.heads, matrix, at / p.columns % p.rows, k) *
               element_of(p.right, p.heads, matrix, k, at % p.columns);
    }
  }
  return y;
}

Doubles attended(const kernels::Attention& a) {
  const kernels::Products& s = a.scores;
  const Doubles scores = after(a.steps, multiplied(s));
  Doubles y;
  for (int64_t row = 0; row < s.samples * s.heads * s.rows; ++row) {
    Doubles mixed(a.width);
    double total = 0;
    for (int64_t key = 0; key < (a.causal ? std::min(row % s.rows + 1, s.columns) : s.columns);
         ++key) {
      const double weight = std::exp(scores[row * s.columns + key]);
      total += weight;
      for (int64_t j = 0; j < a.width; ++j)
        mixed[j] += weight * element_of(a.values, s.heads, row / s.rows, key, j);
    }
    for (const double sum : mixed) y.push_back(sum / total);
  }
  return y;
}

TEST_P(Kernels, AttentionIsASoftmaxOverTheKeysThatItMaySee) {
  constexpr int64_t kHeads = 4, kQueries = 35, kKeys = 41, kWidth = 10;
  const Floats queries = random(2 * kHeads * kQueries * kWidth);
  const Floats keys = random(kHeads * kKeys * kWidth);
  const Floats values = random(kHeads * kKeys * kWidth);
  Floats mask = random(kQueries * kKeys);
  for (size_t i = 1; i < mask.size(); i += 3) mask[i] = -INFINITY;
  const std::vector<kernels::Step> steps{{.a = 0.7F},
                                         {Kind::kAdd, {mask.data(), kQueries * kKeys}}};
  kernels::Attention a{
      .scores = {2,
                 kHeads,
                 kQueries,
                 kWidth,
                 kKeys,
                 {queries.data(), {kQueries * kHeads * kWidth, kWidth, kHeads * kWidth, 1}},
                 {keys.data(), {2 * kKeys * kWidth, kKeys * kWidth, 1, kWidth}, 2}},
      .values = {values.data(), {2 * kKeys * kWidth, kKeys * kWidth, kWidth, 1}, 2},
      .width = kWidth,
      .strides = {kHeads * kQueries * kWidth, kQueries * kWidth, kWidth}};
  Output scores(2 * kHeads * kQueries * kKeys);
  kernels::multiply(a.scores, steps, scores.data());
  EXPECT_TRUE(scores.matches(after(steps, multiplied(a.scores)), 1e-5));
  for (const auto& [causal, count] : {std::pair(false, 0), {true, 1}, {false, 2}}) {
    a.causal = causal;
    a.steps = std::span(steps).first(count);
    Output y(queries.size());
    EXPECT_TRUE(kernels::attend(a, y.data())) << count;
    EXPECT_TRUE(y.matches(attended(a), 1e-5)) << count;
  }
  std::fill_n(mask.end() - kKeys, kKeys, -INFINITY);
  EXPECT_FALSE(kernels::attend(a, Output(queries.size()).data()));
}

}  // namespace kernels_test
