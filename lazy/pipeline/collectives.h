#pragma once

#include "blockgraph/lazy/pipeline/link.h"

// Collectives among the ranks that are the same worker of each replica. They are made of sends and
// receives, so any c10d backend serves without a process group for each worker. Each sum is taken
// by one rank in a fixed order, so that all replicas get the same bits. All tensors are contiguous.
namespace blockgraph::detail {

/// Returns a vector cut into a part for each replica.
std::vector<at::Tensor> even_parts(const Link& link, const at::Tensor& vector);

/// Starts to give every replica the part that each other has filled.
Link::Swap start_all_gather(Link& link, const std::vector<at::Tensor>& parts);

/// Sums each of `parts` over the replicas, on the replica that it belongs to.
class ReduceScatter {
 public:
  ReduceScatter(Link& link, const std::vector<at::Tensor>& parts);
  /// Adds the others' contributions to this replica's part, and returns that.
  at::Tensor finish() &&;

 private:
  Link* link_;
  at::Tensor own_;
  std::vector<at::Tensor> others_;
  Link::Swap swap_;
};

/// Sums a vector over the replicas, in place.
void all_reduce(Link& link, const at::Tensor& vector);

/// Gives these tensors, which may have any strides, the values that they have on replica 0.
void broadcast(Link& link, std::span<const at::Tensor> tensors);

}  // namespace blockgraph::detail
