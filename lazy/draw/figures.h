#pragma once

#include <array>
#include <set>

#include "blockgraph/lazy/draw/draw.h"
#include "blockgraph/lazy/draw/look.h"
#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

struct Cost {
  double seconds = 0;
  int64_t bytes = 0, multiply_adds = 0;

  Cost& operator+=(const Cost& other);
  double measure(ColorBy by) const;
};

/// When a node's results are there, if nodes run one by one, and if each runs as soon as it can.
struct Ready {
  double in_sequence = 0, in_parallel = 0;
  /// Whether the node is on the longest chain of nodes that wait for each other.
  bool critical = false;
  /// The one after it on that chain.
  std::optional<NodeId> next;

  /// "ready at 3 ms, in parallel 2 ms"
  std::string text() const;
};

/// The numbers that a picture shows of each node.
struct Figures {
  /// Throws for a profile of another graph, and for time as the colour without a profile.
  Figures(const GraphData& graph, const DrawOptions& options);

  bool is_timed() const { return !ready.empty(); }
  int stage_of(size_t node) const { return stages.empty() ? kNone : stages[node]; }
  /// Describes a cost by its duration and by whatever else gives it its colour.
  std::string text(const Cost& cost) const;

  ColorBy color;
  std::vector<Cost> costs;
  /// The ready times, which only a profile gives.
  std::vector<Ready> ready;
  /// The stages of the ops. It is empty if no stage is set.
  std::vector<int> stages;
  std::optional<Profile> profile;
};

inline constexpr std::array kTimePercentiles{70, 90, 95};
/// The colours change at these percentages of the largest size. Sizes repeat too often for
/// percentiles to tell them apart.
inline constexpr std::array kSizePercentages{10, 30, 60};

/// Gives each box of one picture its fill, and explains them.
class Coloring {
 public:
  /// `boxes` has the cost of each.
  Coloring(ColorBy by, std::span<const Cost> boxes);

  /// `stage` is kNone where there is none, or several.
  Tints of(const Cost& cost, int stage);
  /// Returns the legend of the fills that `of` has given.
  std::vector<LegendEntry> legend() const;

 private:
  ColorBy by_;
  std::array<double, 3> thresholds_{};
  std::set<int> stages_;
};

Tints stage_tints(int stage);

/// Names and values of what there is to know about a node, for a tooltip or another viewer.
using Facts = std::vector<std::pair<std::string, std::string>>;
Facts facts_of(const GraphData& graph, NodeId id, const Figures& figures);

}  // namespace blockgraph::detail
