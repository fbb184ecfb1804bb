#include "blockgraph/lazy/dims/coverage.h"

#include <algorithm>
#include <range/v3/view/transform.hpp>
#include <set>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

/// All points are confirmed if that takes at most this many ops, which is some seconds. A trace
/// costs `kOpsOfATrace` beside its own.
constexpr int64_t kAffordableOps = 500'000, kOpsOfATrace = 50;
/// A count is confirmed at every value up to this.
constexpr int64_t kSmallCounts = 1024;
/// This many points are added at random, to show what depends on several dimensions at once.
constexpr int64_t kInnerPoints = 64;
/// More dimensions than this have too many corners.
constexpr size_t kMostCornered = 4;

/// Returns the corners of the ranges, before any bound has lowered them.
std::vector<Point> corners_of(std::span<const Dim> dims) {
  std::vector<Point> corners(dims.size() > kMostCornered ? 2 : size_t{1} << dims.size());
  for (size_t c = 0; c < corners.size(); ++c) {
    for (size_t d = 0; d < dims.size(); ++d) {
      const size_t is_high = dims.size() > kMostCornered ? c : (c >> d) & 1U;
      corners[c].push_back(is_high != 0 ? dims[d].max() : dims[d].min());
    }
  }
  return corners;
}

/// Returns every value of each dimension at each corner of the others, or nothing if those are too
/// many.
std::optional<std::set<Point>> edges_of(std::span<const Dim> dims) {
  std::set<std::pair<size_t, Point>> starts;
  int64_t count = 0;
  for (const Point& corner : corners_of(dims)) {
    for (size_t d = 0; d < dims.size(); ++d) {
      Point start = corner;
      start[d] = dims[d].min();
      if (starts.emplace(d, start).second) count += count_of(dims[d]);
    }
  }
  if (count > kMostPoints) return std::nullopt;
  std::set<Point> points;
  for (auto [d, point] : starts) {
    for (; point[d] <= dims[d].max(); point[d] += dims[d].step())
      points.insert(within_bounds(dims, point, d));
  }
  return points;
}

/// Adds the points at which two dimensions are equal, as the sides of a square image are, and the
/// others at their largest.
void add_squares(std::span<const Dim> dims, std::set<Point>& points) {
  for (size_t a = 0; a < dims.size(); ++a) {
    for (size_t b = 0; b < a; ++b) {
      Point point = smallest_point(dims);
      for (int64_t value = dims[a].min(); value <= std::min(dims[a].max(), dims[b].max());
           value += dims[a].step()) {
        point[a] = point[b] = value;
        if (!dims[b].contains(value) || broken_bound(dims, point) != nullptr) continue;
        Point raised = point;
        for (size_t d = 0; d < dims.size(); ++d) {
          if (d != a && d != b) raised[d] = highest_value(dims, raised, d);
        }
        points.insert(std::move(raised));
      }
    }
  }
}

std::optional<Coverage> cover_named(std::span<const Dim> dims, std::optional<int64_t> samples,
                                    int64_t affordable) {
  const std::optional<int64_t> total = count_of(dims);
  const auto all_if_at_most = [&](int64_t count) {
    return total && *total <= std::min(count, kMostPoints)
               ? std::optional(Coverage{all_points(dims), "every point"})
               : std::nullopt;
  };
  if (auto all = all_if_at_most(samples.value_or(affordable))) return all;
  if (samples) {
    if (*samples > kMostPoints) return std::nullopt;
    return Coverage{random_points(dims, *samples), fmt::format("{} random points", *samples)};
  }
  std::optional<std::set<Point>> points = edges_of(dims);
  if (!points) return std::nullopt;
  if (auto all = all_if_at_most(std::ssize(*points) + kInnerPoints)) return all;
  add_squares(dims, *points);
  for (Point& point : random_points(dims, kInnerPoints)) points->insert(std::move(point));
  return Coverage{
      {points->begin(), points->end()},
      fmt::format("every value of each dimension, with the others {}; equal values of any two; and "
                  "{} random points",
                  dims.size() > kMostCornered ? "all at their smallest and all at their largest"
                                              : "at each combination of their smallest and largest",
                  kInnerPoints)};
}

/// Returns the small values, and the round ones with their neighbours.
std::set<int64_t> telling_counts(int64_t most) {
  std::set<int64_t> values{most};
  for (int64_t value = 0; value <= kSmallCounts; ++value) values.insert(value);
  const auto add_around = [&](int64_t value) { values.insert({value - 1, value, value + 1}); };
  for (int64_t power = 1; power <= most; power *= 2) add_around(power);
  for (int64_t power = 1; power <= most; power *= 10) {
    for (int64_t digit = 1; digit < 10; ++digit) add_around(digit * power);
  }
  values.erase(values.upper_bound(most), values.end());
  return values;
}

}  // namespace

std::optional<Coverage> choose_coverage(std::span<const Dim> named, std::span<const Dim> counts,
                                        std::optional<int64_t> samples, int64_t ops) {
  const int64_t affordable = kAffordableOps / (ops + kOpsOfATrace);
  std::optional<Coverage> coverage = cover_named(named, samples, affordable);
  if (!coverage || counts.empty()) return coverage;
  const std::vector<Point> sizes = std::exchange(coverage->points, {});
  const auto add = [&](const Point& point, const Point& values) {
    Point& whole = coverage->points.emplace_back(point);
    whole.insert(whole.end(), values.begin(), values.end());
  };
  // Under bounds, the counts can be larger at other sizes than at the largest.
  const Point richest = balanced_point(named);
  const bool is_bounded = richest != largest_point(named);
  const Point largest = largest_point(counts);
  const std::vector<Point> drawn = random_points(counts, std::ssize(sizes));
  for (size_t i = 0; i < sizes.size(); ++i) {
    add(sizes[i], drawn[i % drawn.size()]);
    if (is_bounded || std::ssize(sizes) <= affordable) add(sizes[i], largest);
  }
  for (const Point& corner : corners_of(named)) {
    for (const Point& values : {Point(counts.size(), 0), Point(counts.size(), 1), largest})
      add(within_bounds(named, corner), values);
  }
  const int64_t most = std::max(std::ranges::max(largest), is_bounded ? kSmallCounts : 0);
  for (const int64_t count : telling_counts(most)) add(richest, Point(counts.size(), count));
  coverage->text = fmt::format(
      "{}every value of {}{}",
      named.empty() ? "" : fmt::format("{}; at {}, ", coverage->text, point_text(named, richest)),
      fmt::join(counts | ranges::views::transform(&Dim::name), ", "),
      most >= kSmallCounts ? fmt::format(" up to {}, and then the largest, the powers of two, the "
                                         "numbers of one leading digit and their neighbours",
                                         kSmallCounts)
                           : "");
  return coverage;
}

}  // namespace blockgraph::detail
