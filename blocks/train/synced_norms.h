#pragma once

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/graph/arguments.h"

namespace blockgraph::detail {

/// Says which calls of aten::batch_norm share their statistics across the replicas, under the
/// config as it is. A call is known by the tensors that it is given.
class SyncedNorms {
 public:
  /// Describes a model in which no norm shares its statistics.
  SyncedNorms() = default;
  explicit SyncedNorms(const Tree& tree);
  bool operator==(const SyncedNorms&) const = default;

  /// Returns a digest of the setting, which is 0 if it is on nowhere.
  uint64_t digest() const { return digest_; }
  /// For an op that shares its statistics, returns the number by which the replicas know it.
  std::optional<int64_t> id_of(const c10::OperatorHandle& op, const Stack& arguments) const;
  /// Returns `graph` with `synced_batch_norm` in place of each call that shares its statistics.
  Graph applied_to(const Graph& graph) const;

 private:
  std::optional<int64_t> id_of(const at::Tensor& weight, const at::Tensor& running_mean) const;

  uint64_t digest_ = 0;
  /// For each of the model's tensors, the number of its module if that shares its statistics.
  std::unordered_map<const at::TensorImpl*, std::optional<int64_t>> ids_;
  /// The setting for a norm without tensors, or nullopt if such norms differ in it.
  std::optional<bool> tensorless_ = false;
};

}  // namespace blockgraph::detail
