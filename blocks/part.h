#pragma once

#include <functional>
#include <vector>

#include "blockgraph/blocks/block.h"

namespace blockgraph {

class Graph;

/// Some of a model's tensors, to fill, load or save: all in a block, or those of a pipeline stage.
class BLOCKGRAPH_API Part {
 public:
  Part(const Block& block);  // NOLINT(google-explicit-constructor): a block is the usual part.

  /// Returns the parameters and buffers of this part, a tied one once.
  std::vector<Block> tensors() const { return tensors_; }

 private:
  friend struct PartAccess;
  Part(const Block& root, const Graph& graph, const std::function<bool(int)>& has_stage);

  Block block_;
  std::vector<Block> tensors_;
  /// For a stage, the unregistered tensors that it reads.
  std::optional<std::vector<at::Tensor>> constants_;
};

}  // namespace blockgraph
