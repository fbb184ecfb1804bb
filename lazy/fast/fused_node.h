#pragma once

#include <functional>

#include "blockgraph/lazy/tensor/history.h"

namespace blockgraph::detail {

/// The backward of several of libtorch's ops as one node of autograd's graph.
struct FusedBackward {
  using Tensors = std::vector<at::Tensor>;

  const char* name = nullptr;
  /// Returns the inputs' gradients from those of the outputs, of which some may be undefined. It
  /// gets the inputs and then the other saved tensors. In a graph's last backward, the node has let
  /// go of those.
  std::function<Tensors(const Tensors& saved, const Tensors& gradients)> backward;
  /// Computes the outputs with libtorch's own ops, through which a gradient of a gradient goes.
  std::function<Tensors(const Tensors& saved)> reference;

  /// Whether a fused op can read `tensor`, which must have no forward gradient.
  static bool can_take(const at::Tensor& tensor);
  /// Makes this the history of the `outputs`, if any input requires grad. An input may be
  /// undefined.
  void attach(const Tensors& inputs, const Tensors& others, const Tensors& outputs) &&;
};

}  // namespace blockgraph::detail
