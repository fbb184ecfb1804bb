#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// How a graph departs from a pattern.
struct Departure {
  /// The node of that graph at which it does, if there is one, and that of the pattern.
  std::optional<NodeId> node, pattern_node;
  /// Continues "BLOCK (LINE) ".
  std::string text;
};

/// A graph laid over a pattern.
struct Alignment {
  /// What the graph has for each of the pattern's slots. A real number is given by its bits.
  std::vector<int64_t> numbers;
  /// For each value and each node of the graph, its counterpart in the pattern. A node that only
  /// passes its argument on has none.
  std::vector<ValueId> values;
  std::vector<std::optional<NodeId>> nodes;
};

/// A graph seen as a program with a slot for each of its numbers: the sizes of its values, and the
/// integers and reals among the arguments of its ops. Two graphs that align with one pattern and
/// have the same numbers compute the same.
///
/// Some of libtorch's C++ calls no op where it has nothing to do, which depends on sizes. So
/// `contiguous` and `alias` count as no step, and a graph may lack a `slice` that would keep all.
class Pattern {
 public:
  explicit Pattern(Graph graph);

  const Graph& graph() const { return graph_; }
  const GraphData& data() const { return data_; }
  /// Returns the number of nodes that do more than pass their argument on.
  size_t steps() const { return steps_; }

  size_t slots() const { return is_real_.size(); }
  bool is_real(size_t slot) const { return is_real_[slot]; }
  /// Returns the slot of the first size of a value. Those of the other sizes follow it.
  size_t first_slot(ValueId value) const { return value_slots_[index(value)]; }
  /// Returns the range of slots of an argument, which is empty if that holds no numbers.
  std::pair<size_t, size_t> slots_of(NodeId node, size_t argument) const;

  std::variant<Alignment, Departure> align(const GraphData& other) const;

 private:
  class Aligner;

  Graph graph_;
  const GraphData& data_;
  size_t steps_ = 0;
  std::vector<bool> is_real_;
  std::vector<size_t> value_slots_;
  /// For each node, where the slots of each argument begin, and then where the last end.
  std::vector<std::vector<size_t>> argument_slots_;
};

}  // namespace blockgraph::detail
