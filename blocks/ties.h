#pragma once

#include "blockgraph/blocks/tree.h"

namespace blockgraph::detail {

/// Says which of a model's parameters and buffers are one weight, as they are now. Those are the
/// blocks of one tensor, of tensors that set_data has put over the same memory, and of a tensor
/// whose member has been assigned another block's, as by `head->weight = embedding->weight`.
class Ties {
 public:
  explicit Ties(const Tree& tree);

  /// The first of the blocks that are tied to `block`, which may be itself.
  int first(int block) const { return first_[block]; }
  /// The block whose tensor forward reads for `block`. It differs only after an assignment.
  int live(int block) const { return live_[block]; }

 private:
  void follow_assignments(const Tree& tree);

  std::vector<int> first_, live_;
};

}  // namespace blockgraph::detail
