#pragma once

#include <optional>

#include "blockgraph/scope/api.h"

namespace blockgraph {

/// A block's own settings. What is unset is inherited from the scope in force at the call.
class BLOCKGRAPH_API BlockConfig {
 public:
  static constexpr int kMaxStages = 65536;

  std::optional<int> stage_id() const { return stage_id_; }
  /// `std::nullopt` unsets. Throws unless 0 <= id < kMaxStages.
  BlockConfig& stage_id(std::optional<int> id);

  std::optional<bool> activation_checkpointing() const { return activation_checkpointing_; }
  /// An explicit false cancels an inherited true; `std::nullopt` unsets.
  BlockConfig& activation_checkpointing(std::optional<bool> on) {
    activation_checkpointing_ = on;
    return *this;
  }

  bool operator==(const BlockConfig&) const = default;

 private:
  std::optional<int> stage_id_;
  std::optional<bool> activation_checkpointing_;
};

}  // namespace blockgraph
