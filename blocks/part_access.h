#pragma once

#include <span>

#include "blockgraph/blocks/part.h"

namespace blockgraph {

struct PartAccess {
  static Part of_stages(const Block& root, const Graph& graph,
                        const std::function<bool(int)>& has_stage) {
    return {root, graph, has_stage};
  }
  /// Returns `part` with more of its model's tensors.
  static Part with(Part part, std::span<const Block> more) {
    part.tensors_.insert(part.tensors_.end(), more.begin(), more.end());
    return part;
  }
  /// The block, or for a stage the root.
  static const Block& block(const Part& part) { return part.block_; }
  /// Its registered tensors, and those that it holds or reads without registering them.
  static std::vector<at::Tensor> all_tensors(const Part& part);
  /// Has filling its deferred tensors fill those of other blocks that share their storage too.
  static void note_ties(const Part& part);
  static bool is_stage(const Part& part) { return part.constants_.has_value(); }
};

}  // namespace blockgraph
