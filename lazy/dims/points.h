#pragma once

#include <span>
#include <vector>

#include "blockgraph/lazy/graph/dim.h"

// The points of the grid that a list of named dimensions spans.
namespace blockgraph::detail {

/// A value for each dimension of a list, in the list's order.
using Point = std::vector<int64_t>;

/// Returns how many values `dim` takes.
inline int64_t count_of(const Dim& dim) { return (dim.max() - dim.min()) / dim.step() + 1; }
/// Returns the number of points, or the largest int64_t if there are more.
int64_t count_of(std::span<const Dim> dims);

Point largest_point(std::span<const Dim> dims);
/// Returns the point with this number. They are counted from 0, and the last dimension runs
/// fastest.
Point nth_point(std::span<const Dim> dims, int64_t number);
/// Returns `count` different points from a fixed seed, or all of them if there are no more.
std::vector<Point> random_points(std::span<const Dim> dims, int64_t count);

/// Returns text such as "batch=8, length=1024".
std::string point_text(std::span<const Dim> dims, const Point& point);
/// Returns text such as "from 32 to 512 in steps of 32".
std::string range_text(const Dim& dim);

}  // namespace blockgraph::detail
