#pragma once

#include <functional>
#include <map>

#include "blockgraph/lazy/graph/graph.h"

namespace blockgraph {

/// The values from which some outputs are computed, each once and in the order of first use.
struct Needs {
  std::vector<ValueId> inputs, parameters, buffers, constants;
  /// The nodes that write in place to any of these values before the outputs read them.
  std::vector<NodeId> updates;
};
/// Returns the inputs, parameters, buffers and constants from which `outputs` are computed.
BLOCKGRAPH_API Needs needs_of(const Graph& graph, const std::vector<ValueId>& outputs);

/// Returns the nodes of the block at this path and of the blocks that it calls, in program order.
/// The path may be that of a region, and "" is the root.
BLOCKGRAPH_API std::vector<Node> nodes_in(const Graph& graph, std::string_view block);
/// Returns the nodes of one op, such as "aten::conv2d", in program order.
BLOCKGRAPH_API std::vector<Node> nodes_of(const Graph& graph, std::string_view op);
/// Returns the values that have this role, in program order.
BLOCKGRAPH_API std::vector<Value> values_of(const Graph& graph, Role role);
/// Returns the values that the block makes and that the rest of the graph, or the caller, gets.
/// Throws if no op ran in the block, or if it is a guess which ones did.
BLOCKGRAPH_API std::vector<Value> outputs_of(const Graph& graph, std::string_view block);

/// Counts the nodes of each op.
BLOCKGRAPH_API std::map<std::string, int64_t> count_by_op(const Graph& graph);
/// Counts the nodes of each block. A node counts for its innermost block only.
BLOCKGRAPH_API std::map<std::string, int64_t> count_by_block(const Graph& graph);

/// Calls `visit` with each node and the graph that it is in. With `into_subgraphs`, a node is
/// followed by the nodes of its sub-graph, which lives only as long as those visits.
BLOCKGRAPH_API void walk(const Graph& graph,
                         const std::function<void(const Graph&, const Node&)>& visit,
                         bool into_subgraphs = false);

/// Returns one call of a block as a graph of its own. Its inputs are the activations that the call
/// reads, in the order of first use, and its parameters stay the model's.
BLOCKGRAPH_API Graph extract(const Graph& graph, std::string_view block, int call_number = 0);

/// Returns each checkpoint region under the present config as a graph of its own, with its block's
/// path. An outer region comes before those inside it.
BLOCKGRAPH_API std::vector<std::pair<std::string, Graph>> checkpoint_graphs(const Graph& graph);

}  // namespace blockgraph
