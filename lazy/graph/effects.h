#pragma once

#include "blockgraph/lazy/shapes/dispatch.h"

namespace blockgraph::detail {

inline bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

/// Adds what the real kernel of `op` would write and draw.
void note_effects(const c10::OperatorHandle& op, const Stack& arguments, Effects& effects);

}  // namespace blockgraph::detail
