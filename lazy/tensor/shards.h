#pragma once

#include <algorithm>
#include <unordered_map>

#include "blockgraph/lazy/tensor/lazy_storage.h"

// A sharded parameter is lazy in the model, so that forward still sees its whole shape. Its storage
// holds this replica's rows of it.
namespace blockgraph::detail {

/// Which of the equal parts of a tensor's rows a replica holds. The last parts may be shorter or
/// empty.
struct ShardLayout {
  int replica = 0, replicas = 1;

  /// Returns the first of a replica's rows, among `rows`. For `replicas` it returns their end.
  int64_t first_row(int64_t rows, int of) const {
    return std::min(rows, (rows + replicas - 1) / replicas * of);
  }
  at::Tensor rows_of(const at::Tensor& whole, int of) const {
    return whole.slice(0, first_row(whole.size(0), of), first_row(whole.size(0), of + 1));
  }
  bool operator==(const ShardLayout&) const = default;
};

struct Shards {
  struct Leaf {
    /// What an optimizer trains. It is lazy while the parameter is deferred.
    at::Tensor tensor;
    /// The `requires_grad` that it and the parameter last had in common.
    bool trained = false;
  };

  ShardLayout layout;
  /// One for each parameter over the storage. Tied ones share their memory.
  std::unordered_map<const at::TensorImpl*, Leaf> leaves;
};

/// Returns null unless the parameter is sharded, or is to be once it has data.
inline Shards* shards_of(const at::Tensor& parameter) {
  const LazyState* state = lazy_state(parameter);
  return state != nullptr ? state->shards.get() : nullptr;
}

/// Returns this replica's shard of a parameter that has one, and otherwise the parameter.
inline at::Tensor held_part_of(const at::Tensor& parameter) {
  const Shards* shards = shards_of(parameter);
  if (shards == nullptr) return parameter;
  const auto leaf = shards->leaves.find(parameter.unsafeGetTensorImpl());
  return leaf != shards->leaves.end() ? leaf->second.tensor : parameter;
}

}  // namespace blockgraph::detail
