#include "blockgraph/lazy/dims/formula_search.h"

#include <random>

#include "support/checks.h"

namespace formula_search_test {

using bg::detail::Formula;
using bg::detail::FormulaSearch;
using bg::detail::Point;

const std::vector<bg::Dim> dims{{"b", 1, 8}, {"t", 1, 200}};

/// Searches for each function in turn, on all points, and returns the texts of the formulas.
std::vector<std::string> found(const std::vector<int64_t (*)(int64_t, int64_t)>& functions) {
  const std::vector<Point> points = bg::detail::random_points(dims, 1600);
  FormulaSearch search(points);
  std::vector<std::string> texts;
  for (const auto function : functions) {
    FormulaSearch::Series values;
    for (const Point& point : points) values.push_back(function(point[0], point[1]));
    const auto formula = search.find(values);
    texts.push_back(formula ? formula->text(dims) : "?");
  }
  return texts;
}

#define OF(...) \
  [](int64_t b [[maybe_unused]], int64_t t [[maybe_unused]]) -> int64_t { return __VA_ARGS__; }

TEST(FormulaSearch, FindsTheShortFormsOfUsualSizes) {
  EXPECT_THAT(found({OF(7), OF(t + 1), OF(3 * t - 2), OF(200 - t), OF(-t), OF(b * t),
                     OF(12 * b * t), OF(t - b), OF(b * t * t)}),
              testing::ElementsAre("7", "t + 1", "3 * t - 2", "200 - t", "-t", "b * t",
                                   "12 * b * t", "t - b", "t * b * t"));
  EXPECT_THAT(
      found({OF((t + 1) / 2), OF(((t + 1) / 2 + 1) / 2), OF(t / 16 + 1), OF(t % 8),
             OF(std::min<int64_t>(t, 64)), OF(std::max<int64_t>(t - 64, 0)), OF(std::min(b, t))}),
      testing::ElementsAre("(t + 1) / 2", "(t + 3) / 4", "(t + 16) / 16", "t % 8", "min(t, 64)",
                           "max(t - 64, 0)", "min(b, t)"));
  EXPECT_THAT(found({OF((8 - t % 8) % 8)}), testing::ElementsAre("8 * ((t + 7) / 8) - t"));
}

TEST(FormulaSearch, FindsNothingForAnException) {
  EXPECT_THAT(found({OF(t == 77 ? 3 : 2), OF(t * t * t % 7)}), testing::ElementsAre("?", "?"));
}

TEST(Formula, SimplifyingChangesNoValue) {
  std::mt19937 engine(0);
  const Point point{5, 37};
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::pair<Formula, int64_t>> made{{Formula::dim(0), 5}, {Formula::dim(1), 37}};
    for (const int64_t constant : {0, 1, -1, 3, -4}) made.emplace_back(constant, constant);
    for (int step = 0; step < 6; ++step) {
      const auto [a, x] = made[engine() % made.size()];
      const auto [b, y] = made[engine() % made.size()];
      const std::vector<std::pair<Formula, int64_t>> choices{{a + b, x + y},
                                                             {a - b, x - y},
                                                             {a * b, x * y},
                                                             {a / b, y == 0 ? 0 : x / y},
                                                             {a % b, y == 0 ? 0 : x % y},
                                                             {min(a, b), std::min(x, y)}};
      made.push_back(choices[engine() % choices.size()]);
      ASSERT_EQ(made.back().first.at(point), made.back().second) << made.back().first.text(dims);
    }
  }
}

}  // namespace formula_search_test
