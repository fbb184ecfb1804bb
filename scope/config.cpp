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

BlockConfig& BlockConfig::precision(std::optional<c10::ScalarType> dtype) {
  if (dtype && detail::precision_name(*dtype).empty()) {
    detail::fail(
        "precision: a block cannot compute in {}. Take torch::kFloat32, kBFloat16, kFloat16 or "
        "kInt8.",
        c10::toString(*dtype));
  }
  precision_ = dtype;
  return *this;
}

}  // namespace blockgraph
