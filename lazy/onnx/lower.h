#pragma once

#include "blockgraph/lazy/onnx/rules.h"

namespace blockgraph::detail::lowering {

/// What a graph takes and gives as a file.
struct Interface {
  struct Port {
    std::string name;
    /// An input without a value is an integer: the named dimension at position `dim`.
    ValueId value = kNoValue;
    size_t dim = 0;
  };
  /// One place at which a named dimension is the size of an input.
  struct Use {
    size_t dim = 0;
    ValueId value = kNoValue;
    size_t axis = 0;
  };

  /// An output gives the contents that its value has when the graph has run.
  std::vector<Port> inputs, outputs;
  std::vector<Use> uses;
  /// See `find_settled`.
  std::map<ValueId, at::Tensor> settled;
};

/// Translates a graph to ONNX, where no tensor ever changes. Throws one error that lists every op
/// which cannot be exported, with its block and line.
OnnxModel lower(const SymbolicGraph& graph, const Interface& interface, const UserRules& rules,
                int64_t opset);

/// Throws that error, if there is any such op, for a graph that is not going to be exported. Sizes
/// that depend on values pass wherever a trace could assume them.
void report_obstacles(const GraphData& graph, const UserRules& rules, int64_t opset);

}  // namespace blockgraph::detail::lowering
