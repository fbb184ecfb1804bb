#pragma once

#include <nlohmann/json.hpp>

#include "blockgraph/blocks/exported/routine.h"

namespace blockgraph::detail::inline exported {

/// Returns an instruction, still without operands, for a node's target such as
/// "torch.ops.aten.add.Tensor". Returns nothing if that is unknown here.
std::optional<Instruction> instruction_for(std::string_view target);

/// Throws unless all ops of `graph` and of the graphs inside it are known, and only compute. The
/// error names all the others. It also throws for graphs that are nested too deeply.
void require_runnable_targets(const nlohmann::json& graph);

}  // namespace blockgraph::detail::inline exported
