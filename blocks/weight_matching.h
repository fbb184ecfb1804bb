#pragma once

#include "blockgraph/blocks/weights.h"
#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// One stored tensor, and the block that its key names.
struct StoredWeight {
  const StoredTensor* stored = nullptr;
  bool transpose = false;
  int block = 0;
};

/// A tensor of the model, and what the checkpoint has for it.
struct Load {
  StoredWeight source;
  /// What the checkpoint has for the blocks that are tied to it, which has to be the same.
  std::vector<StoredWeight> tied;
  at::Tensor target;
};

struct Matching {
  /// In the order of the checkpoint.
  std::vector<Load> loads;
  /// The registered tensors that an assignment has replaced, and that nothing reads.
  std::vector<at::Tensor> replaced;
  LoadReport report;
};

/// Pairs the checkpoint's keys with the tensors of `part`. If they do not fit as `options` ask,
/// this throws, and names `source`, all faults and what would mend them.
Matching match_weights(const Part& part, const Checkpoint& checkpoint, const LoadOptions& options,
                       const std::filesystem::path& source);

}  // namespace blockgraph::detail
