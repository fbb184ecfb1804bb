#pragma once

#include "blockgraph/lazy/run/plan.h"

namespace blockgraph::detail {

/// Runs `plan` in the modes of its trace, on copies of whatever it would change.
std::vector<at::Tensor> run_in_sandbox(const GraphData& graph, const Plan& plan,
                                       std::vector<at::Tensor> sources, const Around& around = {});

}  // namespace blockgraph::detail
