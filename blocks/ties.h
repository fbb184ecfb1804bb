#pragma once

#include "blockgraph/blocks/tree.h"

namespace blockgraph::detail {

/// Finds which of a model's parameters and buffers are one weight at present. Blocks are tied if
/// they have the same tensor, if set_data has put their tensors over the same memory, or if one's
/// member has been assigned the other's tensor, as by `head->weight = embedding->weight`. Blocks
/// are given by their index in the tree.
class Ties {
 public:
  explicit Ties(const Tree& tree);

  /// Returns the first of the blocks that are tied to `block`, which may be `block` itself.
  int first(int block) const { return first_[block]; }
  /// Returns the block whose tensor forward reads in place of `block`'s. That is another block only
  /// after an assignment.
  int live(int block) const { return live_[block]; }

 private:
  void follow_assignments(const Tree& tree);

  std::vector<int> first_, live_;
};

}  // namespace blockgraph::detail
