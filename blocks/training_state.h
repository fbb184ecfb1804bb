#pragma once

#include "blockgraph/blocks/holdings.h"
#include "blockgraph/blocks/pipeline.h"

// Does what `Pipeline::save` and `Pipeline::load` do. Every rank has to call these. `link` may be
// null.
namespace blockgraph::detail {

void save_training(const Holdings& holdings, Link* link, const std::filesystem::path& folder,
                   const torch::optim::Optimizer& optimizer, const SavedValues& values);
SavedValues load_training(const Holdings& holdings, Link* link, const std::filesystem::path& folder,
                          torch::optim::Optimizer& optimizer);

}  // namespace blockgraph::detail
