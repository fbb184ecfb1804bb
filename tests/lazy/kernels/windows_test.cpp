#include "lazy/kernels/reference.h"

namespace kernels_test {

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
    {2, 4, {1700, 4, 1, 5, 3}},
    {1, 2, {40, 5, 1, 2}, {3, 1, 1, 1}},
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
  constexpr int64_t kOutputs = 70;
  for (const kernels::Windows& windows : {kernels::Windows{1, 33, {14, 3, 1, 1}, {14, 3, 1, 1}},
                                          {7, 32, {7, 3, 1, 1}, {6, 3, 1, 1}},
                                          {1, 32, {207, 3}, {7, 3, 1, 2}},
                                          {1, 140, {9, 3, 1, 5}, {5, 3}}}) {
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

TEST_P(Kernels, AMaskInTheFiltersOfAnyOutputKeepsAHugeValueOut) {
  constexpr int64_t kChannels = 32, kMasked = 19, kSide = 12;
  const kernels::Windows windows{1, kChannels, {kSide, 3, 1, 1}, {kSide, 3, 1, 1}};
  Weights weights(random(kChannels * kChannels * 9), kChannels, Element::kFloat);
  for (int64_t c = 0; c < kChannels; ++c)
    std::fill_n(&weights.values[(kMasked * kChannels + c) * 9 + 6], 3, 0);
  Floats x = random(kChannels * kSide * kSide);
  std::fill_n(&x[(kSide - 1) * kSide], kSide, 1e9F);
  Doubles expected(x.size());
  over_terms(windows, kChannels, 1, [&](int64_t from, int64_t weight, int64_t to) {
    expected[to] += x[from] * weights.values[weight];
  });
  Floats y(x.size());
  kernels::convolve(weights.matrix, windows, x.data(), {}, y.data());
  for (int64_t at = kMasked * kSide * kSide; at < (kMasked * kSide + kSide - 1) * kSide; ++at)
    ASSERT_NEAR(y[at], expected[at], 1e-4) << at;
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

}  // namespace kernels_test
