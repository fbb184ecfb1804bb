#pragma once

#include "blockgraph/lazy/graph/batch_axes.h"

// Finds the ops for which a micro-batch is not just a part of the batch.
namespace blockgraph::detail {

using SampleAxes = std::vector<std::optional<BatchAxis>>;

/// Returns the first recurrent or attention op that takes the samples for the steps of a sequence.
std::optional<NodeId> find_split_sequence(const GraphData& graph, const SampleAxes& axes,
                                          int64_t samples);

/// Returns the first op behind `results` that makes one sample's values depend on another's, or
/// that divides by a sum over the samples. Norms do not count.
std::optional<NodeId> find_mixing_op(const GraphData& graph, const SampleAxes& axes,
                                     std::span<const ValueId> results);

/// Returns the first loss that is a mean over only some targets, or with weights: where `inputs`,
/// which stand for the graph's, or a number in the graph have its `ignore_index`.
std::optional<NodeId> find_uneven_mean(const GraphData& graph, std::span<const at::Tensor> inputs);

}  // namespace blockgraph::detail
