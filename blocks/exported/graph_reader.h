#pragma once

#include <nlohmann/json.hpp>

#include "blockgraph/blocks/exported/fixed_mode.h"
#include "blockgraph/blocks/exported/module_calls.h"
#include "blockgraph/blocks/exported/routine.h"

namespace blockgraph::detail::inline exported {

/// What the graphs of one program share while they are read.
struct GraphContext {
  /// It is told of each node's calls.
  ModuleCalls& calls;
  /// It is shown each op.
  FixedMode& mode;
  /// The device of the program's first tensor input at the export.
  std::optional<at::Device> input_device;
};

/// Returns the routine for a graph whose targets are all known. Throws, with the node's op and
/// line, if an argument does not fit.
Routine read_graph(const nlohmann::json& graph, const GraphContext& context);

}  // namespace blockgraph::detail::inline exported
