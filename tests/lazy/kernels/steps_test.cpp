#include "lazy/kernels/reference.h"

namespace kernels_test {

INSTANTIATE_TEST_SUITE_P(, Kernels, testing::ValuesIn(instruction_sets()),
                         [](const auto& set) { return hwy::TargetName(set.param); });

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

}  // namespace kernels_test
