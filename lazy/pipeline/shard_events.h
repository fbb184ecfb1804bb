#pragma once

#include <deque>

#include "blockgraph/lazy/graph/block_calls.h"

// When a stage fetches each sharded parameter and lets go of it. A step carries this out, and the
// prediction of memory plays it through.
namespace blockgraph::detail {

/// The stretch of a stage's nodes, by their positions in it, for which a parameter has to be whole.
struct ParameterUse {
  ValueId value = kNoValue;
  size_t first = 0, last = 0;
  /// That stretch in backward, which has the whole of any checkpointed region that it touches.
  size_t backward_first = 0, backward_last = 0;
};

/// Returns the uses of the parameters for which `counts` holds, by their first node.
std::vector<ParameterUse> parameter_uses(const GraphData& graph, std::span<const NodeId> nodes,
                                         c10::function_ref<bool(ValueId)> counts,
                                         const ConfigSet& checkpointed = {});

/// Parameters are fetched this many bytes ahead of their use, and at least one parameter ahead. As
/// many bytes of gradients may be on their way.
inline constexpr int64_t kShardWindowBytes = 6 << 20;

enum class ShardPass : uint8_t {
  kForward,
  kBackward,
  /// These are the two parts into which zero-bubble splits backward.
  kInputBackward,
  kWeightBackward
};

struct ShardEvent {
  enum class Kind : uint8_t { kRetire, kFetch, kAwait };
  /// The number of nodes that the pass has been through by then.
  size_t time;
  Kind kind;
  /// The parameter's position among the uses.
  size_t item;
  auto operator<=>(const ShardEvent&) const = default;
};

/// Returns the events of one pass over a stage with this many nodes, in their order.
std::deque<ShardEvent> shard_events(const GraphData& graph, std::span<const ParameterUse> uses,
                                    size_t nodes, ShardPass pass);

}  // namespace blockgraph::detail
