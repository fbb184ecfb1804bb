#include "blockgraph/lazy/dims/points.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <ranges>
#include <set>
#include <utility>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {
namespace {

bool holds_at(const DimBound& bound, std::span<const Dim> dims, const Point& point) {
  int64_t room = bound.limit;
  for (const DimSum::Product& product : bound.sum.products()) {
    int64_t value = product.factor;
    for (const std::string& name : product.names) {
      const int64_t size = point[std::ranges::find(dims, name, &Dim::name) - dims.begin()];
      if (c10::mul_overflows(value, size, &value)) return false;
    }
    if (value > room) return false;
    room -= value;
  }
  return true;
}

bool is_bounded(std::span<const Dim> dims, const Dim& dim) {
  for (const Dim& holder : dims) {
    for (const DimBound& bound : holder.bounds()) {
      for (const DimSum::Product& product : bound.sum.products()) {
        if (std::ranges::count(product.names, dim.name()) > 0) return true;
      }
    }
  }
  return false;
}

/// Calls `visit` with `point` at all values of the dimensions at `positions`, which must be at
/// their smallest.
void walk_points(std::span<const Dim> dims, std::span<const size_t> positions, Point point,
                 const std::function<void(const Point&)>& visit) {
  if (positions.empty()) return visit(point);
  const size_t d = positions[0];
  for (const int64_t last = highest_value(dims, point, d); point[d] <= last;
       point[d] += dims[d].step())
    walk_points(dims, positions.subspan(1), point, visit);
}

}  // namespace

std::optional<int64_t> count_of(std::span<const Dim> dims) {
  constexpr int64_t kMostLines = 1 << 20;
  int64_t free = 1;
  std::vector<size_t> bounded;
  for (size_t d = 0; d < dims.size(); ++d) {
    if (is_bounded(dims, dims[d])) {
      bounded.push_back(d);
    } else if (c10::mul_overflows(free, count_of(dims[d]), &free)) {
      return std::nullopt;
    }
  }
  if (bounded.empty()) return free;
  // The points of the bounded dimensions are counted line by line, along the longest of them.
  std::ranges::sort(bounded, {}, [&](size_t d) { return count_of(dims[d]); });
  const size_t along = bounded.back();
  bounded.pop_back();
  int64_t lines = 1;
  for (const size_t d : bounded) {
    lines *= count_of(dims[d]);
    if (lines > kMostLines) return std::nullopt;
  }
  int64_t count = 0;
  walk_points(dims, bounded, smallest_point(dims), [&](const Point& start) {
    count += (highest_value(dims, start, along) - start[along]) / dims[along].step() + 1;
  });
  return c10::mul_overflows(count, free, &count) ? std::nullopt : std::optional(count);
}

const DimBound* broken_bound(std::span<const Dim> dims, const Point& point) {
  for (const Dim& dim : dims) {
    for (const DimBound& bound : dim.bounds()) {
      if (!holds_at(bound, dims, point)) return &bound;
    }
  }
  return nullptr;
}

int64_t highest_value(std::span<const Dim> dims, Point point, size_t d) {
  const Dim& dim = dims[d];
  const auto steps = std::views::iota(int64_t{0}, count_of(dim));
  const auto beyond = std::ranges::partition_point(steps, [&](int64_t step) {
    point[d] = dim.min() + step * dim.step();
    return broken_bound(dims, point) == nullptr;
  });
  return dim.min() + (static_cast<int64_t>(beyond - steps.begin()) - 1) * dim.step();
}

Point within_bounds(std::span<const Dim> dims, const Point& wanted, size_t first) {
  if (broken_bound(dims, wanted) == nullptr) return wanted;
  Point point = smallest_point(dims);
  for (size_t i = 0; i < dims.size(); ++i) {
    const size_t d = (first + i) % dims.size();
    point[d] = std::min(wanted[d], highest_value(dims, point, d));
  }
  return point;
}

Point smallest_point(std::span<const Dim> dims) {
  Point point;
  for (const Dim& dim : dims) point.push_back(dim.min());
  return point;
}

Point largest_point(std::span<const Dim> dims) {
  Point point;
  for (const Dim& dim : dims) point.push_back(dim.max());
  return within_bounds(dims, point);
}

std::vector<Point> highest_points(std::span<const Dim> dims) {
  std::vector<Point> points;
  for (size_t d = 0; d < dims.size(); ++d) {
    Point wanted = largest_point(dims);
    if (std::exchange(wanted[d], dims[d].max()) != dims[d].max())
      points.push_back(within_bounds(dims, wanted, d));
  }
  return points;
}

Point balanced_point(std::span<const Dim> dims) {
  constexpr int64_t kParts = 1 << 20;
  const auto after = [&](int64_t parts) {
    Point point;
    for (const Dim& dim : dims) {
      const int64_t steps =
          is_bounded(dims, dim) ? (count_of(dim) - 1) * parts / kParts : count_of(dim) - 1;
      point.push_back(dim.min() + steps * dim.step());
    }
    return point;
  };
  const auto all = std::views::iota(int64_t{0}, kParts + 1);
  const auto beyond = std::ranges::partition_point(
      all, [&](int64_t parts) { return broken_bound(dims, after(parts)) == nullptr; });
  return after(static_cast<int64_t>(beyond - all.begin()) - 1);
}

Point opposite_point(std::span<const Dim> dims, const Point& point) {
  Point opposite = balanced_point(dims);
  for (size_t d = 0; d < dims.size(); ++d) {
    if (point[d] != dims[d].min()) opposite[d] = dims[d].min();
  }
  return opposite;
}

std::vector<Point> all_points(std::span<const Dim> dims) {
  std::vector<size_t> positions(dims.size());
  std::iota(positions.begin(), positions.end(), 0);
  std::vector<Point> points;
  walk_points(dims, positions, smallest_point(dims),
              [&](const Point& point) { points.push_back(point); });
  return points;
}

std::vector<Point> random_points(std::span<const Dim> dims, int64_t count) {
  if (const auto all = count_of(dims); all && count >= *all) return all_points(dims);
  std::vector<Point> points;
  std::mt19937_64 engine;  // NOLINT(bugprone-random-generator-seed): a trace must be repeatable.
  // Bounds may leave fewer points than were asked for, though they could not be counted.
  const int64_t most_draws = 64 * count;
  std::set<Point> drawn;
  for (int64_t draw = 0; draw < most_draws && std::ssize(points) < count; ++draw) {
    Point point = smallest_point(dims);
    for (size_t i = 0; i < dims.size(); ++i) {
      const size_t d = (draw + i) % dims.size();
      const int64_t choices = (highest_value(dims, point, d) - point[d]) / dims[d].step() + 1;
      point[d] += static_cast<int64_t>(engine() % choices) * dims[d].step();
    }
    if (drawn.insert(point).second) points.push_back(std::move(point));
  }
  return points;
}

std::string point_text(std::span<const Dim> dims, const Point& point) {
  std::vector<std::string> parts;
  for (size_t d = 0; d < dims.size(); ++d)
    parts.push_back(fmt::format("{}={}", dims[d].name(), point[d]));
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string range_text(const Dim& dim) {
  return fmt::format("from {} to {}{}", dim.min(), dim.max(),
                     dim.step() > 1 ? fmt::format(" in steps of {}", dim.step()) : "");
}

std::string bound_text(const DimBound& bound) {
  std::vector<std::string> terms;
  for (const DimSum::Product& product : bound.sum.products()) {
    std::vector<std::string> factors = product.names;
    if (product.factor != 1 || factors.empty())
      factors.insert(factors.begin(), fmt::to_string(product.factor));
    terms.push_back(fmt::to_string(fmt::join(factors, " * ")));
  }
  return fmt::format("{} <= {}", fmt::join(terms, " + "), bound.limit);
}

}  // namespace blockgraph::detail
