#include "blockgraph/lazy/dims/formula_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace blockgraph::detail {
namespace {

using Series = FormulaSearch::Series;

/// No size is this large, and the arithmetic below cannot overflow on smaller numbers.
constexpr int64_t kLargest = int64_t{1} << 46;
/// The search takes the cube of the number of building blocks, so it keeps this many at most.
constexpr size_t kMostBlocks = 96;
/// The largest stride, window or multiple that is looked for.
constexpr int64_t kLargestDivisor = 1 << 16;

bool is_level(const Series& values) {
  return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
}

bool is_moderate(const Series& values) {
  return std::ranges::all_of(values, [](int64_t x) { return -kLargest < x && x < kLargest; });
}

/// Returns `sum + factor * atom`, written with a minus where the factor is negative.
Formula plus_multiple(const Formula& sum, int64_t factor, const Formula& atom) {
  return factor < 0 ? sum - (-factor) * atom : sum + factor * atom;
}

/// Returns the whole factors, none of them 0, with which the changes of `columns` add up to those
/// of `values`. Rounding decides them, so the caller has to check the result.
std::optional<Series> solve_factors(std::span<const Series* const> columns, const Series& values) {
  const size_t count = columns.size();
  std::vector<std::array<double, 4>> rows;
  for (size_t i = 1; i < values.size(); ++i) {
    auto& row = rows.emplace_back();
    for (size_t c = 0; c < count; ++c)
      row[c] = static_cast<double>((*columns[c])[i] - (*columns[c])[0]);
    row[count] = static_cast<double>(values[i] - values[0]);
  }
  if (rows.size() < count) return std::nullopt;
  for (size_t c = 0; c < count; ++c) {
    const auto size = [&](const auto& row) { return std::abs(row[c]); };
    std::swap(rows[c], *std::ranges::max_element(std::span(rows).subspan(c), {}, size));
    if (size(rows[c]) < 1e-6) return std::nullopt;
    for (size_t r = 0; r < rows.size(); ++r) {
      const double ratio = r == c ? 0 : rows[r][c] / rows[c][c];
      for (size_t k = c; k <= count; ++k) rows[r][k] -= ratio * rows[c][k];
    }
  }
  Series factors;
  for (size_t c = 0; c < count; ++c) {
    const double factor = rows[c][count] / rows[c][c];
    if (std::abs(factor) < 0.5 || std::abs(factor) > kLargest) return std::nullopt;
    factors.push_back(std::llround(factor));
  }
  return factors;
}

/// Returns `factor` and `offset` such that values = factor * x + offset.
std::optional<std::pair<int64_t, int64_t>> find_line(const Series& x, const Series& values) {
  const size_t other = std::ranges::find_if(x, [&](int64_t v) { return v != x[0]; }) - x.begin();
  if (other == x.size() || !is_moderate(x)) return std::nullopt;
  const int64_t factor = (values[other] - values[0]) / (x[other] - x[0]);
  for (size_t i = 1; i < x.size(); ++i) {
    const int64_t change = values[i] - values[0];
    if (factor == 0 || change % factor != 0 || change / factor != x[i] - x[0]) return std::nullopt;
  }
  if (std::abs(static_cast<double>(factor) * static_cast<double>(x[0])) > kLargest)
    return std::nullopt;
  return std::pair(factor, values[0] - factor * x[0]);
}

/// Returns `shift` and `divisor` such that steps = (x + shift) / divisor, rounded down. Of the
/// shifts that the points allow, it prefers those that round down or up.
std::optional<std::pair<int64_t, int64_t>> find_divisor(const Series& x, const Series& steps) {
  const auto [low, high] = std::ranges::minmax_element(x);
  const int64_t run = *high - *low;
  const int64_t rise = steps[high - x.begin()] - steps[low - x.begin()];
  if (rise <= 0) return std::nullopt;
  // Over few multiples of 32, a division by 31 gives the same.
  const auto divides = [&](int64_t number, int64_t step) { return number == step * (run / rise); };
  if (run / rise > 1 && std::ranges::equal(x, steps, divides)) return std::pair(0, run / rise);
  const int64_t last = std::min(rise > 1 ? run / (rise - 1) : run, kLargestDivisor);
  std::optional<std::pair<int64_t, int64_t>> found;
  for (int64_t divisor = std::max<int64_t>(2, run / (rise + 1)); divisor <= last; ++divisor) {
    int64_t least = -kLargest;
    int64_t most = kLargest;
    for (size_t i = 0; i < x.size() && least <= most; ++i) {
      least = std::max(least, divisor * steps[i] - x[i]);
      most = std::min(most, divisor * steps[i] - x[i] + divisor - 1);
    }
    if (least > most) continue;
    const int64_t multiple = most - (most % divisor + divisor) % divisor;
    if (multiple >= least) return std::pair(multiple, divisor);
    if (multiple + divisor - 1 == most) return std::pair(most, divisor);
    if (!found) found = {least, divisor};
  }
  return found;
}

}  // namespace

FormulaSearch::FormulaSearch(std::span<const Point> points) : points_(points) {
  for (size_t d = 0; d < points[0].size(); ++d) {
    Known dim = evaluate(Formula::dim(d));
    if (!is_level(dim.values)) atoms_.push_back(std::move(dim));
  }
  known_ = atoms_;
}

FormulaSearch::Known FormulaSearch::evaluate(const Formula& formula) const {
  Known known{formula};
  for (const Point& point : points_) known.values.push_back(formula.at(point));
  return known;
}

std::optional<Formula> FormulaSearch::find(const Series& values) {
  if (is_level(values)) return values[0];
  if (!is_moderate(values)) return std::nullopt;
  if (const auto same = std::ranges::find(known_, values, &Known::values); same != known_.end())
    return same->formula;
  std::optional<Formula> formula = search(values);
  if (!formula || evaluate(*formula).values != values) return std::nullopt;
  if (known_.size() < kMostBlocks) known_.push_back({*formula, values});
  return formula;
}

std::optional<Formula> FormulaSearch::search(const Series& values) {
  if (auto sum = find_sum(values, 1)) return sum;
  if (const auto term = find_stepwise(values)) return adopt(*term);
  if (const auto term = find_product(values, 2)) return adopt(*term);
  if (auto sum = find_sum(values, 2)) return sum;
  if (const auto term = find_product(values, 3)) return adopt(*term);
  // Padding is such a difference: 8 * ((length + 7) / 8) - length.
  for (const Known& known : known_) {
    for (const int64_t sign : {-1, 1}) {
      Series rest = values;
      for (size_t i = 0; i < rest.size(); ++i) rest[i] -= sign * known.values[i];
      auto term = find_stepwise(rest);
      if (!term) term = find_product(rest, 2);
      if (!term) continue;
      if (sign > 0) return adopt(*term, known.formula);
      return adopt({term->atom, term->factor}) - known.formula + term->offset;
    }
  }
  if (auto sum = find_sum(values, 3)) return sum;
  const auto term = find_fraction(values);
  return term ? std::optional(adopt(*term)) : std::nullopt;
}

std::optional<FormulaSearch::Term> FormulaSearch::find_fraction(const Series& values) const {
  constexpr int64_t kLargestDenominator = 100;
  for (const Known& x : known_) {
    const size_t top = std::ranges::max_element(x.values) - x.values.begin();
    for (int64_t below = 2; below <= kLargestDenominator && x.values[top] > 0; ++below) {
      const int64_t above = (values[top] * below + x.values[top] - 1) / x.values[top];
      const Formula atom = above * x.formula / below;
      if (evaluate(atom).values == values) return Term{atom};
    }
  }
  return std::nullopt;
}

Formula FormulaSearch::adopt(const Term& term, const Formula& rest) {
  if (atoms_.size() < kMostBlocks) atoms_.push_back(evaluate(term.atom));
  if (rest == 0 && term.factor < 0) return plus_multiple(term.offset, term.factor, term.atom);
  return plus_multiple(rest, term.factor, term.atom) + term.offset;
}

std::optional<Formula> FormulaSearch::find_sum(const Series& values, size_t count) const {
  if (count > atoms_.size()) return std::nullopt;
  std::vector<uint8_t> chosen(atoms_.size());
  std::fill_n(chosen.begin(), count, 1);
  do {
    std::vector<const Series*> columns;
    std::vector<Formula> atoms;
    for (size_t a = 0; a < chosen.size(); ++a) {
      if (chosen[a] == 0) continue;
      columns.push_back(&atoms_[a].values);
      atoms.push_back(atoms_[a].formula);
    }
    const auto factors = solve_factors(columns, values);
    if (!factors) continue;
    const auto add_terms = [&](Formula sum, bool positive) {
      for (size_t c = 0; c < count; ++c) {
        if (((*factors)[c] > 0) == positive) sum = plus_multiple(sum, (*factors)[c], atoms[c]);
      }
      return sum;
    };
    const Formula gains = add_terms(0, true);
    const Formula offset = (values[0] - add_terms(gains, false)).at(points_[0]);
    Formula sum = gains == 0 ? add_terms(offset, false) : add_terms(gains, false) + offset;
    if (evaluate(sum).values == values) return sum;
  } while (std::ranges::prev_permutation(chosen).found);
  return std::nullopt;
}

std::optional<FormulaSearch::Term> FormulaSearch::find_product(const Series& values,
                                                               int factors) const {
  // Extends `product` by one of the known formulas from position `first` on.
  const auto extend = [&](const auto& self, const Formula& product, size_t first,
                          int missing) -> std::optional<Term> {
    if (missing == 0) {
      const auto line = find_line(evaluate(product).values, values);
      return line ? std::optional(Term{product, line->first, line->second}) : std::nullopt;
    }
    for (size_t k = first; k < known_.size(); ++k) {
      if (auto term = self(self, product * known_[k].formula, k, missing - 1)) return term;
    }
    return std::nullopt;
  };
  return extend(extend, 1, 0, factors);
}

std::optional<FormulaSearch::Term> FormulaSearch::find_stepwise(const Series& values) const {
  if (is_level(values)) return std::nullopt;
  const auto [least, most] = std::ranges::minmax(values);
  int64_t unit = 0;
  for (const int64_t value : values) unit = std::gcd(unit, value - least);
  const auto fits = [&](const Term& term) {
    return evaluate(term.factor * term.atom + term.offset).values == values;
  };

  for (const Known& x : known_) {
    for (const int64_t factor : {int64_t{1}, unit, int64_t{-1}, -unit}) {
      const int64_t offset = factor > 0 ? least % factor : std::max(most, int64_t{0});
      Series steps = values;
      for (int64_t& step : steps) step = (step - offset) / factor;
      const auto found = find_divisor(x.values, steps);
      if (!found) continue;
      Term term{(x.formula + found->first) / found->second, factor, offset};
      if (fits(term)) return term;
    }
    for (const int64_t bound : {least, most}) {
      const size_t other = std::ranges::find(values, least + most - bound) - values.begin();
      for (const Formula& line : {x.formula + (values[other] - x.values[other]),
                                  (values[other] + x.values[other]) - x.formula}) {
        Term term{bound == least ? max(line, bound) : min(line, bound)};
        if (fits(term)) return term;
      }
    }
    // A remainder's divisor divides the difference of each value from its x.
    int64_t divisor = 0;
    for (size_t i = 0; i < values.size(); ++i) divisor = std::gcd(divisor, x.values[i] - values[i]);
    if (Term term{x.formula % divisor}; fits(term)) return term;
  }
  for (size_t a = 0; a < known_.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      const Formula& x = known_[b].formula;
      const Formula& y = known_[a].formula;
      for (const Formula& atom : {min(x, y), max(x, y)}) {
        if (Term term{atom}; fits(term)) return term;
      }
    }
  }
  return std::nullopt;
}

std::optional<RealFormula> FormulaSearch::find_real(std::span<const double> values) const {
  const auto fits = [&](const RealFormula& formula) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (!formula.gives(points_[i], values[i])) return false;
    }
    return true;
  };
  if (RealFormula constant{values[0]}; fits(constant)) return constant;
  std::vector<Formula> bases;
  for (const Known& x : known_) bases.push_back(x.formula);
  for (size_t a = 0; a < known_.size(); ++a) {
    bases.insert(bases.end(), {known_[a].formula - 1, known_[a].formula + 1});
    for (size_t b = 0; b <= a; ++b) bases.push_back(known_[b].formula * known_[a].formula);
  }
  for (const Formula& base : bases) {
    for (const double power : {1.0, -1.0, 0.5, -0.5}) {
      RealFormula formula{1, base, power};
      if (fits(formula)) return formula;
      formula.factor = values[0] / formula.at(points_[0]);
      if (fits(formula)) return formula;
    }
  }
  return std::nullopt;
}

}  // namespace blockgraph::detail
