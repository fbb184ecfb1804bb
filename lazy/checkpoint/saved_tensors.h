#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <optional>
#include <span>
#include <vector>

#include "blockgraph/lazy/tensor/history.h"

// What one op leaves in autograd's graph. libtorch's C++ engine has no hook for that.
namespace blockgraph::detail {

/// Made just before an op runs, on its thread.
class AutogradMark {
 public:
  /// The nodes that the op made, the earliest first.
  std::vector<AutogradNode> nodes_since(std::span<const at::Tensor> inputs,
                                        std::span<const at::Tensor> outputs) const;

 private:
  uint64_t first_ = at::sequence_number::peek();
};

struct SavedTensor {
  torch::autograd::SavedVariable* variable = nullptr;
  at::Tensor tensor;
  /// The position among the op's inputs and then outputs of one that shares its memory. Without,
  /// only the op's insides know the tensor, as with a dropout's mask.
  std::optional<size_t> operand;
};

/// The strided tensors that `nodes` saved. Leaves out those of a node that does
/// not list them.
std::vector<SavedTensor> saved_tensors(std::span<const AutogradNode> nodes,
                                       std::span<const at::Tensor> inputs,
                                       std::span<const at::Tensor> outputs,
                                       bool with_scalars = false);

}  // namespace blockgraph::detail
