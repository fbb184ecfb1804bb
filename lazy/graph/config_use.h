#pragma once

#include "blockgraph/lazy/graph/block_calls.h"

// How a graph depends on the blocks' config, which may change after tracing.
namespace blockgraph::detail {

/// The configs that bear on a graph, as they were. The graph must outlive it.
class ConfigWatch {
 public:
  explicit ConfigWatch(const GraphData& graph);
  bool has_changed() const;

 private:
  std::vector<std::pair<const BlockConfig*, BlockConfig>> configs_;
};

/// These throw if an op's block is a guess among blocks that differ in that setting.
void check_guessed_checkpoints(const GraphData& graph);
void check_guessed_stages(const GraphData& graph, std::span<const int> stages);

/// Throws if a guess leaves open whether an op is in the block at this path.
void check_guessed_border(const GraphData& graph, std::string_view block,
                          std::string_view operation);

/// The blocks that some guess may be in and may be outside of.
ConfigSet blocks_with_unsure_borders(const GraphData& graph);

}  // namespace blockgraph::detail
