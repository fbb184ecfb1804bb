#pragma once

#include "blockgraph/lazy/inference/inference.h"
#include "blockgraph/lazy/passes/rewriting.h"

// The rewrites of optimize_for_inference, in their order. All are for a graph without grad.
namespace blockgraph::detail {

/// Without grad, and with its weights as literals over the model's own memory. Other state stays
/// the model's, since another entry point may write to it.
Graph freeze(const Graph& graph);
/// Removes what returns its input, and lets ops in place return new tensors where that changes
/// nothing, so that patterns are free of writes.
void purify(Draft& draft);
/// Folds batch norms, and constant scales and shifts, into the layers before them.
void fold_into_layers(Draft& draft);

/// The literal that `value` is, or an undefined tensor.
inline at::Tensor literal_of(const Draft& draft, ValueId value) {
  return value != kNoValue && draft[value].source.literal && !is_written(draft, value)
             ? draft[value].source.kept
             : at::Tensor();
}
/// kNoValue for None.
inline ValueId tensor_argument(const NodeData& node, size_t position) {
  return node.arguments[position].values.empty() ? kNoValue : node.arguments[position].values[0];
}
/// The one node that uses `value`, once, if nothing writes to it.
inline std::optional<NodeId> sole_reader(const Draft& draft, ValueId value) {
  if (draft.uses(value) != 1 || draft.is_output(value) || is_written(draft, value))
    return std::nullopt;
  return draft.readers(value)[0];
}

}  // namespace blockgraph::detail
