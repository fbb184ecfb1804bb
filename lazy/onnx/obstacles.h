#pragma once

#include "blockgraph/lazy/onnx/constants.h"

namespace blockgraph::detail::lowering {

/// Collects why nodes cannot be exported.
class Obstacles {
 public:
  /// `cause` continues the name of the node's op.
  void add(const NodeData& node, std::string_view cause);
  /// Throws one error that lists every cause with its blocks and lines.
  void throw_if_any() const;

 private:
  std::vector<std::string> order_;
  std::unordered_map<std::string, std::vector<std::string>> sites_;
};

/// Throws Unsupported if the graph holds at this node only for the values that it was traced with.
/// With `will_assume_sizes`, a node passes whose sizes a trace without values would assume.
void require_no_values(const GraphData& graph, NodeId id, const Constants& constants,
                       bool will_assume_sizes);

}  // namespace blockgraph::detail::lowering
