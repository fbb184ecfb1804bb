#pragma once

#include <optional>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// The settings of one block. A setting that is unset is inherited from the scope in which the
/// block is called.
class BLOCKGRAPH_API BlockConfig {
 public:
  static constexpr int kMaxStages = 65536;

  std::optional<int> stage_id() const { return stage_id_; }
  /// Puts the block in a pipeline stage, or unsets the stage with `std::nullopt`. Throws unless 0
  /// <= id < kMaxStages.
  BlockConfig& stage_id(std::optional<int> id);

  std::optional<bool> activation_checkpointing() const { return activation_checkpointing_; }
  /// Sets whether backward recomputes the block's activations instead of keeping them. An explicit
  /// false cancels an inherited true, and `std::nullopt` unsets the flag.
  BlockConfig& activation_checkpointing(std::optional<bool> on) {
    activation_checkpointing_ = on;
    return *this;
  }

  std::optional<bool> sharded() const { return sharded_; }
  /// Sets whether a pipeline spreads the block's parameters over its replicas. An explicit false
  /// cancels an inherited true, and `std::nullopt` unsets the flag.
  BlockConfig& sharded(std::optional<bool> on) {
    sharded_ = on;
    return *this;
  }

  std::optional<bool> sync_batch_norm() const { return sync_batch_norm_; }
  /// Sets whether the block's batch norms take their statistics over all replicas of a pipeline. An
  /// explicit false cancels an inherited true, and `std::nullopt` unsets the flag.
  BlockConfig& sync_batch_norm(std::optional<bool> on) {
    sync_batch_norm_ = on;
    return *this;
  }

  bool operator==(const BlockConfig&) const = default;

 private:
  std::optional<int> stage_id_;
  std::optional<bool> activation_checkpointing_;
  std::optional<bool> sharded_;
  std::optional<bool> sync_batch_norm_;
};

}  // namespace blockgraph
