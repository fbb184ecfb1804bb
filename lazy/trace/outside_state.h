#pragma once

#include <ATen/core/MT19937RNGEngine.h>

#include "blockgraph/lazy/graph/graph_data.h"

// State outside the graph that forward can reach without an op.
namespace blockgraph::detail {

/// What autograd keeps on a tensor, and forward can set.
class AutogradFlags {
 public:
  AutogradFlags() = default;
  explicit AutogradFlags(const at::Tensor& tensor);

  /// Unset for a tensor with a history.
  std::optional<bool> requires_grad() const { return requires_grad_; }
  /// Counts the one that retain_grad adds.
  bool has_more_hooks(const at::Tensor& tensor) const;
  void restore(const at::Tensor& tensor) const;

 private:
  std::optional<bool> requires_grad_;
  size_t hooks_ = 0;
  bool retains_grad_ = false;
};

/// Notices manual_seed in forward. Other threads may draw meanwhile, but a draw never leaves the
/// engine at its very start.
class SeedWatch {
 public:
  SeedWatch();
  SeedWatch(const SeedWatch&) = delete;
  SeedWatch& operator=(const SeedWatch&) = delete;
  ~SeedWatch();

  bool undo_reseeding() const;

 private:
  at::mt19937 before_;
};

/// The first node that draws from a generator which only the graph still holds.
std::optional<NodeId> find_local_generator(const GraphData& graph);

}  // namespace blockgraph::detail
