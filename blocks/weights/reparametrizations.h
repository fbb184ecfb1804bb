#pragma once

#include <optional>

#include "blockgraph/blocks/weights/safetensors.h"

namespace blockgraph::detail {

/// A weight that a checkpoint has only as the tensors from which PyTorch computes it in forward.
struct Reparametrization {
  enum class Kind : uint8_t { kWeightNorm, kSpectralNorm, kPruning };

  Kind kind = Kind::kWeightNorm;
  /// The key that the weight of a plain layer would have.
  std::string key;
  /// A weight norm has v and g, a spectral norm has the original, u and v, and pruning has the
  /// original and the mask. The first part has the weight's shape.
  std::vector<const StoredTensor*> parts;
};

/// Returns "fc.weight" for a key such as "fc.weight_g", "fc.weight_orig" or
/// "fc.parametrizations.weight.original", and nothing for a key that no reparametrization makes.
std::optional<std::string> weight_behind(std::string_view key);

/// Finds the weights that `tensors` lack, but for which they have exactly the parts of one kind,
/// with shapes that agree.
std::vector<Reparametrization> find_reparametrizations(
    std::span<const StoredTensor* const> tensors);

/// Returns the weight that PyTorch computes in eval mode for a model of that `dtype`. Where shapes
/// do not tell the axis of a spectral norm, `usual_axis` is taken, unless the data contradict it.
at::Tensor compute_weight(const Reparametrization& weight, const Checkpoint& checkpoint,
                          at::ScalarType dtype, int64_t usual_axis);

}  // namespace blockgraph::detail
