#pragma once

#include "blockgraph/lazy/graph/arguments.h"
#include "blockgraph/lazy/graph/effects.h"

namespace blockgraph::detail {

/// Whether libtorch computes `op` by calling other ops, above autograd.
bool decomposes(const c10::OperatorHandle& op);

/// Stands in for the kernel of `op`: replaces the arguments with lazy results. Throws NeedsData if
/// the results or their shapes depend on values.
void infer(const c10::OperatorHandle& op, Stack& stack, Effects& effects);

/// Does the same for the ops that would never get to the lower key: factories, and composites that
/// have a rule because they reach for data. False for all others.
bool infer_from_above(const c10::OperatorHandle& op, Stack& stack, Effects& effects);

}  // namespace blockgraph::detail
