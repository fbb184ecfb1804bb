#pragma once

#include "blockgraph/blocks/tree.h"
#include "blockgraph/lazy/graph/block_calls.h"

namespace blockgraph::detail {

/// Lets a planner try out settings. On destruction it restores the config of every block, unless
/// `keep` has been called.
class ConfigChange {
 public:
  explicit ConfigChange(const Block& root) {
    for (const BlockData& block : Tree::of(root).blocks) {
      BlockConfig* config = block.identity->config.get();
      before_.try_emplace(config, config, *config);
      if (block.type == BlockType::kModule) modules_.insert(config);
    }
  }
  ConfigChange(const ConfigChange&) = delete;
  ConfigChange& operator=(const ConfigChange&) = delete;
  ~ConfigChange() {
    for (const auto& [key, entry] : before_) *entry.first = entry.second;
  }

  /// Returns the configs of the blocks that are modules.
  const ConfigSet& modules() const { return modules_; }
  /// Returns the writable config of the block that `scope` is a call of.
  BlockConfig& of(const Scope& scope) const { return *before_.at(&scope.config()).first; }
  void for_each(c10::function_ref<void(BlockConfig&)> change) const {
    for (const auto& [key, entry] : before_) change(*entry.first);
  }
  /// Unsets every flag for checkpointing but an explicit false.
  void clear_checkpoints() const {
    for_each([](BlockConfig& config) {
      if (config.activation_checkpointing() == true) config.activation_checkpointing(std::nullopt);
    });
  }
  /// Gives the listed blocks these stages, and unsets the stage of every other block.
  void set_stages(std::span<const std::pair<const Scope*, int>> stages) const {
    for_each([](BlockConfig& config) { config.stage_id(std::nullopt); });
    for (const auto& [block, stage] : stages) of(*block).stage_id(stage);
  }
  void keep() { before_.clear(); }

 private:
  std::unordered_map<const BlockConfig*, std::pair<BlockConfig*, BlockConfig>> before_;
  ConfigSet modules_;
};

}  // namespace blockgraph::detail
