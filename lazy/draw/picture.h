#pragma once

#include <limits>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// A graph's nodes as a tree of stretches: the calls that they ran in, and groups of those.
struct Picture {
  struct Item {
    bool is_group = false;
    /// The index of the group or the node.
    int index = 0;
  };

  struct Group {
    enum class Kind : uint8_t {
      kCall,
      /// Calls that differ only in their weights and caches, each feeding the next.
      kRepeats,
      /// The steps of a loop, and the items of one of those. The steps may go through a list of
      /// layers, calling parts of each or running ops between them.
      kLoop,
      kStep,
      /// Some items of a call that has too many to lay out at once.
      kPart,
    };

    Kind kind = Kind::kCall;
    /// The scope of the call, of the first repeat, or else of the call that this group lies in.
    const Scope* scope = nullptr;
    std::string title;
    /// The range of the group's nodes.
    size_t begin = 0, end = 0;
    /// The group's items, in program order.
    std::vector<Item> items;
    /// For repeats and loops, how many there are.
    size_t repeats = 0;
    int parent = kNone;
    /// How many groups lie around it, and how many of them are calls.
    int level = 0, depth = 0;

    size_t ops() const { return end - begin; }
  };

  /// Layers in different `stages`, which may be empty, are not rolled together.
  Picture(const GraphData& graph, std::span<const int> stages, bool roll,
          size_t max_items = std::numeric_limits<size_t>::max());

  /// Whether one box can name all its ops, as for most of torch::nn's layers.
  bool is_small(int group) const;
  /// Whether a call is one box: it is at the depth limit, or small.
  bool is_closed(int group, int depth) const;
  /// The deepest limit that gives at most `boxes` boxes, repeats counting once, and at least 1.
  int fitting_depth(size_t boxes) const;
  /// The innermost group around both. Either may be kNone.
  int around(int a, int b) const;
  /// For each value, the innermost group around all that make and read it. The root's for inputs
  /// and outputs, and kNone for one that is never used.
  std::vector<int> homes(const GraphData& graph) const;

  /// Whether checkpointing begins at this group.
  bool is_checkpointed(int group) const;
  /// "Gpt2Block, checkpointed"
  std::string kind_text(int group) const;

  /// The root's comes first.
  std::vector<Group> groups;
  /// The innermost.
  std::vector<int> group_of_node;
  /// For each node, the one that stands for it where repeats are drawn once: itself, or its
  /// counterpart in the first repeat.
  std::vector<size_t> stand_in_of_node;
  /// The same for each value. Of the arguments or slices of which each repeat reads its own, the
  /// first stands for all. A weight stands for itself.
  std::vector<ValueId> stand_in_of_value;

 private:
  std::map<std::string, std::string> attachments_;
};

/// For each value, its places among the graph's outputs.
std::vector<std::vector<size_t>> output_positions(const GraphData& graph);
/// The output's name if it has one, else "output 0".
std::string output_title(const GraphData& graph, size_t position);
/// "fc.weight", its titles as an output, or nothing for an activation.
std::string tensor_title(const GraphData& graph, const ValueData& value,
                         std::span<const size_t> output_positions = {});

}  // namespace blockgraph::detail
