#pragma once

#include "blockgraph/blocks/block.h"

namespace blockgraph::detail {

/// cuDNN wants all weights of a recurrent layer in one buffer, and otherwise copies them there on
/// every call. This does for the layers of `block`'s model what their `to` does after a move.
void flatten_recurrent_weights(const Block& block);

}  // namespace blockgraph::detail
