#pragma once

#include "blockgraph/blocks/train/holdings.h"

// Looks at the gradients of a whole model whose parameters are spread over ranks. Every rank has to
// call these, and gets the same answer. `ranks` may be null.
namespace blockgraph::detail {

/// Scales the gradients so that their norm is at most `max_norm`, and returns the norm that they
/// had. With a `subset`, it looks at the gradients of those tensors alone.
double clip_gradients(const Holdings& holdings, Ranks* ranks, double max_norm,
                      const std::vector<at::Tensor>* subset);
/// Whether no gradient on any rank has an infinity or a NaN.
bool are_gradients_finite(const Holdings& holdings, Ranks* ranks);

}  // namespace blockgraph::detail
