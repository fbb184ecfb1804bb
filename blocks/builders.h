#pragma once

#include <unordered_set>

#include "blockgraph/blocks/block.h"

namespace blockgraph::detail {

bool has_builder(const Block& block);

struct Built {
  /// The result of each builder, in memory of its own.
  std::vector<at::Tensor> tensors;
  /// The parameters from `Block::register_parameter` that the builders have read.
  std::unordered_set<const at::TensorImpl*> parameters;
};

/// Runs the builders of some `blocks` of one model without grad. Throws, naming the `operation`, if
/// a result could not be stored in its tensor.
Built run_builders(std::string_view operation, std::span<const Block> blocks);

}  // namespace blockgraph::detail
