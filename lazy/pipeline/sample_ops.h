#pragma once

#include "blockgraph/lazy/graph/batch_axes.h"

// What a single op does with the samples of a batch, as its name and its arguments tell.
namespace blockgraph::detail {

using SampleAxes = std::vector<std::optional<BatchAxis>>;

/// Returns null if the op has no such argument.
const Argument* argument_named(const NodeData& node, std::string_view name);

/// Returns the first recurrent or attention op that takes the samples for the steps of a sequence.
std::optional<NodeId> find_split_sequence(const GraphData& graph, const SampleAxes& axes,
                                          int64_t samples);

/// Whether an op brings every sample together with every other, as a matrix of similarities does.
bool pairs_samples(const GraphData& graph, const NodeData& node, const SampleAxes& axes);

/// Whether an op gives the positions or the rows that the values of its operands decide on.
bool lists_by_values(const NodeData& node);

/// Returns the dimensions of its first input along which an op works, or nullopt if it names none.
/// An empty list stands for all of them.
std::optional<std::vector<int64_t>> dims_of(const GraphData& graph, const NodeData& node);

std::optional<int64_t> reduction_of(const NodeData& node);

bool is_division(const NodeData& node);

/// Whether a node is a mean loss over the class indices that are not its `ignore_index`.
bool may_ignore_targets(const NodeData& node);

}  // namespace blockgraph::detail
