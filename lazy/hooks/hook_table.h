#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "blockgraph/scope/placement/placer.h"

namespace blockgraph::detail {

/// What a hook can learn of the call at whose border it runs.
struct HookFacts {
  int number = 0;
  size_t index = 0;
  /// The inputs that the call has read so far, after its pre-hooks.
  std::span<const at::Tensor> inputs;
  bool has_lost_inputs = false;
};

using Hook = std::function<at::Tensor(const HookFacts&, at::Tensor)>;

/// The hooks of one module, in the order of registration.
struct BlockHooks {
  std::vector<std::shared_ptr<const Hook>> before, after;

  bool empty() const { return before.empty() && after.empty(); }
};

/// What acts at the borders of a model's blocks at one moment: their hooks, and their precisions.
/// Its vectors are parallel to the outline's blocks.
struct HookTable {
  /// Whether `block` or a block below it has hooks, or another precision than its parent.
  bool has_any_in(const Outline& outline, int block) const {
    return acting_before[outline.blocks[block].end] > acting_before[block];
  }
  bool mixes_precisions() const { return !precisions.empty(); }

  std::vector<BlockHooks> hooks;
  /// For each block and for the end, how many earlier blocks have hooks or such a precision.
  std::vector<int> acting_before;
  /// Each block's own or inherited precision. It is empty if all have the root's.
  std::vector<std::optional<at::ScalarType>> precisions;
  /// The memory of each module's own members.
  std::vector<std::vector<std::span<uintptr_t>>> members;
  /// The first block of each module, by the config that its paths share.
  std::unordered_map<const BlockConfig*, int> blocks;

  /// The digests of calls whose borders have been confirmed.
  mutable std::unordered_set<uint64_t> confirmed;
  mutable std::mutex mutex;
};

}  // namespace blockgraph::detail
