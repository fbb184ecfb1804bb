#pragma once

#include "blockgraph/blocks/train/holdings.h"

namespace blockgraph::detail {

/// Does what `Pipeline::gather` does, and returns what undoes it when it is destroyed. Every rank
/// has to call this. `ranks` and `filter` may be null. With a `device`, all is gathered there.
std::shared_ptr<void> gather_model(const Holdings& holdings, Ranks* ranks,
                                   std::optional<at::Device> device,
                                   const std::function<bool(const Block&)>& filter);

}  // namespace blockgraph::detail
