#pragma once

#include "blockgraph/lazy/dims/points.h"

namespace blockgraph::detail {

/// The points at which a graph is confirmed before it is frozen.
struct Coverage {
  /// Each has a value for each named dimension, and then for each count.
  std::vector<Point> points;
  /// Says exactly which points those are.
  std::string text;
};

/// Confirming more points would take hours.
inline constexpr int64_t kMostPoints = 1'000'000;

/// Chooses points that show whatever forward does at a single size of any dimension: all points if
/// a graph of so many `ops` can afford that, and otherwise every value of each dimension at each
/// corner of the others. With `samples`, it chooses that many at random. Returns nothing past
/// `kMostPoints`.
std::optional<Coverage> choose_coverage(std::span<const Dim> named, std::span<const Dim> counts,
                                        std::optional<int64_t> samples, int64_t ops);

}  // namespace blockgraph::detail
