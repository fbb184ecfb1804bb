// Compares each kernel with a plain loop in double precision, for each instruction set that this
// processor has. These tests use no tensors, so that `./dev aarch64` can run them in an emulator.

#include "blockgraph/lazy/kernels/kernels.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

namespace kernels_test {

namespace kernels = blockgraph::detail::kernels;
using Element = kernels::Matrix::Element;
using Kind = kernels::Step::Kind;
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

double after_step(const kernels::Step& step, const kernels::Epilogue& epilogue, int64_t at,
                  double x) {
  const int64_t channel = at / epilogue.plane % epilogue.channels;
  switch (step.kind) {
    case Kind::kScaleChannels:
      return x * step.operand[channel];
    case Kind::kShiftChannels:
      return x + step.operand[channel];
    case Kind::kNormalize:
      return x * step.operand[channel] + step.operand[epilogue.channels + channel];
    case Kind::kAdd:
      return x + step.operand[at];
    case Kind::kMultiply:
      return x * step.operand[at];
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

Doubles after(const kernels::Epilogue& epilogue, Doubles numbers) {
  for (const kernels::Step& step : epilogue.steps) {
    for (int64_t at = 0; at < std::ssize(numbers); ++at)
      numbers[at] = after_step(step, epilogue, at, numbers[at]);
  }
  return numbers;
}

TEST_P(Kernels, EachStepIsItsFormulaAndKeepsNan) {
  constexpr int64_t kChannels = 19;
  for (const int64_t plane : {1, 37}) {
    const int64_t count = 7 * kChannels * plane;
    Floats x = random(count, 8);
    std::ranges::copy(Floats{NAN, 0, -0.0F, 100, -100, 1e-20F}, x.begin());
    x.back() = NAN;
    const Floats operand = random(count);
    for (int kind = 0; kind <= static_cast<int>(Kind::kHardswish); ++kind) {
      const kernels::Step step{static_cast<Kind>(kind), operand.data(), 0.25F, 3};
      const kernels::Epilogue epilogue{{&step, 1}, kChannels, plane};
      Output y(count);
      kernels::apply(epilogue, x.data(), count, y.data());
      EXPECT_TRUE(y.matches(after(epilogue, {x.begin(), x.end()}), 2e-6))
          << "kind " << kind << ", plane " << plane;
    }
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
  // Few rows take the dot products, and 530 inputs take the tiled product in two pieces.
  for (const auto [rows, inputs, outputs] :
       {Sizes{1, 1, 1}, {1, 131, 67}, {2, 64, 5}, {3, 77, 33}, {7, 9, 50}, {35, 530, 53}}) {
    for (const Element element : {Element::kFloat, Element::kBFloat16, Element::kInt8}) {
      const Weights weights(random(outputs * inputs), outputs, element);
      const Floats x = random(rows * inputs);
      const Floats bias = random(outputs);
      const Floats residual = random(rows * outputs);
      const std::vector<kernels::Step> steps{{Kind::kShiftChannels, bias.data()},
                                             {Kind::kAdd, residual.data()}};
      const kernels::Epilogue epilogue{steps, outputs, 1};
      Doubles expected(rows * outputs);
      for (int64_t at = 0; at < rows * outputs; ++at) {
        for (int64_t k = 0; k < inputs; ++k)
          expected[at] += x[at / outputs * inputs + k] * weights.values[at % outputs * inputs + k];
      }
      Output y(expected.size());
      kernels::linear(weights.matrix, x.data(), rows, epilogue, y.data());
      EXPECT_TRUE(y.matches(after(epilogue, expected), 1e-4))
          << rows << " x " << inputs << " x " << outputs << ", format "
          << static_cast<int>(element);
    }
  }
}

/// Calls `visit` with each element of a window that lies inside the `plane`, and its index in the
/// window. `position` counts the windows row by row.
void over_window(const kernels::Windows& windows, const float* plane, int64_t position,
                 const auto& visit) {
  const auto& [batch, channels, down, across] = windows;
  for (int64_t i = 0; i < down.kernel * across.kernel; ++i) {
    const int64_t row =
        position / across.output() * down.stride - down.padding + i / across.kernel * down.dilation;
    const int64_t column = position % across.output() * across.stride - across.padding +
                           i % across.kernel * across.dilation;
    if (row >= 0 && row < down.input && column >= 0 && column < across.input)
      visit(plane[row * across.input + column], i);
  }
}

Doubles convolved(const kernels::Windows& windows, const Floats& x, const Weights& weights) {
  const int64_t taps = windows.down.kernel * windows.across.kernel;
  Doubles y;
  for (int64_t sample = 0; sample < windows.batch; ++sample) {
    for (int64_t output = 0; output < weights.matrix.rows; ++output) {
      for (int64_t position = 0; position < windows.output_plane(); ++position) {
        double& sum = y.emplace_back();
        for (int64_t c = 0; c < windows.channels; ++c) {
          const float* filter = &weights.values[(output * windows.channels + c) * taps];
          over_window(windows, &x[(sample * windows.channels + c) * windows.input_plane()],
                      position, [&](double value, int64_t i) { sum += value * filter[i]; });
        }
      }
    }
  }
  return y;
}

/// Each slide is {input, kernel, stride, padding, dilation}.
const std::vector<kernels::Windows> kWindows{
    {2, 5, {7}, {9}},
    {1, 6, {9, 1, 2}, {11, 1, 2}},
    {2, 3, {10, 3, 1, 1}, {37, 3, 1, 1}},
    {1, 3, {21, 7, 2, 3}, {70, 7, 2, 3}},
    {1, 4, {12, 3, 2, 1}, {41, 3, 2, 1}},
    {1, 2, {13, 2, 3, 0, 2}, {17, 3, 3, 1, 3}},
    {1, 60, {3, 3}, {3, 3}},
};

TEST_P(Kernels, ConvolutionSumsEachWindow) {
  constexpr int64_t kOutputs = 13;
  for (const kernels::Windows& windows : kWindows) {
    const int64_t depth = windows.channels * windows.down.kernel * windows.across.kernel;
    const Weights weights(random(kOutputs * depth), kOutputs, Element::kFloat);
    const Floats x = random(windows.batch * windows.channels * windows.input_plane());
    const Floats norm = random(2 * kOutputs);
    const std::vector<kernels::Step> steps{{Kind::kNormalize, norm.data()},
                                           {Kind::kClamp, nullptr, 0, INFINITY}};
    const kernels::Epilogue epilogue{steps, kOutputs, windows.output_plane()};
    const Doubles expected = after(epilogue, convolved(windows, x, weights));
    Output y(expected.size());
    kernels::convolve(weights.matrix, windows, x.data(), epilogue, y.data());
    EXPECT_TRUE(y.matches(expected, 1e-4)) << "case " << &windows - kWindows.data();
  }
}

TEST_P(Kernels, WinogradIsAConvolutionAndReportsWhatIsNotFinite) {
  constexpr int64_t kOutputs = kernels::kWinogradRows + 1;
  for (const kernels::Windows& windows :
       {kernels::Windows{2, 17, {13, 3, 1, 1}, {15, 3, 1, 1}}, {1, 16, {7, 3}, {72, 3}}}) {
    ASSERT_TRUE(kernels::suits_winograd(windows, kOutputs));
    const Weights weights(random(kOutputs * windows.channels * 9), kOutputs, Element::kFloat);
    const Floats transformed = kernels::winograd_weights(weights.matrix);
    Floats x = random(windows.batch * windows.channels * windows.input_plane());
    const Floats bias = random(kOutputs);
    const kernels::Step step{Kind::kShiftChannels, bias.data()};
    const kernels::Epilogue epilogue{{&step, 1}, kOutputs, windows.output_plane()};
    const Doubles expected = after(epilogue, convolved(windows, x, weights));
    Output y(expected.size());
    const auto run = [&] {
      return kernels::convolve_winograd(transformed.data(), kOutputs, windows, x.data(), epilogue,
                                        y.data());
    };
    EXPECT_TRUE(run());
    EXPECT_TRUE(y.matches(expected, 1e-3));
    x.back() = INFINITY;
    EXPECT_FALSE(run());
  }
}

TEST_P(Kernels, MaxPoolTakesTheLargestOfEachWindowOrItsNan) {
  for (const kernels::Windows& windows : kWindows) {
    const int64_t planes = windows.batch * windows.channels;
    Floats x = random(planes * windows.input_plane());
    for (size_t i = 0; i < x.size(); i += 101) x[i] = NAN;
    Doubles expected;
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t position = 0; position < windows.output_plane(); ++position) {
        double& most = expected.emplace_back(-INFINITY);
        over_window(windows, &x[plane * windows.input_plane()], position,
                    [&](double value, int64_t /*i*/) {
                      if (value > most || std::isnan(value)) most = value;
                    });
      }
    }
    Output y(expected.size());
    kernels::max_pool(windows, x.data(), {{}, windows.channels, windows.output_plane()}, y.data());
    EXPECT_TRUE(y.matches(expected, 0)) << "case " << &windows - kWindows.data();
  }
}

Doubles attended(const kernels::Attention& a) {
  Doubles y;
  for (int64_t row = 0; row < a.batch * a.queries * a.heads; ++row) {
    const int64_t sample = row / a.heads / a.queries;
    const int64_t query = row / a.heads % a.queries;
    const int64_t head = row % a.heads;
    const auto at = [&](const kernels::Attention::Operand& of, int64_t h, int64_t i, int64_t j) {
      const auto& strides = of.strides;
      return of.data[sample * strides[0] + h * strides[1] + i * strides[2] + j * strides[3]];
    };
    Doubles mixed(a.width);
    double total = 0;
    for (int64_t key = 0; key < (a.causal ? std::min(query + 1, a.keys) : a.keys); ++key) {
      double score = a.mask.data != nullptr ? at(a.mask, head, query, key) : 0;
      for (int64_t j = 0; j < a.width; ++j)
        score += a.scale * at(a.query, head, query, j) * at(a.key, head / a.group, key, j);
      total += std::exp(score);
      for (int64_t j = 0; j < a.width; ++j)
        mixed[j] += std::exp(score) * at(a.value, head / a.group, key, j);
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
  const std::array<int64_t, 4> of_keys{2 * kKeys * kWidth, kKeys * kWidth, kWidth, 1};
  kernels::Attention a{
      .batch = 2,
      .heads = kHeads,
      .queries = kQueries,
      .keys = kKeys,
      .width = kWidth,
      .group = 2,
      .scale = 0.7F,
      .query = {queries.data(), {kQueries * kHeads * kWidth, kWidth, kHeads * kWidth, 1}},
      .key = {keys.data(), of_keys},
      .value = {values.data(), of_keys},
  };
  const auto expect_match = [&](const char* name) {
    Output y(queries.size());
    EXPECT_TRUE(kernels::attend(a, y.data())) << name;
    EXPECT_TRUE(y.matches(attended(a), 1e-5)) << name;
  };
  expect_match("plain");
  a.causal = true;
  expect_match("causal");
  a.causal = false;
  a.mask = {mask.data(), {kKeys, 0, 0, 1}};
  expect_match("a mask for each sample");
  a.mask = {mask.data(), {0, 0, kKeys, 1}};
  expect_match("a mask for each query");

  std::fill_n(mask.end() - kKeys, kKeys, -INFINITY);
  EXPECT_FALSE(kernels::attend(a, Output(queries.size()).data()));
}

}  // namespace kernels_test
