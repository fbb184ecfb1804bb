#pragma once

#include "blockgraph/lazy/draw/picture.h"

// Each group of a picture is laid out by itself, in boxes of a standard size. The page then makes
// room for labels and for open groups, so groups that are wired alike share one layout.
namespace blockgraph::detail {

/// One box of a group's layout.
struct Slot {
  enum class Kind : uint8_t {
    kOp,
    kGroup,
    kTensor,
    /// Where a tensor from outside comes in, and where one leaves.
    kEntry,
    kExit,
    /// A fork on the way of a tensor that many read.
    kFork,
  };

  Kind kind = Kind::kOp;
  /// The id of the node, the group or the value.
  size_t id = 0;
};

struct Sketch {
  struct Place {
    int x = 0, rank = 0;
  };
  struct Edge {
    size_t from = 0, to = 0;
    /// Where it crosses each rank between those of its ends.
    std::vector<int> crossings;
  };

  /// The place of each slot.
  std::vector<Place> places;
  std::vector<Edge> edges;
};

struct Sketches {
  /// Runs Graphviz once.
  Sketches(const GraphData& graph, const Picture& picture);

  /// As the picture's, but a weight that only one block reads has a box in each call of that block,
  /// and the last is its home.
  std::vector<int> homes;
  /// For each value, how many others its box stands for, as one layer's cache does for all.
  std::vector<size_t> bundled;
  std::vector<Sketch> distinct;
  /// The index of each group's sketch.
  std::vector<size_t> sketch_of;
  std::vector<std::vector<Slot>> slots;
};

}  // namespace blockgraph::detail
