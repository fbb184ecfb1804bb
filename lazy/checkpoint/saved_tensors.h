#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>
#include <span>
#include <vector>

#include "blockgraph/lazy/tensor/history.h"

// Finds the nodes and the saved tensors that one op adds to autograd's graph, since libtorch's C++
// API has no hook that reports them.
namespace blockgraph::detail {

/// Notes autograd's sequence number, by which the nodes of the next op can be told from older ones.
/// It must be made just before the op runs, on the same thread.
class AutogradMark {
 public:
  /// Returns the nodes that the op with these inputs and outputs has made, the earliest first.
  std::vector<AutogradNode> nodes_since(std::span<const at::Tensor> inputs,
                                        std::span<const at::Tensor> outputs) const;

 private:
  uint64_t first_ = at::sequence_number::peek();
};

struct SavedTensor {
  torch::autograd::SavedVariable* variable = nullptr;
  at::Tensor tensor;
  /// The position, among the op's inputs followed by its outputs, of one that shares this tensor's
  /// memory. It is empty for a tensor that exists only inside the op, such as a dropout's mask.
  std::optional<size_t> operand;
};

/// Returns the strided tensors that `nodes` saved. Those of at most one element are left out unless
/// `with_scalars` is set. A node that cannot list its tensors is skipped, with a warning.
std::vector<SavedTensor> saved_tensors(std::span<const AutogradNode> nodes,
                                       std::span<const at::Tensor> inputs,
                                       std::span<const at::Tensor> outputs,
                                       bool with_scalars = false);

}  // namespace blockgraph::detail
