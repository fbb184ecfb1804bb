#pragma once

#include "blockgraph/blocks/holdings.h"

// Looks at the gradients of a whole model whose parameters are spread over ranks. Every rank has to
// call these, and gets the same answer. `link` may be null.
namespace blockgraph::detail {

/// Scales the gradients so that their norm is at most `max_norm`, and returns the norm that they
/// had.
double clip_gradients(const Holdings& holdings, Link* link, double max_norm);
bool are_gradients_finite(const Holdings& holdings, Link* link);

}  // namespace blockgraph::detail
