#pragma once

#include "blockgraph/blocks/weights.h"
#include "blockgraph/blocks/weights/reparametrizations.h"
#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// One stored tensor, and the block that its key names.
struct StoredWeight {
  const StoredTensor* stored = nullptr;
  bool transpose = false;
  int block = 0;
  /// The weight's key within its state dict, including a wrapper's name such as "module.".
  std::string key;
  /// Says how to compute the weight, if the file has only its parts. `stored` is then the first
  /// part.
  std::optional<Reparametrization> reparametrization;
  /// The axis that PyTorch takes for the outputs of the block's layer.
  int64_t output_axis = 0;
};

/// A tensor of the model, and what the checkpoint has for it.
struct Load {
  StoredWeight source;
  /// What the checkpoint has for the blocks that are tied to the target. Their values must equal
  /// those of `source`.
  std::vector<StoredWeight> tied;
  at::Tensor target;
};

/// The result of pairing a checkpoint's keys with a model's tensors.
struct Matching {
  /// The tensors to load, in the order of the checkpoint.
  std::vector<Load> loads;
  /// The registered tensors that an assignment has replaced, and that nothing reads.
  std::vector<at::Tensor> replaced;
  /// The counters of batch norms that a file from before PyTorch 0.4.1 lacks. They keep the value
  /// that the constructor gave them, as they do in Python, and so do buffers that are not
  /// persistent.
  std::vector<at::Tensor> kept;
  /// What the keys in the state dict have before the part that `map_key` sees, such as "module.".
  std::string key_start;
  LoadReport report;
};

struct BlockData;
/// Whether a state dict has this parameter or buffer. Only a model from Python has any other.
bool is_persistent(const BlockData& block);

/// Pairs the checkpoint's keys with the tensors of `part`. If they do not fit as `options` ask,
/// this throws, and names `source`, all faults and what would mend them.
Matching match_weights(const Part& part, const Checkpoint& checkpoint, const LoadOptions& options,
                       const std::filesystem::path& source);

}  // namespace blockgraph::detail
