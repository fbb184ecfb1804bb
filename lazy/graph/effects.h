#pragma once

#include "blockgraph/lazy/graph/arguments.h"

namespace blockgraph::detail {

/// What the kernels under one outermost op would have done.
struct Effects {
  /// The tensors whose data or shape changed.
  std::vector<at::Tensor> written;
  bool random = false;
  /// The 32-bit words drawn from the CPU generator; nullopt where that is not known.
  std::optional<uint64_t> draws = 0;
};

/// Adds what the real kernel of `op` would write and draw.
void note_effects(const c10::OperatorHandle& op, const Stack& arguments, Effects& effects);

}  // namespace blockgraph::detail
