#pragma once

#include <functional>
#include <map>

#include "blockgraph/lazy/graph/graph.h"

// Lists are in program order. A block's path may be that of a region; "" is the root.
namespace blockgraph {

/// What some outputs take, each once and in the order of first use.
struct Needs {
  std::vector<ValueId> inputs, parameters, buffers, constants;
  /// The writes to any of those that the outputs see.
  std::vector<NodeId> updates;
};
BLOCKGRAPH_API Needs needs_of(const Graph& graph, const std::vector<ValueId>& outputs);

/// Those of the block and of the blocks that it calls.
BLOCKGRAPH_API std::vector<Node> nodes_in(const Graph& graph, std::string_view block);
/// `op` is such as "aten::conv2d".
BLOCKGRAPH_API std::vector<Node> nodes_of(const Graph& graph, std::string_view op);
BLOCKGRAPH_API std::vector<Value> values_of(const Graph& graph, Role role);
/// What the block makes and the rest of the graph, or the caller, gets. Throws if it has no op.
BLOCKGRAPH_API std::vector<Value> outputs_of(const Graph& graph, std::string_view block);

BLOCKGRAPH_API std::map<std::string, int64_t> count_by_op(const Graph& graph);
/// By the innermost block alone.
BLOCKGRAPH_API std::map<std::string, int64_t> count_by_block(const Graph& graph);

/// Visits each node with the graph that it is in, and with `into_subgraphs` right after it those of
/// its sub-graph, which lives as long as that visit.
BLOCKGRAPH_API void walk(const Graph& graph,
                         const std::function<void(const Graph&, const Node&)>& visit,
                         bool into_subgraphs = false);

/// One call of a block as a graph of its own. Its inputs are the activations that the call reads,
/// in the order of first use, and its parameters stay the model's.
BLOCKGRAPH_API Graph extract(const Graph& graph, std::string_view block, int call_number = 0);

/// The same for each checkpoint region under the present config, with the block's path, the outer
/// before the inner.
BLOCKGRAPH_API std::vector<std::pair<std::string, Graph>> checkpoint_graphs(const Graph& graph);

}  // namespace blockgraph
