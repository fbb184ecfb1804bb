#include "blockgraph/scope/config.h"

#include "blockgraph/scope/text.h"

namespace blockgraph {

BlockConfig& BlockConfig::stage_id(std::optional<int> id) {
  if (id && (*id < 0 || *id >= kMaxStages)) {
    detail::fail("stage_id: {} is out of range; stages count from 0 to {}.", *id, kMaxStages - 1);
  }
  stage_id_ = id;
  return *this;
}

}  // namespace blockgraph
