#pragma once

#include <unordered_set>

#include "blockgraph/lazy/graph/graph_data.h"

// The stretches of a graph that its scopes cover.
namespace blockgraph::detail {

/// Consecutive nodes that ran in one scope, as positions in a list of nodes.
struct BlockCall {
  size_t begin = 0, end = 0;
  const Scope* scope = nullptr;
  /// The call around it, as a position among the calls.
  int parent = kNone;
};

using ConfigSet = std::unordered_set<const BlockConfig*>;

std::vector<NodeId> all_nodes(const GraphData& graph);

/// Whether a block has no forward of its own, so that its items are called one by one.
bool is_container(std::string_view class_name);

/// Every call, each before those inside it.
std::vector<BlockCall> block_calls(const GraphData& graph);

/// The checkpointed calls around an op in the scope `innermost`, the outermost first. An explicit
/// false ends them, and a container's flag goes to each of its items. The blocks in `also` count as
/// flagged.
std::vector<ScopePtr> regions_around(const ScopePtr& innermost, const ConfigSet& also = {});

/// The stretches of `nodes` that those calls cover, each before those inside it.
std::vector<BlockCall> checkpoint_regions(const GraphData& graph, std::span<const NodeId> nodes,
                                          const ConfigSet& also = {});

}  // namespace blockgraph::detail
