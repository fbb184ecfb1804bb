#pragma once

#include <span>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Tells whether a stretch of a graph's nodes repeats the stretch just before it.
class Repeats {
 public:
  enum class Kind : uint8_t {
    /// The second has weights of its own and gets results of the first, which nothing else gets.
    kLayers,
    /// The second is the next step of a loop. Its numbers and its slice of an input may differ, and
    /// a later op may collect the results of all steps.
    kSteps,
  };
  /// Says where each input of the second stretch comes from, and where results of the first go.
  /// Stretches can be drawn as one only if all neighbours among them have the same.
  using Wiring = std::vector<int64_t>;

  /// Nodes in different `stages`, which may be empty, do not repeat each other.
  Repeats(const GraphData& graph, std::span<const int> stages);

  /// The wiring of the `length` nodes from `begin` on and the next `length`, if those repeat them.
  std::optional<Wiring> between(size_t begin, size_t length, Kind kind) const;

 private:
  bool looks_alike(size_t a, size_t b, Kind kind, Wiring& wiring) const;
  bool may_leave(ValueId value, size_t end, Kind kind, Wiring& wiring) const;

  const GraphData& graph_;
  std::span<const int> stages_;
  /// The nodes that read each value, in order. The graph's caller counts as one past the last.
  std::vector<c10::SmallVector<uint32_t, 2>> readers_;
};

/// The output of `node` that has the place which `value` has among those of its own producer.
ValueId proxy_of(const GraphData& graph, ValueId value, NodeId node);

}  // namespace blockgraph::detail
