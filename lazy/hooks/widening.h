#pragma once

#include "blockgraph/lazy/graph/arguments.h"

namespace blockgraph::detail {

bool has_float32(const Stack& stack);

/// Has `run` run an op in float32, with a copy of each 16-bit tensor that the op only reads. An op
/// that writes to such a tensor or returns a view of it keeps its dtype, since a copy would lose
/// the writes.
void run_widened(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> run);

}  // namespace blockgraph::detail
