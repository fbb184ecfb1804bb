#pragma once

#include <c10/core/ScalarType.h>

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

  std::optional<bool> fast_kernels() const { return fast_kernels_; }
  /// Sets whether the block's ops run on blockgraph's CPU kernels, in forward and in backward.
  /// Results then equal eager's up to rounding. An explicit false cancels an inherited true, and
  /// `std::nullopt` unsets the flag.
  BlockConfig& fast_kernels(std::optional<bool> on) {
    fast_kernels_ = on;
    return *this;
  }

  std::optional<c10::ScalarType> precision() const { return precision_; }
  /// Sets the dtype in which the block computes. torch::kBFloat16 and torch::kFloat16 turn autocast
  /// on for it, torch::kFloat32 cancels that, and torch::kInt8 is for `optimize_for_inference`.
  /// `std::nullopt` unsets the precision. Throws for any other dtype.
  BlockConfig& precision(std::optional<c10::ScalarType> dtype);

  bool operator==(const BlockConfig&) const = default;

 private:
  std::optional<int> stage_id_;
  std::optional<bool> activation_checkpointing_;
  std::optional<bool> sharded_;
  std::optional<bool> sync_batch_norm_;
  std::optional<bool> fast_kernels_;
  std::optional<c10::ScalarType> precision_;
};

}  // namespace blockgraph
