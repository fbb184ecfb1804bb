#pragma once

#include <set>

#include "blockgraph/lazy/dims/alignment.h"
#include "blockgraph/lazy/dims/formula.h"

namespace blockgraph::detail {

/// Traces one function of a model at any point of its named dimensions and counts. A count is a
/// size that depends on values, such as the number of rows that nonzero gives. A trace assumes it.
struct Tracer {
  /// The named dimensions, and then one for each count.
  std::vector<Dim> dims;
  size_t named = 0;
  /// Returns the graph at a point, or throws. Counts that cannot be as `point` has them, or for
  /// which forward fails as it would in eager, are changed there. Unless `placed`, nodes may lack
  /// their block and line.
  std::function<Graph(Point& point, bool placed)> graph_at;
};

/// One graph with a formula for each of its numbers, and the points at which running forward has
/// confirmed that it gives this graph with these numbers. Nothing is known about other points.
class Fit {
 public:
  /// The formula of one slot. It has no value if none was found.
  using Number = std::variant<std::monostate, Formula, RealFormula>;

  /// Fits `largest`, which is the graph at the largest point, and confirms it at a few dozen
  /// points.
  Fit(Tracer tracer, const Graph& largest);

  /// Runs forward at `point` unless that is confirmed, and refits where a formula misses. Whatever
  /// was confirmed stays so, if need be by running forward there again.
  void confirm(const Point& point);

  /// Returns the variables of the formulas: the named dimensions, and then the counts.
  const std::vector<Dim>& dims() const { return tracer_.dims; }
  std::span<const Dim> named_dims() const { return std::span(dims()).first(tracer_.named); }
  std::span<const Dim> counts() const { return std::span(dims()).subspan(tracer_.named); }
  const Pattern& pattern() const { return *pattern_; }
  const Number& number(size_t slot) const { return formulas_.numbers[formulas_.of_slot[slot]]; }
  /// Returns at how many points of the named dimensions the graph is confirmed.
  int64_t confirmed() const;
  /// Counts the changes of the formulas.
  size_t revision() const { return samples_.size(); }
  /// If forward does not run this graph at some point, returns a sentence with the point, the block
  /// and the line. An argument of an op that no formula gives counts as such a case.
  const std::optional<std::string>& objection() const { return objection_; }

 private:
  /// Slots that had the same values at all samples share a formula.
  struct Formulas {
    std::vector<Number> numbers;
    std::vector<uint32_t> of_slot;
  };

  void choose_pattern(const Graph& largest);
  void explore();
  void visit(Point point, std::vector<Point>& doubtful);
  bool predicts(const Point& point, std::span<const int64_t> numbers) const;
  /// Searches anew, and moves the confirmed points at which a formula has changed to `doubtful`.
  void refit(std::vector<Point>& doubtful);
  Formulas search() const;
  void object_to_departure(Point point);
  void object_to_unfit_argument();

  Tracer tracer_;
  std::optional<Pattern> pattern_;
  /// The points on which the formulas rest, the pattern's first, and the numbers at each.
  std::vector<Point> sample_points_;
  std::vector<std::vector<int64_t>> samples_;
  Formulas formulas_;
  std::set<Point> confirmed_, departing_;
  std::optional<std::string> objection_;
};

}  // namespace blockgraph::detail
