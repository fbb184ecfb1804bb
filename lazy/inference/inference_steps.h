#pragma once

#include "blockgraph/lazy/passes/rewriting.h"

// The rewrites of optimize_for_inference, in their order. All are for a graph without grad.
namespace blockgraph::detail {

/// Without grad, and with the tensors that it only reads as literals over the model's own memory.
Graph freeze(const Graph& graph);
/// Removes what returns its input, and lets ops in place return new tensors where that changes
/// nothing, so that patterns are free of writes.
void purify(Draft& draft);
void fold_batch_norms(Draft& draft);

bool has_onednn();
/// Each product with a constant matrix, with its bias and what follows, where that is faster.
void pack_linears(Draft& draft);
/// Every 2-D convolution likewise, with the channels last for as long as the ops after it allow.
/// Returns whether there was one.
bool pack_convolutions(Draft& draft);

/// The best time of a few runs of each, in turns.
std::vector<double> time_each(std::span<const std::function<void()>> actions);
/// Random for floating point, and else zeros, which are valid as indices.
at::Tensor sample_of(const TensorType& type);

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
