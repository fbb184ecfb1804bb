#pragma once

#include <span>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Tells whether a stretch of a graph's nodes repeats the stretch just before it. Each of the two
/// may have tensors of its own that play the same part: weights, caches that come in as arguments,
/// as slices of one tensor or from an earlier loop, and results that leave in the same ways.
class Repeats {
 public:
  enum class Kind : uint8_t {
    /// The second is a block of the same class, and gets results of the first.
    kLayers,
    /// The second is the next step of a loop. It runs the same lines, either in the same blocks,
    /// where its numbers may differ, or in the next items of lists.
    kSteps,
  };
  /// Says where each input of the second stretch comes from, and where results of the first go.
  /// Stretches can be drawn as one only if all neighbours among them have the same.
  using Wiring = std::vector<int64_t>;

  /// Nodes in different `stages`, which may be empty, do not repeat each other.
  Repeats(const GraphData& graph, std::span<const int> stages);

  /// The wiring of the `length` nodes from `begin` on and the next `length`, if those repeat them.
  /// The first of all the repeats begins at the node `start`.
  std::optional<Wiring> between(size_t start, size_t begin, size_t length, Kind kind) const;

 private:
  bool looks_alike(size_t a, size_t b, Kind kind, Wiring& wiring) const;
  /// Whether `second` leaves the two stretches, which meet at the node `middle` and end at `end`,
  /// in each way in which `first` does.
  bool leave_alike(ValueId first, ValueId second, size_t middle, size_t end, Wiring& wiring) const;
  /// Whether the node `later` comes after the node `earlier`, and is the same op on the same line.
  bool recurs(size_t earlier, size_t later) const;

  const GraphData& graph_;
  std::span<const int> stages_;
  /// The nodes that read each value, in order. The graph's caller counts as one past the last.
  std::vector<c10::SmallVector<uint32_t, 2>> readers_;
};

/// If `next` is `path` with one number counted up, returns `path` up to the end of that number. For
/// "h.3.attn" and "h.4.attn" that is "h.3". Otherwise the result is empty.
std::string_view counted_item(std::string_view path, std::string_view next);

}  // namespace blockgraph::detail
