#pragma once

#include <unordered_map>

#include "blockgraph/lazy/run/plan.h"
#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// Stands copies in for memory that a run must leave as it is. It copies whole storages, so tensors
/// that overlap still do.
class Sandbox {
 public:
  /// Copies the memory of `tensor` to `device`, unless it has a copy already.
  void protect(const at::Tensor& tensor, at::Device device);
  /// Returns a tensor like `tensor` over the copy of its memory, or `tensor` if there is no copy.
  at::Tensor stand_in(const at::Tensor& tensor) const;

  /// Runs `plan` in the modes of its trace, with all that it writes to protected.
  std::vector<at::Tensor> run(const GraphData& graph, const Plan& plan,
                              std::vector<at::Tensor> sources, const Around& around = {});
  /// Lets `run` write to the memory of `tensor` itself.
  void expose(const at::Tensor& tensor) { copies_.try_emplace(memory_of(tensor)); }

 private:
  static const void* memory_of(const at::Tensor& tensor);

  /// Each is a tensor over the copy, or is undefined for memory that is exposed.
  std::unordered_map<const void*, at::Tensor> copies_;
};

}  // namespace blockgraph::detail
