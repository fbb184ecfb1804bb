#pragma once

#include "blockgraph/blocks/train/holdings.h"

namespace blockgraph::detail {

/// Implements `Pipeline::gather`. Destroying the result spreads the model out again. Every rank has
/// to call this. `ranks` and `filter` may be null. With a `device`, the tensors are gathered there.
std::shared_ptr<void> gather_model(const Holdings& holdings, Ranks* ranks,
                                   std::optional<at::Device> device,
                                   const std::function<bool(const Block&)>& filter);

}  // namespace blockgraph::detail
