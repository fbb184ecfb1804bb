#pragma once

#include "blockgraph/blocks/train/buffer_members.h"
#include "blockgraph/blocks/train/holdings.h"
#include "blockgraph/blocks/training_state.h"

// Implements `Pipeline::save` and `Pipeline::load`. Every rank has to call these. `ranks` may be
// null.
namespace blockgraph::detail {

void save_training(const Holdings& holdings, const BufferMembers& members, Ranks* ranks,
                   const std::filesystem::path& folder, const TrainingState& state,
                   const SavedValues& values);
SavedValues load_training(const Holdings& holdings, const BufferMembers& members, Ranks* ranks,
                          const std::filesystem::path& folder, const TrainingState& state);

}  // namespace blockgraph::detail
