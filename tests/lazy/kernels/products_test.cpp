#include "lazy/kernels/reference.h"

namespace kernels_test {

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
                                             {128, 210, 77},
                                             {333, 40, 64},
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

TEST_P(Kernels, AttentionLeavesOutFilledKeysOnlyWhereTheirWeightIsZero) {
  constexpr int64_t kLength = 70, kWidth = 8;
  const Floats x = random(2 * kLength * kWidth);
  Floats values = random(2 * kLength * kWidth);
  Floats future(kLength * kLength), padding(2 * kLength);
  for (int64_t i = 0; i < kLength * kLength; ++i) future[i] = i % kLength > i / kLength ? 1 : 0;
  std::fill(padding.begin() + 20, padding.begin() + kLength, 1);
  const kernels::Matrices rows{x.data(), {kLength * kWidth, 0, kWidth, 1}};
  kernels::Attention a{
      .scores =
          {2, 1, kLength, kWidth, kLength, rows, {x.data(), {kLength * kWidth, 0, 1, kWidth}}},
      .values = {values.data(), rows.strides},
      .width = kWidth,
      .strides = {kLength * kWidth, 0, kWidth}};
  for (const Operand& mask :
       {Operand{future.data(), kLength * kLength},
        Operand{padding.data(), kLength, false, {{{kLength, 0}, {2, kLength}}}}}) {
    for (const float fill : {-INFINITY, -1e9F, -3.0F}) {
      const kernels::Step step{Kind::kFill, mask, fill};
      a.steps = {&step, 1};
      Output y(x.size());
      EXPECT_TRUE(kernels::attend(a, y.data()));
      EXPECT_TRUE(y.matches(attended(a), 1e-5)) << mask.run << ' ' << fill;
      const float kept = std::exchange(values[kLength * kWidth - 1], NAN);
      EXPECT_FALSE(kernels::attend(a, y.data()));
      values[kLength * kWidth - 1] = kept;
    }
  }
}

}  // namespace kernels_test
