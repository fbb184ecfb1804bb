#pragma once

#include "blockgraph/blocks/block.h"

namespace blockgraph::detail {

/// Calls `flatten_parameters` on each recurrent layer of the model that `block` is in, as the
/// layer's own `to` does after a move. cuDNN wants a layer's weights in one buffer, and otherwise
/// copies them there on every call.
void flatten_recurrent_weights(const Block& block);

}  // namespace blockgraph::detail
