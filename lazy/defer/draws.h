#pragma once

#include <ATen/core/Generator.h>

#include <optional>
#include <unordered_map>

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Advances a CPU generator by `count` words.
void skip_draws(const at::Generator& generator, uint64_t count);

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
/// counted and not made. Until `settle`, a generator is parked in a state that names its true
/// position, so that the constructor can save, restore and clone it.
class DrawLog {
 public:
  DrawLog();

  /// For unknown `draws`, the caller then runs the op from its position.
  void add(NodeId node, const at::Generator& generator, std::optional<uint64_t> draws);
  /// Moves the generators to where the ops so far would have left them.
  void settle();
  void settle(const at::Generator& generator);
  /// Whether a parked generator has been drawn from without an op, which gave a wrong number.
  bool was_bypassed() const { return bypassed_; }

  const StreamPosition* find(NodeId node) const;
  const std::vector<at::Generator>& generators() const { return generators_; }

 private:
  std::optional<StreamPosition> parked_position(const at::Generator& generator);

  uint32_t number_;
  bool bypassed_ = false;
  std::vector<at::Generator> generators_;
  std::vector<StreamPosition> parked_;
  std::unordered_map<NodeId, StreamPosition> positions_;
};

}  // namespace blockgraph::detail
