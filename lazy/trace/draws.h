#pragma once

#include <ATen/core/Generator.h>

#include <optional>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Advances a CPU generator by `count` words.
void skip_draws(at::Generator generator, uint64_t count);

/// A point in a generator's stream: `skip` words past `state`.
struct StreamPosition {
  at::Generator generator;
  at::Tensor state;
  uint64_t skip = 0;
  /// The words that the op which starts here takes, if known.
  std::optional<uint64_t> draws;

  /// Moves the generator here.
  void seek() const;
};

/// Where each random op of a deferred construction would have found its generator. The draws are
/// counted and not made, so the generators themselves lag until `settle`.
class DrawLog {
 public:
  void add(NodeId node, const at::Generator& generator, std::optional<uint64_t> draws);
  /// Moves the generators to where the ops so far would have left them.
  void settle();
  /// Forgets the lag of a generator that has been moved past an op of unknown draws.
  void restart(const at::Generator& generator);

  const StreamPosition* find(NodeId node) const;
  std::vector<at::Generator> generators() const;

 private:
  struct Stream {
    StreamPosition next;
    /// The generator's actual state. Any other means that the constructor has reseeded it.
    at::Tensor parked;
  };

  std::vector<Stream> streams_;
  std::unordered_map<NodeId, StreamPosition> positions_;
};

}  // namespace blockgraph::detail
