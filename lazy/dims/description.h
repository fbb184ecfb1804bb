#pragma once

#include "blockgraph/lazy/dims/fit.h"

namespace blockgraph::detail {

/// Returns a copy of `largest`, the graph at the largest point, that shows the fit's formulas in
/// place of its numbers and says where they are confirmed.
Graph describe_with(const Fit& fit, const Graph& largest);

/// Returns a copy of `largest` that says why it shows no formulas. `cause` is a sentence.
Graph describe_without_fit(std::span<const Dim> dims, const Graph& largest, std::string_view cause);

}  // namespace blockgraph::detail
