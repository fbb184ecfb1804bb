#pragma once

#include <span>

#include "blockgraph/blocks/part.h"

namespace blockgraph {

/// Gives the library the parts of `Part` that users do not see.
struct PartAccess {
  /// Returns the tensors of the stages of `graph` for which `has_stage` is true.
  static Part of_stages(const Block& root, const Graph& graph,
                        const std::function<bool(int)>& has_stage) {
    return {root, graph, has_stage};
  }
  /// Returns `part` with more of its model's tensors.
  static Part with(Part part, std::span<const Block> more) {
    part.tensors_.insert(part.tensors_.end(), more.begin(), more.end());
    return part;
  }
  /// Returns the block that `part` was made from, which for a stage is the root.
  static const Block& block(const Part& part) { return part.block_; }
  /// Returns the part's registered tensors, and those that it holds or reads without registering.
  static std::vector<at::Tensor> all_tensors(const Part& part);
  /// Arranges that filling a deferred tensor of `part` also fills the tensors of other blocks that
  /// share its storage.
  static void note_ties(const Part& part);
  static bool is_stage(const Part& part) { return part.constants_.has_value(); }
};

}  // namespace blockgraph
