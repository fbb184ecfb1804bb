#include "blockgraph/lazy/dims/points.h"

#include <c10/util/safe_numerics.h>

#include <limits>
#include <random>
#include <set>

#include "blockgraph/scope/text.h"

namespace blockgraph::detail {

int64_t count_of(std::span<const Dim> dims) {
  int64_t count = 1;
  for (const Dim& dim : dims) {
    if (c10::mul_overflows(count, count_of(dim), &count))
      return std::numeric_limits<int64_t>::max();
  }
  return count;
}

Point largest_point(std::span<const Dim> dims) {
  Point point;
  for (const Dim& dim : dims) point.push_back(dim.max());
  return point;
}

Point nth_point(std::span<const Dim> dims, int64_t number) {
  Point point(dims.size());
  for (size_t d = dims.size(); d-- > 0; number /= count_of(dims[d]))
    point[d] = dims[d].min() + number % count_of(dims[d]) * dims[d].step();
  return point;
}

std::vector<Point> random_points(std::span<const Dim> dims, int64_t count) {
  std::vector<Point> points;
  if (count >= count_of(dims)) {
    for (int64_t n = 0; n < count_of(dims); ++n) points.push_back(nth_point(dims, n));
    return points;
  }
  std::mt19937_64 engine;  // NOLINT(bugprone-random-generator-seed): a trace must be repeatable.
  for (std::set<Point> drawn; std::ssize(points) < count;) {
    Point point;
    for (const Dim& dim : dims)
      point.push_back(dim.min() + static_cast<int64_t>(engine() % count_of(dim)) * dim.step());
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

}  // namespace blockgraph::detail
