#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "blockgraph/lazy/tensor/history.h"

// The boxes and arrows of a picture of autograd's graph.
namespace blockgraph::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// A backward node, a tag, or else a tensor: a leaf, an output, a view's base or one that has a
/// name.
struct BackwardBox {
  AutogradNode node;
  at::Tensor tensor;
  /// The name is empty if the tensor has none.
  std::string name;
  bool output = false;
  bool base = false;
  /// For a leaf that is drawn beside each of its many uses, their number.
  size_t copies = 1;
  /// The number by which tags refer to this node, from 1.
  size_t number = 0;
  /// Makes this a tag, which stands in for that box at the far end of a long arrow.
  std::optional<size_t> tag_of;
};

struct BackwardArrow {
  /// The gradient goes from one box to the other.
  size_t from = 0, to = 0;
  /// Which result of the op of `to` the gradient is of.
  uint32_t result = 0;
  /// Whether the edge leads from a view to its base. No gradient flows along such an edge.
  bool to_base = false;
  /// On the longest way down from an output, which is drawn straight.
  bool trunk = false;
};

struct BackwardGraph {
  std::vector<BackwardBox> boxes;
  std::vector<BackwardArrow> arrows;
};

/// All that the gradients of `outputs` reach. Of several names for a tensor, the first counts.
BackwardGraph backward_graph(const NamedTensors& outputs, const NamedTensors& names);

}  // namespace blockgraph::detail
