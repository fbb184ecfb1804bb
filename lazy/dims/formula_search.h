#pragma once

#include "blockgraph/lazy/dims/formula.h"

namespace blockgraph::detail {

/// Finds short formulas that give observed values. A model computes its sizes from earlier ones, so
/// each formula that is found becomes a building block for the next. What it finds is a guess for
/// every point but the given ones.
class FormulaSearch {
 public:
  /// The values of one number, one for each of the points.
  using Series = std::vector<int64_t>;

  /// `points` must not be empty, and must outlive the search.
  explicit FormulaSearch(std::span<const Point> points);

  std::optional<Formula> find(const Series& values);
  std::optional<RealFormula> find_real(std::span<const double> values) const;

 private:
  struct Known {
    Formula formula;
    Series values;
  };
  /// The formula `factor * atom + offset`, whose atom is no sum.
  struct Term {
    Formula atom;
    int64_t factor = 1, offset = 0;
  };

  Known evaluate(const Formula& formula) const;
  std::optional<Formula> search(const Series& values);
  /// Looks for a constant plus multiples of exactly `count` of the atoms.
  std::optional<Formula> find_sum(const Series& values, size_t count) const;
  std::optional<Term> find_product(const Series& values, int factors) const;
  /// Looks for a quotient, a remainder, a minimum or a maximum of one known formula.
  std::optional<Term> find_stepwise(const Series& values) const;
  /// Looks for a fraction of one known formula, rounded down, as a scale factor such as 0.8 gives.
  std::optional<Term> find_fraction(const Series& values) const;
  /// Makes the term's atom a building block, and returns `rest` plus the term.
  Formula adopt(const Term& term, const Formula& rest = 0);

  std::span<const Point> points_;
  /// The dimensions, and the products, quotients and the like that were found.
  std::vector<Known> atoms_;
  /// The dimensions, and every result so far.
  std::vector<Known> known_;
};

}  // namespace blockgraph::detail
