#pragma once

#include <optional>
#include <span>
#include <vector>

#include "blockgraph/lazy/graph/dim.h"

// The points of the grid that a list of named dimensions spans, as far as their bounds allow. Every
// name in a bound must be that of a dimension in the list.
namespace blockgraph::detail {

/// A value for each dimension of a list, in the list's order.
using Point = std::vector<int64_t>;

/// Returns how many values `dim` takes.
inline int64_t count_of(const Dim& dim) { return (dim.max() - dim.min()) / dim.step() + 1; }
/// Returns the number of points, or nothing if there are too many to count.
std::optional<int64_t> count_of(std::span<const Dim> dims);

/// Returns a bound that `point` breaks, or null.
const DimBound* broken_bound(std::span<const Dim> dims, const Point& point);
/// Returns the largest value that dimension `d` can have beside the other values of `point`, which
/// must break no bound.
int64_t highest_value(std::span<const Dim> dims, Point point, size_t d);
/// Returns `wanted`, lowered as far as the bounds require. Dimension `first` is lowered least, and
/// each of the others in turn takes the room that is left.
Point within_bounds(std::span<const Dim> dims, const Point& wanted, size_t first = 0);

Point smallest_point(std::span<const Dim> dims);
/// Returns the point at which each dimension in turn is as large as it can be.
Point largest_point(std::span<const Dim> dims);
/// Returns the other points at which one dimension is as large as it can be. Only bounds make any.
std::vector<Point> highest_points(std::span<const Dim> dims);
/// Returns the point at which all dimensions have gone equally far through their ranges, as far as
/// the bounds allow.
Point balanced_point(std::span<const Dim> dims);
/// Returns a point that differs from `point` in each dimension, as far as it can.
Point opposite_point(std::span<const Dim> dims, const Point& point);
/// Returns all points. The last dimension runs fastest.
std::vector<Point> all_points(std::span<const Dim> dims);
/// Returns `count` different points from a fixed seed, or all of them if there are no more.
std::vector<Point> random_points(std::span<const Dim> dims, int64_t count);

/// Returns text such as "batch=8, length=1024".
std::string point_text(std::span<const Dim> dims, const Point& point);
/// Returns text such as "from 32 to 512 in steps of 32".
std::string range_text(const Dim& dim);
/// Returns text such as "past + length <= 448".
std::string bound_text(const DimBound& bound);

}  // namespace blockgraph::detail
