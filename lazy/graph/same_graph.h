#pragma once

#include "blockgraph/lazy/graph/graph_data.h"

namespace blockgraph::detail {

/// Compares by bits, so that the two zeros differ, and by kind, so that 1 and 1.0 do.
bool is_same_constant(const c10::IValue& a, const c10::IValue& b);
/// Whether both are the same tensor of the model, or literals with the same bytes.
bool is_same_source(const Source& a, const Source& b);

/// Whether running either graph does the same: they have the same ops with the same constants, in
/// the same blocks, on the same tensors of the model and on equal literals. It errs towards no.
bool is_same_graph(const GraphData& a, const GraphData& b);

/// Compares what two lazy runs of one function compute for their first `results` outputs, whatever
/// the blocks of their ops and whichever tensors require grad. Returns where they first differ, as
/// in "aten::mul in h.0 (gpt.cpp:12)".
std::optional<std::string> first_difference(const GraphData& a, const GraphData& b, size_t results);

}  // namespace blockgraph::detail
